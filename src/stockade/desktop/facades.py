"""The public classes: a sandbox's, with the desktop's verbs added."""

import os
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar, Unpack, cast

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
from stockade.sandbox.session import Session
from stockade.sandbox.tools.config import Config

P = ParamSpec("P")
R = TypeVar("R")

_Verb = Callable[Concatenate[DesktopSession, P], Coroutine[Any, Any, R]]


# The casts hold because a desktop's session is always a DesktopSession.
def _called(verb: _Verb[P, R]) -> Callable[Concatenate[_Facade[Session], P], R]:
    return _blocking(cast(Any, verb))


def _awaited(verb: _Verb[P, R]) -> Callable[Concatenate[_Facade[Session], P], Coroutine[Any, Any, R]]:
    return _awaitable(cast(Any, verb))


class _Desktop(_Sandbox):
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

    screenshot = _called(verbs.screenshot)
    click = _called(verbs.click)
    move = _called(verbs.move)
    drag = _called(verbs.drag)
    scroll = _called(verbs.scroll)
    type = _called(verbs.type_text)
    press = _called(verbs.press)
    launch = _giving_process(_called(verbs.launch))
    open = _called(verbs.open_url)
    act = _called(verbs.act)
    watch = _called(verbs.watch)
    hand_back = _called(verbs.hand_back)


class AsyncDesktop(_Desktop, AsyncSandbox):
    """`Desktop` for asyncio. It starts at `async with`, or at its first call."""

    screenshot = _awaited(verbs.screenshot)
    click = _awaited(verbs.click)
    move = _awaited(verbs.move)
    drag = _awaited(verbs.drag)
    scroll = _awaited(verbs.scroll)
    type = _awaited(verbs.type_text)
    press = _awaited(verbs.press)
    launch = _giving_async_process(_awaited(verbs.launch))
    open = _awaited(verbs.open_url)
    act = _awaited(verbs.act)
    watch = _awaited(verbs.watch)
    hand_back = _awaited(verbs.hand_back)
