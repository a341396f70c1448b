"""One sandbox that the server holds for a key."""

import asyncio
import contextlib
import posixpath
import re
import secrets
import string
import time
from collections.abc import Mapping
from datetime import UTC, datetime

from stockade.errors import StockadeError
from stockade.gate.approval import Approver
from stockade.policy import Policy
from stockade.sandbox import arguments
from stockade.sandbox.record import SandboxStatus
from stockade.sandbox.served import ServedSandbox
from stockade.server.contexts import HOME, Contexts
from stockade.server.keys import Key
from stockade.server.processes import Processes
from stockade.server.samples import Samples
from stockade.server.templates import Template
from stockade.server.watchers import Watchers

ID_PATTERN = re.compile("[a-z0-9]{20}")
# More than these wait their turn, since each holds buffers.
_TRANSFERS_AT_ONCE, _LISTINGS_AT_ONCE = 32, 2


class Hosted:
    def __init__(
        self,
        key: Key,
        template: Template,
        policy: Policy,
        env: Mapping[str, str],
        metadata: Mapping[str, str],
        approver: Approver | None,
    ) -> None:
        self.id = "".join(secrets.choice(string.ascii_lowercase + string.digits) for _ in range(20))
        self.key = key
        self.template = template
        self.metadata = arguments.metadata(metadata)  # the client's own
        self.access_token = secrets.token_hex(32)
        self.traffic_token = secrets.token_hex(32)
        self._made_at = datetime.now(UTC)
        self.place = time.monotonic_ns() // 1000  # in a listing. A counter would tell one key how many others make.
        self.request = "", b""  # the Idempotency-Key of the request that made it, and that request's digest
        self._killed = False
        self.box = _class_for(template.desktop)(
            policy,
            backend=template.backend,
            image=template.image,
            env=env,
            # With an approver, "auto" would stop at all flagged code, which an application moved here does not expect.
            approver=approver if policy.review != "auto" or any(each.writable for each in policy.mounts) else None,
            metadata={**metadata, "api_key": key.name, "template": template.name},
            sandbox_id=self.id,
        )
        self.processes = Processes()
        self.contexts = Contexts(self.box)
        self.watchers = Watchers(self.box.files)
        self.samples = Samples(self.box)
        self.transfers = asyncio.Semaphore(_TRANSFERS_AT_ONCE)
        self.listings = asyncio.Semaphore(_LISTINGS_AT_ONCE)

    @property
    def running(self) -> bool:
        return not self._killed and self.box.status == SandboxStatus.RUNNING

    @property
    def started_at(self) -> datetime:
        return self.box.info().started_at or self._made_at

    @property
    def ends_at(self) -> datetime:
        return self.box.info().expires_at or self._made_at

    async def destroy(self, by: str | None, why: str | None) -> None:
        was_running, self._killed = self.running, True
        self.processes.hurry()
        try:
            if was_running and by:
                with contextlib.suppress(StockadeError):  # nothing may keep a sandbox from being killed
                    await self.box.record_kill(by, why)
        finally:
            await self.box.close()


def absolute(path: str) -> str:
    """For the SDKs a relative path starts at the user's home, not at /workspace."""
    path = HOME + path[1:] if path == "~" or path.startswith("~/") else path
    return posixpath.normpath("/" + posixpath.join(HOME, path).lstrip("/"))


def _class_for(is_desktop: bool) -> type[ServedSandbox]:
    if not is_desktop:
        return ServedSandbox
    from stockade.server.desktops import ServedDesktop

    return ServedDesktop
