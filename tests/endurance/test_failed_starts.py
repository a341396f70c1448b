"""A caller that goes on after a sandbox has failed to start."""

import asyncio
import gc
import weakref

import pytest
from support.host import eventually

from stockade import AsyncSandbox, PolicyError


async def test_a_sandbox_that_could_not_be_made_ready_is_collected(backend):
    """Or it would keep the snapshot that it came from, and so use up the quota."""
    box = AsyncSandbox(backend=backend, workdir="/usr/nowhere")
    session = weakref.ref(box._core)
    with pytest.raises(PolicyError, match="workdir"):
        await box.__aenter__()
    del box

    def is_gone():
        gc.collect()
        return session() is None

    assert await asyncio.to_thread(eventually, is_gone)
