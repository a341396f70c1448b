"""This process's soft limit on open files, which is often 1,024 on Linux and 256 on macOS."""

import contextlib
import sys

_ALWAYS_ALLOWED_ON_MACOS = 10240  # its hard limit reads as infinite, yet it refuses more than the kernel's own


def make_room(latest: int) -> None:
    """Raises the limit, but only once the descriptor `latest` comes near it."""
    if sys.platform != "win32":
        import resource

        soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if sys.platform == "darwin" and soft < 1024:  # one burst of starts would overrun it
            raise_limit(4096)
        elif latest > soft // 2:
            raise_limit(soft * 4)


def raise_limit(wanted: int) -> None:
    """As far as the system allows."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        for limit in (wanted, min(wanted, _ALWAYS_ALLOWED_ON_MACOS)):
            with contextlib.suppress(ValueError, OSError):
                if 0 < soft < limit:
                    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
                return
