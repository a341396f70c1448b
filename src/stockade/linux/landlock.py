"""Landlock's rights on files, as far as this kernel knows them."""

import os
import stat
from collections.abc import Mapping

from stockade.linux import syscalls_unsafe

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_TRUNCATE, _RESOLVE_UNIX = 1 << 14, 1 << 16
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE

READ = _EXECUTE | _READ_FILE | _READ_DIR
OVERWRITE = _WRITE_FILE | _TRUNCATE
LIST = _READ_DIR
REMOVE_EMPTY_FOLDERS = 1 << 4
ALL = ~0
ALL_BUT_SOCKETS = ~_RESOLVE_UNIX

VERSION = syscalls_unsafe.landlock_version()
# Version 1 forbids every rename between folders, which ordinary programs cannot live with.
IS_USABLE = VERSION >= 2


def ruleset(rights_by_path: Mapping[str, int], version: int = VERSION, is_cut_off: bool = False) -> int:
    """A right holds for everything beneath its path. What is not granted is refused.

    `is_cut_off` also refuses all TCP ports, and the signals and abstract sockets outside, where `version` can.
    """
    handled = (1 << 14) - 1 | _TRUNCATE * (version >= 3) | _RESOLVE_UNIX * (version >= 9)
    made = syscalls_unsafe.landlock_ruleset(handled, *(3 * (is_cut_off and version >= each) for each in (4, 6)))
    for path, rights in rights_by_path.items():
        beneath = os.open(path, os.O_PATH)
        if not stat.S_ISDIR(os.fstat(beneath).st_mode):
            rights &= _FILE_RIGHTS
        syscalls_unsafe.landlock_allow(made, beneath, rights & handled)
        os.close(beneath)
    return made
