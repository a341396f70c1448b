"""The two programs that stand in a pod's own record, since they run before there is a channel."""

DOOR = "\0stockade"

# Comes before the bootstrap in process 1. A runtime ends an `exec` once its stderr has closed, so one copy stays open.
WAIT_FOR_THE_COURIER = f"""
def wait():
    import os, socket
    with socket.socket(socket.AF_UNIX) as door:
        door.bind({DOOR!r})
        door.listen()
        door.settimeout(120)
        with door.accept()[0] as line:
            given = socket.recv_fds(line, 1, 3)[1]
    for number, descriptor in enumerate(given):
        os.dup2(descriptor, number)
    os.close(given[0])
    os.close(given[1])
    os.set_inheritable(given[2], False)
globals().pop("wait")()
"""

# Run by an init container, in the volume: folders that the kubelet made would be root's. The arguments are in hex,
# since the kubelet expands $(NAME) in them.
FURNISH = """
import os, sys
os.umask(0o022)
for folder in sys.argv[1:]:
    os.makedirs(bytes.fromhex(folder), exist_ok=True)
os.chmod("tmp", 0o1777)
with open("/etc/passwd", "rb") as theirs, open("passwd", "wb") as ours:
    ours.write(b"user:x:%d:%d:user:/home/user:/bin/bash\\n" % (os.getuid(), os.getgid()))
    ours.writelines(line for line in theirs if not line.startswith(b"user:"))
os.mkdir("shut")
open("shut/log", "w").close()
os.chmod("shut", 0)
"""
