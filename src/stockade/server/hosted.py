"""One sandbox that the server holds for a key."""

import contextlib
import secrets
import string
from collections.abc import Mapping
from datetime import UTC, datetime

from stockade import runtime
from stockade.errors import StockadeError
from stockade.gate.actions import Action
from stockade.gate.approval import Approver
from stockade.policy import Policy
from stockade.sandbox.facades import AsyncSandbox
from stockade.sandbox.session import SandboxStatus, Session
from stockade.server.keys import Key
from stockade.server.templates import Template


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
        self.metadata = dict(metadata)  # the client's own
        self.access_token = secrets.token_hex(32)
        self.traffic_token = secrets.token_hex(32)
        self._made_at = datetime.now(UTC)
        self._killed = False
        self.box = _class_for(template)(
            policy,
            backend=template.backend,
            image=template.image,
            env=env,
            # With an approver, "auto" would stop at all flagged code, which an application moved here does not expect.
            approver=approver if policy.review != "auto" or any(each.writable for each in policy.mounts) else None,
            metadata={**metadata, "api_key": key.name, "template": template.name},
            sandbox_id=self.id,
        )

    @property
    def session(self) -> Session:
        """The core, whose coroutines must go through `runtime.run_awaiting`."""
        return self.box._core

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
        try:
            if was_running and by:
                with contextlib.suppress(StockadeError):  # nothing may keep a sandbox from being killed
                    await runtime.run_awaiting(self._record_kill(by, why))
        finally:
            await self.box.close()

    async def _record_kill(self, by: str, why: str | None) -> None:
        line = f"kill the sandbox: {why}" if why else "kill the sandbox"
        async with await self.session.admit(Action(kind="control", code=line, by=by)):
            pass


def _class_for(template: Template) -> type[AsyncSandbox]:
    return AsyncSandbox
