import asyncio
from dataclasses import dataclass, field
from typing import ClassVar

import pytest

from stockade import NativeBackend
from stockade.backends.base import Backend


@dataclass(frozen=True, eq=False)
class Watched(Backend):
    """The native backend, which also tells what became of its sandboxes and can be made to fail."""

    name: ClassVar[str] = "native"
    spares: int = 0
    failures: list = field(default_factory=list)  # the next starts raise these
    started: list = field(default_factory=list)
    open: set = field(default_factory=set)
    open_counts: list = field(default_factory=list)
    events: list = field(default_factory=list)
    shared: "Watched | None" = None
    is_stuck: bool = False

    __hash__ = object.__hash__

    def __eq__(self, other):
        return self is other

    async def start(self, spec):
        self.events.append("start")
        if self.is_stuck:
            try:
                await asyncio.Event().wait()
            finally:
                self.events.append("gave up")
        if self.failures:
            raise self.failures.pop(0)
        instance = await NativeBackend().start(spec)
        destroy = instance.destroy

        async def destroy_and_tell():
            await destroy()
            self.open.discard(instance)

        instance.destroy = destroy_and_tell
        self.started.append(instance)
        self.open.add(instance)
        self.open_counts.append(len(self.open))
        return instance

    def for_many(self, concurrency):
        self.events.append(f"for {concurrency}")
        return self.shared or self

    async def shut_down(self):
        self.events.append(f"shut down with {len(self.open)} open")


@pytest.fixture
def watched(backend):
    return Watched
