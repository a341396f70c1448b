"""A snapshot's file is renamed and removed while it is open, which Windows allows only if it was opened so."""

import os
import sys


def open_to_read(path: str) -> int:
    if sys.platform == "win32":
        return _open_shared(path, is_new=False)
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)


def create(path: str) -> int:
    if sys.platform == "win32":
        return _open_shared(path, is_new=True)
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)


def replace(source: str, target: str) -> None:
    try:
        os.replace(source, target)
    except PermissionError:
        if sys.platform != "win32" or not os.path.isfile(target):
            raise
        # An open file cannot be replaced there, but it can step aside.
        os.rename(target, aside := f"{source}-replaced")
        try:
            os.rename(source, target)
        except OSError:
            os.rename(aside, target)
            raise
        os.unlink(aside)


if sys.platform == "win32":
    _READ, _WRITE = 0x8000_0000, 0x4000_0000
    _SHARE_ALL, _CREATE_NEW, _OPEN_EXISTING = 7, 1, 3

    def _open_shared(path: str, is_new: bool) -> int:
        import _winapi
        import msvcrt

        access, how = (_READ | _WRITE, _CREATE_NEW) if is_new else (_READ, _OPEN_EXISTING)
        return msvcrt.open_osfhandle(_winapi.CreateFile(path, access, _SHARE_ALL, 0, how, 0, 0), os.O_NOINHERIT)
