"""The public classes: a sandbox's, with the desktop's verbs added."""

import os
from collections.abc import Mapping
from typing import Any, Unpack

from stockade.backends.base import Backend
from stockade.desktop import geometry, verbs
from stockade.desktop.geometry import Size
from stockade.desktop.session import DesktopSession
from stockade.gate.approval import Approver
from stockade.policy import Policy
from stockade.policy.model import PolicyKeys
from stockade.sandbox.facades import (
    AsyncSandbox,
    Sandbox,
    _awaitable,
    _blocking,
    _Facade,
    _giving_async_process,
    _giving_process,
    _Sandbox,
)
from stockade.sandbox.tools.config import Config


class _Desktop(_Sandbox, _Facade[DesktopSession]):  # type: ignore[misc]
    _is_desktop = True
    _session_class = DesktopSession
    _core: DesktopSession

    def __init__(
        self,
        policy: Policy | str | os.PathLike[str] | None = None,
        *,
        size: Size = geometry.USUAL_SIZE,
        backend: str | Backend = "auto",
        env: Mapping[str, str] | None = None,
        image: str | None = None,
        approver: Approver | None = None,
        mcp_config: Config | None = None,
        metadata: Mapping[str, Any] | None = None,
        sandbox_id: str | None = None,
        **overrides: Unpack[PolicyKeys],
    ) -> None:
        """Takes a sandbox's arguments, and the screen's `size`. Limits that the policy leaves unset suit a browser."""
        self._size = geometry.screen_size(size)
        super().__init__(
            policy,
            backend=backend,
            env=env,
            image=image,
            approver=approver,
            mcp_config=mcp_config,
            metadata=metadata,
            sandbox_id=sandbox_id,
            **overrides,
        )

    def _after_init(self) -> None:
        self._core.furnish(self._size)
        super()._after_init()

    @property
    def size(self) -> Size:
        return self._size

    @property
    def scaled_size(self) -> Size:
        """Of act()'s screenshots and coordinates: `size`, or less where a model could not take so large an image."""
        return geometry.size_for_models(self._size)

    @property
    def controller(self) -> str | None:
        """The person who has taken control, if anyone has."""
        holder = self._core.control.holder
        return holder.name if holder else None


class Desktop(_Desktop, Sandbox):
    """A sandbox with a screen, a mouse and a keyboard. It is running when the constructor returns."""

    screenshot = _blocking(verbs.screenshot)
    click = _blocking(verbs.click)
    move = _blocking(verbs.move)
    drag = _blocking(verbs.drag)
    scroll = _blocking(verbs.scroll)
    type = _blocking(verbs.type_text)
    press = _blocking(verbs.press)
    launch = _giving_process(_blocking(verbs.launch))
    open = _blocking(verbs.open_url)
    act = _blocking(verbs.act)
    watch = _blocking(verbs.watch)
    hand_back = _blocking(verbs.hand_back)


class AsyncDesktop(_Desktop, AsyncSandbox):
    """`Desktop` for asyncio. It starts at `async with`, or at its first call."""

    screenshot = _awaitable(verbs.screenshot)
    click = _awaitable(verbs.click)
    move = _awaitable(verbs.move)
    drag = _awaitable(verbs.drag)
    scroll = _awaitable(verbs.scroll)
    type = _awaitable(verbs.type_text)
    press = _awaitable(verbs.press)
    launch = _giving_async_process(_awaitable(verbs.launch))
    open = _awaitable(verbs.open_url)
    act = _awaitable(verbs.act)
    watch = _awaitable(verbs.watch)
    hand_back = _awaitable(verbs.hand_back)
