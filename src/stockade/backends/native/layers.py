"""Prepares the folders from which the mount helper makes a copy-on-write mount."""

import contextlib
import errno
import os
import stat
import tempfile

from stockade.backends.base import Copy
from stockade.backends.shared.first_process import mount_points


def prepare(copy: Copy, guest_id: int | None) -> str:
    """Gives the folder for this one mount. Raises OSError where an overlay would not show the folder as it is."""
    top = os.stat(copy.host)
    if guest_id is None and (top.st_uid, top.st_gid) != (os.geteuid(), os.getegid()):
        raise OSError(errno.EPERM, "it belongs to another user or group")
    for point in mount_points():
        if point.startswith(f"{copy.host}/") and point[len(copy.host) + 1 :] not in copy.hidden:
            raise OSError(errno.EXDEV, f"{point} is a mount of its own")

    def make_like(path: str, original: str) -> None:
        """A folder of the overlay takes its owner and mode from the highest layer that has it."""
        os.mkdir(path)
        os.chmod(path, os.lstat(original).st_mode & 0o777 | stat.S_IRWXU)
        give(path)

    def give(path: str) -> None:
        if guest_id is not None:
            os.lchown(path, guest_id, guest_id)

    with contextlib.suppress(FileExistsError):
        make_like(f"{copy.folder}/upper", copy.host)
    layers = tempfile.mkdtemp(prefix="mount-", dir=copy.folder)
    for name in ("lower", "work", "mask"):
        os.mkdir(f"{layers}/{name}")
    made = {""}
    for path, content in (*((each, None) for each in copy.hidden), *copy.replaced):
        names = path.split("/")
        for folder in ("/".join(names[:count]) for count in range(1, len(names))):
            if folder not in made:
                make_like(f"{layers}/mask/{folder}", f"{copy.host}/{folder}")
                made.add(folder)
        if content is None:
            # A whiteout hides a name, whichever file the host later puts there.
            os.mknod(f"{layers}/mask/{path}", stat.S_IFCHR, 0)
            continue
        with open(f"{layers}/mask/{path}", "xb") as file:
            file.write(os.fsencode(content))
        give(file.name)
    return layers
