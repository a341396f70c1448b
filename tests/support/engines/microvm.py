from stockade import BackendUnavailable, QemuBackend
from support.engines import SLOW, WITHOUT_USER_CASES, Refusal, Variant, in_the_short_run

_NO_MOUNTS = Refusal(BackendUnavailable, "cannot give `mounts`")
# Slow under emulation.
_FLOODS = ("scratch_files_count", "a_fork_flood", "qemu-children", "qemu-shared", "test_processes", "empty_files")

VARIANTS = {
    "qemu": Variant(
        lambda: QemuBackend(spares=0),
        cannot=dict.fromkeys(("mounts", "writable_mounts", "private_mounts"), _NO_MOUNTS),
        slowness=10,  # under emulation
        only=in_the_short_run(*WITHOUT_USER_CASES),
        without=in_the_short_run(*SLOW, *_FLOODS),
    )
}
