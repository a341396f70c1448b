"""Carries the guest's own code into an interpreter that cannot see the host's copy of the package."""

import marshal
import os
from importlib.machinery import SourceFileLoader
from types import CodeType

# Run as `python -c BOOTSTRAP FD MODULE`: imports MODULE from the bundle in FD and calls its main().
BOOTSTRAP = """
def start():
    import importlib.machinery as machinery, marshal, sys
    with open(int(sys.argv[1]), "rb") as file:
        modules = marshal.loads(file.read())
    class Finder:
        def find_spec(self, name, path=None, target=None):
            return machinery.ModuleSpec(name, self, is_package=True) if name in modules else None
        def create_module(self, spec):
            return None
        def exec_module(self, module):
            exec(modules[module.__name__], module.__dict__)
    sys.meta_path.insert(0, Finder())
    return __import__(sys.argv[2], fromlist=["main"]).main
globals().pop("start")()()
"""

# Tracebacks leave out the frames whose file name starts with this.
FILENAME_PREFIX = "<stockade."


def pack(package_folder: str, names: list[str]) -> bytes:
    """Bundles the named modules and packages of `stockade`. Their parent packages go in empty."""
    paths: dict[str, str] = {}
    for name in names:
        path = os.path.join(package_folder, *name.split(".")[1:])
        paths.update(_modules_under(path, name) if os.path.isdir(path) else {name: path + ".py"})
    modules = {name: _compiled(name, path) for name, path in paths.items()}
    empty = compile("", FILENAME_PREFIX + ">", "exec")
    for name in paths:
        while name := name.rpartition(".")[0]:
            modules.setdefault(name, empty)
    return marshal.dumps(modules)


def _modules_under(folder: str, package: str) -> dict[str, str]:
    found = {}
    for entry in os.scandir(folder):
        if entry.is_dir() and entry.name != "__pycache__":
            found.update(_modules_under(entry.path, f"{package}.{entry.name}"))
        elif entry.name.endswith(".py"):
            found[f"{package}.{entry.name[:-3]}".removesuffix(".__init__")] = entry.path
    return found


def _compiled(name: str, path: str) -> CodeType:
    code = SourceFileLoader(name, path).get_code(name)
    assert code is not None
    return _renamed(code, f"<{name}>")


def _renamed(code: CodeType, filename: str) -> CodeType:
    """Keeps the host's path out of the guest."""
    constants = tuple(_renamed(each, filename) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_filename=filename, co_consts=constants)
