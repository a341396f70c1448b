"""The environment that every guest starts with."""

import math

from stockade import wire

_THREAD_POOLS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "LOKY_MAX_CPU_COUNT")
_PROXY_SETTINGS = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
_FIXED = {
    "HOME": "/home/user",
    "USER": "user",
    "LOGNAME": "user",
    "SHELL": "/bin/bash",
    "LANG": "C.UTF-8",
    "TERM": "dumb",
    "PAGER": "cat",
    "PYTHONUNBUFFERED": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "MPLBACKEND": "Agg",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
    # pip can write only to the guest's home, so there is no system to break and no use for a cache.
    "PIP_BREAK_SYSTEM_PACKAGES": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_NO_CACHE_DIR": "1",
    # Under `paths` the working folder is read-only, and otherwise these would crowd `changed_files`.
    "MYPY_CACHE_DIR": "/tmp/.mypy_cache",
    "RUFF_CACHE_DIR": "/tmp/.ruff_cache",
    **dict.fromkeys(_PROXY_SETTINGS, f"http://127.0.0.1:{wire.PROXY_PORT}"),
}


def base_environment(cpus: float) -> dict[str, str]:
    return {**_FIXED, **dict.fromkeys(_THREAD_POOLS, str(math.ceil(cpus)))}
