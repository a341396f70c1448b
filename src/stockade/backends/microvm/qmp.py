"""Saves a VM through QEMU's machine protocol."""

import asyncio
import json
import socket
from pathlib import Path
from typing import Any

from stockade.backends.microvm.machine import read_line
from stockade.backends.shared import anchor
from stockade.errors import BackendUnavailable


async def save(qmp: socket.socket, path: Path) -> None:
    await _call(qmp, "qmp_capabilities")
    await _call(qmp, "stop")
    await _call(qmp, "migrate-set-parameters", {"max-bandwidth": 1 << 40})
    with path.open("wb") as file:
        await _call(qmp, "getfd", {"fdname": "snapshot"}, file.fileno())
    await _call(qmp, "migrate", {"uri": "fd:snapshot"})
    while (progress := await _call(qmp, "query-migrate")).get("status") != "completed":
        if progress.get("status") in ("failed", "cancelled"):
            raise _failure(progress.get("error-desc"))
        await asyncio.sleep(0.02)


async def _call(qmp: socket.socket, name: str, arguments: dict[str, object] | None = None, *given: int) -> Any:
    await anchor.send(qmp, json.dumps({"execute": name, "arguments": arguments or {}}).encode(), given)
    while (line := await read_line(qmp)).endswith(b"\n"):
        answer = json.loads(line)  # or the greeting, or an event
        if "error" in answer:
            raise _failure(answer["error"].get("desc"))
        if "return" in answer:
            return answer["return"]
    raise _failure("QEMU ended")


def _failure(cause: object) -> BackendUnavailable:
    return BackendUnavailable(
        f"The VM's snapshot could not be saved: {cause}. Make room in the cache, or use QemuBackend(snapshots=False)."
    )
