"""Where Stockade keeps its state on the host."""

import contextlib
import functools
import os


def state_folder() -> str:
    return _folders(os.environ.get("STOCKADE_HOME"))[0]


def cache_folder() -> str:
    return _folders(os.environ.get("STOCKADE_HOME"))[1]


def homes_folder() -> str:
    """Guests' homes that last, as PROJECT/NAME. They and volumes are all of the state that may be mounted."""
    return os.path.join(state_folder(), "homes")


def volumes_folder() -> str:
    """The content of the server's volumes, as KEY/ID."""
    return os.path.join(state_folder(), "volumes")


def private_folders() -> tuple[str, ...]:
    """The caller's own, which a guest must not see wherever they are."""
    private = os.path.expanduser("~"), *_folders(os.environ.get("STOCKADE_HOME"))
    with contextlib.suppress(FileNotFoundError):
        return *private, os.getcwd()
    return private


@functools.lru_cache(maxsize=16)
def _folders(chosen: str | None) -> tuple[str, str]:
    if chosen:
        home = os.path.realpath(os.path.expanduser(chosen))
        return home, os.path.join(home, "cache")
    import platformdirs

    usual = platformdirs.PlatformDirs("stockade", appauthor=False)
    return os.path.realpath(usual.user_state_dir), os.path.realpath(usual.user_cache_dir)
