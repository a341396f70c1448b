"""An engine on a Windows named pipe. It loads only there.

docker-py lets pywin32's errors through, which are not OSErrors, and keeps pipes open for every URL that it has asked.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import pywintypes
from docker.transport.npipeconn import NpipeHTTPAdapter, NpipeHTTPConnection, NpipeHTTPConnectionPool
from docker.transport.npipesocket import MAXIMUM_RETRY_COUNT, NpipeSocket

_BROKEN_PIPE, _BUSY = 109, 231


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except pywintypes.error as error:
        raise OSError(None, error.strerror.rstrip("."), None, error.winerror) from None


class _EnginePipe(NpipeSocket):  # type: ignore[misc]
    def open(self, path: str, timeout: float) -> None:
        """The pipe is busy whenever another client has just connected, and docker-py would sleep a second for that."""
        deadline = time.monotonic() + timeout
        self.settimeout(timeout)
        with _as_os_errors():
            while True:
                try:
                    self.connect(path, MAXIMUM_RETRY_COUNT)
                    return
                except pywintypes.error as error:
                    if error.winerror != _BUSY or time.monotonic() > deadline:
                        raise
                    time.sleep(0.01)

    def recv_into(self, *args: Any) -> int:
        with _as_os_errors():
            try:
                return int(super().recv_into(*args))
            except pywintypes.error as error:
                if error.winerror != _BROKEN_PIPE:
                    raise
                return 0

    def send(self, *args: Any) -> int:
        with _as_os_errors():
            return int(super().send(*args))


class _PipeConnection(NpipeHTTPConnection):  # type: ignore[misc]
    def connect(self) -> None:
        (pipe := _EnginePipe()).open(self.npipe_path, self.timeout)
        self.sock = pipe


def adapter(url: str, timeout: float, most_idle: int) -> object:
    made = NpipeHTTPAdapter(url, timeout)
    pool = made.pools["all"] = NpipeHTTPConnectionPool(made.npipe_path, timeout, most_idle)
    pool._new_conn = lambda: _PipeConnection(made.npipe_path, timeout)
    made.get_connection = lambda url, proxies=None: pool
    return made
