"""The initramfs for Debian's kernel, whose virtio drivers are modules. It loads them and enters the root disk."""

import lzma
import stat
from pathlib import Path

from stockade.backends.microvm.disk import INIT

# In the order in which they load. One that a kernel has no file for is built into it.
MODULES = {
    "always": ("virtio_ring", "virtio", "virtio_mmio", "virtio_blk"),
    "serial": ("virtio_console",),
    "vsock": ("vsock", "vmw_vsock_virtio_transport_common", "vmw_vsock_virtio_transport"),
}
SCRIPT = f"""#!/busybox sh
set -e
for module in /always/* /"$STOCKADE_LINES"/*; do
    if [ -f "$module" ]; then /busybox insmod "$module"; fi
done
/busybox mount -t devtmpfs dev /dev
until [ -b /dev/vda ]; do /busybox usleep 5000; done
/busybox mount -t ext4 -o ro /dev/vda /root
/busybox mount -o move /dev /root/dev
exec /busybox switch_root /root {INIT}
"""


def build(busybox: Path, modules: Path) -> bytes:
    members = dict.fromkeys(("dev", "root", *MODULES), (stat.S_IFDIR, b""))
    members["init"] = stat.S_IFREG, SCRIPT.encode()
    members["busybox"] = stat.S_IFREG, busybox.read_bytes()
    files = {path.name.partition(".")[0]: path for path in modules.rglob("*.ko*")}
    for group, names in MODULES.items():
        for position, name in enumerate(names):
            if path := files.get(name):
                code = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
                members[f"{group}/{position}-{name}.ko"] = stat.S_IFREG, code
    members["TRAILER!!!"] = 0, b""
    return b"".join(_member(inode, name, *rest) for inode, (name, rest) in enumerate(members.items(), 1))


def _member(inode: int, name: str, kind: int, content: bytes) -> bytes:
    """One file in cpio's "newc" format."""
    fields = inode, kind | 0o755, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name) + 1, 0
    header = b"070701" + b"".join(b"%08X" % each for each in fields) + name.encode() + b"\0"
    return b"".join(part + bytes(-len(part) % 4) for part in (header, content))
