"""Builds the filesystem that a guest sees: a shared read-only root, and each sandbox's own scratch space."""

import contextlib
import errno
import os
import stat
from collections.abc import Mapping, Sequence

from stockade.jail.orders import MountPoint, Scratch, Size, View
from stockade.linux import boot_id, syscalls_unsafe
from stockade.linux.syscalls_unsafe import MS_BIND, MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_PRIVATE, MS_RDONLY, MS_REC, mount

# /tmp comes last, because the others are cut from a tmpfs that is first mounted there.
SCRATCH = ("/workspace", "/home/user", "/dev/shm", "/tmp")
CGROUP_FOLDERS = {name: f"/sys/fs/cgroup/{name}" for name in ("memory", "cpu", "cpuacct", "cpuset")}
_STAGE = "/tmp"
_OPEN_TO_ALL = stat.S_IROTH | stat.S_IXOTH
_HIDDEN_IN_PROC = ("/proc/cmdline", "/proc/keys")


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def in_scratch(path: str) -> bool:
    return any(is_within(path, folder) for folder in SCRATCH)


def enter_root(view: View, *, from_host: bool, mount_points: Sequence[MountPoint] = ()) -> None:
    """Replaces our root with `view`, taking its parts from the host or from an earlier copy of the view."""
    mount("none", "/", flags=MS_REC | MS_PRIVATE)
    trees = {
        target: syscalls_unsafe.clone_tree(source if from_host else target)
        for target, source in view.binds.items()
        if source
    }
    mount("tmpfs", _STAGE, "tmpfs", MS_NOSUID | MS_NODEV, "mode=755")
    for folder in (*SCRATCH, "/proc", "/dev/pts", *CGROUP_FOLDERS.values()):
        os.makedirs(_STAGE + folder)
    reused = () if from_host else ("/etc/", "/sys/")  # so that their hundreds of files are not written again
    for folder in reused:
        _attach_read_only(syscalls_unsafe.clone_tree(folder), _STAGE + folder)
    for path, content in view.files.items():
        if path.startswith(reused):
            continue
        os.makedirs(os.path.dirname(_STAGE + path), exist_ok=True)
        with open(_STAGE + path, "wb") as file:
            file.write(content)
        os.chmod(_STAGE + path, 0o755 if content.startswith(b"#!") else 0o644)
    overlays = {path: syscalls_unsafe.clone_tree(_STAGE + path) for path in view.overlaid}
    for target in sorted(view.binds):
        if target in trees:
            _attach_read_only(trees[target], _STAGE + target, is_device=target.startswith("/dev/"))
        else:
            mount("tmpfs", _STAGE + target, "tmpfs", MS_NOSUID | MS_NODEV, "mode=755")
    for target, tree in overlays.items():
        _attach_read_only(tree, _STAGE + target)
    # /var/tmp leads into the scratch space, unless something is to be mounted in it.
    in_the_way = {path for path in view.links for each in mount_points if is_within(each.path, path)}
    _make_links({path: to for path, to in view.links.items() if not (path in in_the_way and in_scratch(to))}, _STAGE)
    for each in mount_points:
        make_mount_point(_STAGE + each.path, each.is_folder)
    _make_read_only(_STAGE, recursive=True)
    # The kernel grants a new /proc only while a whole one is still in sight.
    _mount_proc(_STAGE)
    syscalls_unsafe.pivot_into(_STAGE)


def open_scratch(scratch: Scratch, view: View | None = None, mounts: Sequence[MountPoint] = ()) -> int:
    """Gives the writable folders one tmpfs, so that its limits hold for all of them together. Returns its top."""
    covered = {target: syscalls_unsafe.clone_tree(target) for target in view.covered} if view else {}
    mount("tmpfs", _STAGE, "tmpfs", MS_NOSUID | MS_NODEV, f"size={scratch.size},nr_inodes={scratch.files}")
    top = os.open(_STAGE, os.O_PATH)
    own = [each.path for each in mounts if each.tree is None and not in_scratch(each.path)]
    for index, folder in enumerate((*own, *SCRATCH)):
        os.mkdir(f"{_STAGE}/{index}")
        make_mount_point(folder, is_folder=True)  # it may lie in the one before
        mount(f"{_STAGE}/{index}", folder, flags=MS_BIND)
    os.chmod("/tmp", 0o1777)
    for target, tree in covered.items():
        _attach_read_only(tree, target)
    _make_links(view.covered_links if view else {}, "")
    for each in mounts:
        if any(is_within(each.path, folder) for folder in (*own, *SCRATCH)):
            make_mount_point(each.path, each.is_folder)
    if scratch.paths is not None:
        for path in scratch.paths:
            os.makedirs(path, exist_ok=True)
            mount(path, path, flags=MS_BIND | MS_REC)
        _make_read_only("/workspace", recursive=False)
    return top


def add_folders(top: int, folders: Sequence[str]) -> None:
    """Cuts further folders from the scratch space, and mounts them in a root that is read-only. Closes `top`."""
    os.fchdir(top)
    os.close(top)
    trees = []
    for index in range(len(folders)):
        os.mkdir(f"own{index}")
        trees.append(syscalls_unsafe.clone_tree(f"own{index}"))
    os.chdir("/")
    for folder, tree in zip(folders, trees, strict=True):
        if cover := make_room("", folder, is_folder=True):
            _make_read_only(cover, recursive=False)
        attach_mount(tree, folder)


def make_room(root: str, target: str, is_folder: bool) -> str | None:
    """Makes a mount point that anyone can reach in a read-only image. Returns the folder that it had to cover."""
    path, cover = root + target, None
    if os.path.realpath(path) != path:
        raise OSError(errno.ELOOP, f"nothing can be mounted at {target}, since the image has a link on the way")
    parent = root or "/"
    for name in target.split("/")[1:-1]:
        if not os.path.isdir(inner := os.path.join(parent, name)):
            break
        parent = inner
        if os.stat(parent).st_mode & _OPEN_TO_ALL != _OPEN_TO_ALL:  # as /root is, whose content must stay unseen
            mount("tmpfs", cover := parent, "tmpfs", MS_NOSUID | MS_NODEV, "mode=755")
    if not os.path.exists(path) and os.statvfs(parent).f_flag & os.ST_RDONLY:
        _cover_with_copy(cover := parent)
    make_mount_point(path, is_folder)
    return cover


def _cover_with_copy(folder: str) -> None:
    """Puts a folder that we can add to over one of the image's, with the same entries."""
    entries = list(os.scandir(folder))
    links = {each.name: os.readlink(each.path) for each in entries if each.is_symlink()}
    trees = {each.name: syscalls_unsafe.clone_tree(each.path) for each in entries if each.name not in links}
    place = _STAGE if folder == "/" else folder  # no process would see a mount over its root
    mount("tmpfs", place, "tmpfs", MS_NOSUID | MS_NODEV, "mode=755")
    for name, target in links.items():
        os.symlink(target, f"{place}/{name}")
    for name, tree in trees.items():
        make_mount_point(f"{place}/{name}", stat.S_ISDIR(os.fstat(tree).st_mode))
        syscalls_unsafe.attach_tree(tree, f"{place}/{name}")
        os.close(tree)
    if folder == "/":
        syscalls_unsafe.pivot_into(place)


def mount_kernel_filesystems(top: int) -> None:
    """Closes `top`, the scratch space's."""
    _mount_proc("")
    boot_id.mount_new(top)
    os.close(top)
    for path in _HIDDEN_IN_PROC:
        if os.path.exists(path):
            mount("/dev/null", path, flags=MS_BIND)
    mount("devpts", "/dev/pts", "devpts", MS_NOSUID | MS_NOEXEC, "newinstance,ptmxmode=0666,mode=0600,max=64")


def mount_sys(size: Size) -> None:
    """Java looks for its limits only where the mount table lists a cgroup, so even the covered ones are mounted."""
    _mount_cgroups(size.shared_cgroups)
    mount("tmpfs", "/sys/fs", "tmpfs", MS_NOSUID | MS_NODEV | MS_NOEXEC, "mode=755")
    folders = {"/sys/fs/cgroup", *size.shared_cgroups, *size.own_cgroups}
    for folder in sorted(folders.union(path.rpartition("/")[0] for path in size.files) - {"/sys/fs"}):
        os.mkdir(folder)
    for path, text in size.files.items():
        file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o444)
        os.write(file, text.encode())
        os.close(file)
    _make_read_only("/sys/fs", recursive=False)
    _mount_cgroups(size.own_cgroups)


def _mount_cgroups(hierarchies: Mapping[str, str]) -> None:
    for folder, controllers in hierarchies.items():
        with contextlib.suppress(OSError):  # a host may forbid it, and no limit rests on it
            kind = "cgroup" if controllers else "cgroup2"
            mount(kind, folder, kind, MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC, controllers)


def attach_mount(tree: int, target: str) -> None:
    # Inside another mount, a link that an earlier guest left could otherwise steer this one.
    if os.path.realpath(target) != target or not os.path.exists(target):
        raise OSError(errno.ENOENT, f"{target} is inside another mount, so it must exist there and not be a link")
    syscalls_unsafe.attach_tree(tree, target)
    os.close(tree)


def _attach_read_only(tree: int, target: str, is_device: bool = False) -> None:
    syscalls_unsafe.restrict_tree(tree, MS_RDONLY | MS_NOSUID | (0 if is_device else MS_NODEV))
    make_mount_point(target, stat.S_ISDIR(os.fstat(tree).st_mode))
    syscalls_unsafe.attach_tree(tree, target)
    os.close(tree)


def make_mount_point(path: str, is_folder: bool) -> None:
    if os.path.exists(path):
        return
    os.makedirs(path if is_folder else os.path.dirname(path), exist_ok=True)
    if not is_folder:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o644))


def _make_links(links: Mapping[str, str], root: str) -> None:
    for path, target in links.items():
        if not os.path.lexists(root + path):
            os.makedirs(os.path.dirname(root + path), exist_ok=True)
            os.symlink(target, root + path)


def _make_read_only(path: str, recursive: bool) -> None:
    tree = os.open(path, os.O_PATH)
    syscalls_unsafe.restrict_tree(tree, MS_RDONLY | MS_NOSUID, recursive=recursive)
    os.close(tree)


def _mount_proc(root: str) -> None:
    mount("proc", root + "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC)
