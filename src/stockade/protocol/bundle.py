"""Carries the guest's own code into an interpreter that cannot see the host's copy of the package."""

import _imp
import marshal
import os
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader

_INSTALL = """
    import importlib.machinery as machinery
    class Finder:
        carried = modules
        def find_spec(self, name, path=None, target=None):
            return machinery.ModuleSpec(name, self, is_package=True) if name in modules else None
        def create_module(self, spec):
            return None
        def exec_module(self, module):
            code = modules[module.__name__]
            code = compile(code, f"<{module.__name__}>", "exec") if type(code) is str else marshal.loads(code)
            exec(code, module.__dict__)
    sys.meta_path.insert(0, Finder())
"""

# Run as `python -c BOOTSTRAP FD MODULE`: imports MODULE from the bundle in FD and calls its main().
BOOTSTRAP = f"""
def start():
    import marshal, sys
    with open(int(sys.argv[1]), "rb") as file:
        modules = marshal.loads(file.read()){_INSTALL}
    return __import__(sys.argv[2], fromlist=["main"]).main
globals().pop("start")()()
"""

# For another machine's Python, whose version may differ. It reads a length and a parcel from stdin.
REMOTE_BOOTSTRAP = f"""
def start():
    import importlib.util, marshal, os, sys, zlib
    def read(size):
        data = b""
        while len(data) < size:
            data += os.read(0, size - len(data)) or sys.exit(1)
        return data
    module, settings, sources, magic, compiled = marshal.loads(zlib.decompress(read(int.from_bytes(read(4), "big"))))
    if sys.version_info < (3, 11):
        sys.exit("Stockade needs Python 3.11 or later in the image")
    modules = marshal.loads(compiled) if magic == importlib.util.MAGIC_NUMBER else sources{_INSTALL}
    return lambda: __import__(module, fromlist=["main"]).main(settings)
globals().pop("start")()()
"""

# Each of these sets has all that its modules import.
GUEST = tuple(
    f"stockade.{name}"
    for name in (
        *("guest", "rules", "shell", "protocol.bundle", "protocol.calls", "protocol.messages", "protocol.wire"),
        "protocol.well_known",
        *("linux.boot_id", "linux.descriptors", "linux.processes", "linux.reactor", "linux.syscalls_unsafe"),
    )
)
JAIL = (*GUEST, "stockade.jail", "stockade.linux.landlock")
STANDALONE = (*GUEST, "stockade.jail.fork_server", "stockade.jail.orders", "stockade.jail.standalone")

# Tracebacks leave out the frames whose file name starts with this.
FILENAME_PREFIX = "<stockade."


def pack(names: Sequence[str], without: tuple[str, ...] = ()) -> bytes:
    """Bundles the named modules and packages of `stockade`. Their parent packages go in empty.

    Each is marshalled apart, so that a process unpacks only those that it imports.
    """
    empty = _marshalled(FILENAME_PREFIX[1:], "")
    if carried := getattr(globals()["__loader__"], "carried", None):  # we came in a bundle ourselves, and have no files
        wanted = [each for each in carried if any(f"{each}.".startswith(f"{name}.") for name in names)]
        parents = [each for each in carried if any(name.startswith(f"{each}.") for name in names)]
        return marshal.dumps(
            dict.fromkeys(parents, empty) | {name: _marshalled(name, carried[name]) for name in wanted}
        )
    paths = {name: path for name, path in _paths(names).items() if not name.startswith(without)}
    return marshal.dumps({name: _compiled(name, path) if path else empty for name, path in paths.items()})


def sources(names: Sequence[str]) -> dict[str, str]:
    """The same modules as text."""
    found = _paths(names).items()
    return {name: (SourceFileLoader(name, path).get_source(name) or "") if path else "" for name, path in found}


def _paths(names: Sequence[str]) -> dict[str, str]:
    package_folder = os.path.dirname(os.path.dirname(__file__))
    paths: dict[str, str] = {}
    for name in names:
        path = os.path.join(package_folder, *name.split(".")[1:])
        paths.update(_modules_under(path, name) if os.path.isdir(path) else {name: path + ".py"})
        while name := name.rpartition(".")[0]:
            paths.setdefault(name, "")
    return dict(sorted(paths.items()))


def _modules_under(folder: str, package: str) -> dict[str, str]:
    found = {}
    for entry in os.scandir(folder):
        if entry.is_dir() and entry.name != "__pycache__":
            found.update(_modules_under(entry.path, f"{package}.{entry.name}"))
        elif entry.name.endswith(".py"):
            found[f"{package}.{entry.name[:-3]}".removesuffix(".__init__")] = entry.path
    return found


def _marshalled(name: str, module: str | bytes) -> bytes:
    return marshal.dumps(compile(module, f"<{name}>", "exec")) if isinstance(module, str) else module


def _compiled(name: str, path: str) -> bytes:
    code = SourceFileLoader(name, path).get_code(name)
    assert code is not None
    # This keeps the host's path out of the guest, in nested code too.
    _imp._fix_co_filename(code, f"<{name}>")  # type: ignore[attr-defined]
    return marshal.dumps(code)
