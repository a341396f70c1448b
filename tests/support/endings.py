"""Ways to end a sandbox that several backends' tests share."""

from support.host import eventually

# System V memory outlives its process, so the kernel kills one after another until it has taken the supervisor.
HOLD_MEMORY_PAST_DEATH = """
import ctypes
libc = ctypes.CDLL(None)
libc.shmat.restype = ctypes.c_void_p
for _ in range(1024):
    ctypes.memset(libc.shmat(libc.shmget(0, 1 << 18, 0o600), None, 0), 1, 1 << 18)
"""


def reason_for_a_crash_after_a_memory_kill(box):
    """`box` has at most 256 MiB. A frame that makes no sense crashes its supervisor."""
    assert box.run_script("kept = [b'x' * (10 << 20) for _ in range(60)]").outcome == "memory"
    box._core._guest.channel._deliver = lambda *_: None  # its last words are lost, so the backend must say why
    box._core._guest.instance.stream.send(b"\xff" * 64)
    return eventually(lambda: box.info().close_reason)
