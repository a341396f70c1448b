"""`BaseSandbox`: what every sandbox of the asynchronous family promises, whoever implements it."""

import asyncio
import logging
import sys
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

from stockade import runtime
from stockade.errors import CloseReason
from stockade.policy import Policy
from stockade.sandbox import arguments
from stockade.sandbox.record import SandboxInfo, SandboxStatus


def identifier(given: str | None) -> str:
    return str(uuid.uuid4()) if given is None else arguments.label("sandbox_id", given)


def logger_for(kind: type, sandbox_id: str) -> logging.Logger:
    """Ask only when there is something to say: the logging module never forgets a name."""
    return logging.getLogger(f"sandbox.{kind.__name__}.{sandbox_id[:8]}")


class _Leftovers:
    """Sees to it that a subclass's sandboxes are cleaned up before the process exits."""

    def __init__(self) -> None:
        self.sandboxes: WeakValueDictionary[int, BaseSandbox] = WeakValueDictionary()
        self._under_way: set[asyncio.Task[None]] = set()
        runtime.current().at_exit.append(self._clean_all)

    async def clean(self, sandbox: "BaseSandbox") -> None:
        task = asyncio.current_task()
        assert task
        self._under_way.add(task)
        self.sandboxes.pop(id(sandbox), None)
        try:
            await sandbox.cleanup()
        except Exception:
            sandbox.logger.exception("A forgotten sandbox could not be cleaned up.")
        finally:
            self._under_way.discard(task)

    async def _clean_all(self) -> None:
        await asyncio.gather(*self._under_way, *map(self.clean, list(self.sandboxes.values())))


class BaseSandbox(ABC):
    """A subclass supplies `remove`, and gets its identity, `info` and clean-up from here."""

    _needs_cleanup = False

    def __init__(
        self, *, sandbox_id: str | None = None, timeout: float | None = None, metadata: Mapping[str, Any] | None = None
    ) -> None:
        self._sandbox_id = identifier(sandbox_id)
        self._policy = Policy() if timeout is None else Policy(timeout=timeout)
        self._metadata = arguments.metadata(metadata)
        self._needs_cleanup = True
        self._runtime = runtime.current()  # now, since a finalizer is no place to start a thread
        self._leftovers = self._runtime.local(_Leftovers)
        self._leftovers.sandboxes[id(self)] = self

    @property
    def sandbox_id(self) -> str:
        return self._sandbox_id

    @property
    def timeout(self) -> float:
        return self._policy.timeout

    @property
    def metadata(self) -> dict[str, Any]:
        return self._metadata

    @property
    def status(self) -> SandboxStatus:
        return SandboxStatus.CREATED if self._needs_cleanup else SandboxStatus.CLOSED

    @property
    def logger(self) -> logging.Logger:
        return logger_for(type(self), self.sandbox_id)

    def info(self) -> SandboxInfo:
        return SandboxInfo(
            sandbox_id=self.sandbox_id,
            status=self.status,
            backend=type(self).__name__,
            policy=self._policy,
            metadata=self.metadata,
            limits={},
            started_at=None,
            expires_at=None,
            close_reason=None if self._needs_cleanup else CloseReason.CLOSED,
        )

    async def cleanup(self) -> None:
        """Closes the sandbox's servers, if it has any, then calls `remove`. Once that has worked, it does nothing."""
        if self._needs_cleanup:
            await self.remove()
            self._needs_cleanup = False

    @abstractmethod
    async def remove(self) -> None:
        """Destroys the sandbox. Calling it again must do nothing."""

    def __del__(self) -> None:
        if self._needs_cleanup and not sys.is_finalizing():
            self._runtime.spawn_soon(lambda: self._leftovers.clean(self))
