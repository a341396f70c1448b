import asyncio
import logging
import subprocess
import sys
import threading
import uuid

import pytest

from stockade import (
    AsyncSandbox,
    BaseSandbox,
    EnvironmentType,
    InvalidArgument,
    KubernetesSandbox,
    LocalSandbox,
    SandboxStatus,
    SuperSandbox,
)


class Mine(BaseSandbox):
    def __init__(self, removed, **keys):
        super().__init__(**keys)
        self.removed = removed

    async def remove(self):
        self.removed.release()


def test_the_contract_is_abstract():
    with pytest.raises(TypeError, match="remove"):
        BaseSandbox()


async def test_identity(backend):
    shared = {"team": "a"}
    first, second = LocalSandbox(timeout=60, metadata=shared), LocalSandbox(metadata=shared, sandbox_id="named-sandbox")
    first.metadata["more"] = 1
    assert isinstance(first, BaseSandbox)
    assert (uuid.UUID(first.sandbox_id).version, first.timeout, second.metadata) == (4, 60, {"team": "a"})
    assert second.logger is logging.getLogger("sandbox.LocalSandbox.named-sa")
    assert first.mcpservers is first.mcpservers
    assert await first.mcpservers.list_tools() == []
    assert (first.info().status, first.info().env_type) == (SandboxStatus.RUNNING, EnvironmentType.LOCAL)
    for box in (first, second):
        await asyncio.gather(box.cleanup(), box.cleanup(), box.remove())
        await box.cleanup()
        assert box.info().status is SandboxStatus.CLOSED


def test_a_class_only_chooses_the_backend(monkeypatch):
    assert KubernetesSandbox().info().env_type is EnvironmentType.KUBERNETES
    assert [SuperSandbox(**keys).info().backend for keys in ({}, {"backend": "pbs"})] == ["slurm", "pbs"]
    monkeypatch.setenv("STOCKADE_BACKEND", "pbs")
    assert [kind().info().backend for kind in (LocalSandbox, SuperSandbox, AsyncSandbox)] == ["auto", "pbs", "pbs"]
    with pytest.raises(InvalidArgument, match="a local one"):
        LocalSandbox(backend="slurm")


async def test_a_subclass_is_removed_once():
    removed = threading.Semaphore(0)
    box = Mine(removed, timeout=5)
    await box.cleanup()
    await box.cleanup()
    assert (box.timeout, box.info().status) == (5, SandboxStatus.CLOSED)
    del box
    assert [removed.acquire(timeout=0.1), removed.acquire(timeout=0.1)] == [True, False]


@pytest.mark.parametrize("has_loop", [True, False])
def test_a_forgotten_subclass_is_removed(has_loop):
    removed = threading.Semaphore(0)

    async def forget():
        Mine(removed)

    asyncio.run(forget()) if has_loop else Mine(removed)
    assert removed.acquire(timeout=30)


def test_a_subclass_is_removed_before_the_process_exits():
    program = """
import asyncio, stockade

class Slow(stockade.BaseSandbox):
    async def remove(self):
        await asyncio.sleep(0.2)
        print(self.sandbox_id)

kept, done = Slow(sandbox_id="kept"), Slow(sandbox_id="done")
asyncio.run(done.cleanup())
Slow(sandbox_id="dropped")
"""
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert (sorted(said.stdout.split()), said.stderr) == (["done", "dropped", "kept"], "")
