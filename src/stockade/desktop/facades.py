"""The public classes: a sandbox's, with the desktop's verbs added."""

import functools
import os
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar

from stockade import backends
from stockade.backends.base import Backend
from stockade.desktop import geometry, verbs
from stockade.desktop.geometry import Size
from stockade.desktop.session import DISPLAY, DesktopPart, with_desktop_limits
from stockade.gate.approval import Approver
from stockade.policy import Policy
from stockade.sandbox import arguments
from stockade.sandbox.facades import (
    AnySandbox,
    AsyncSandbox,
    Facade,
    Sandbox,
    awaitable,
    blocking,
    effective_policy,
    giving_async_process,
    giving_process,
)
from stockade.sandbox.session import Session
from stockade.sandbox.tools.config import Config

P = ParamSpec("P")
R = TypeVar("R")

_Verb = Callable[Concatenate[DesktopPart, P], Coroutine[Any, Any, R]]
_RUN_OUR_IMAGES = ("docker", "podman", "gvisor", "qemu", "firecracker")


def _on_session(verb: _Verb[P, R]) -> Callable[Concatenate[Session, P], Coroutine[Any, Any, R]]:
    @functools.wraps(verb)
    def call(session: Session, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]:
        assert isinstance(session.extension, DesktopPart)
        return verb(session.extension, *args, **kwargs)

    return call


def _called(verb: _Verb[P, R]) -> Callable[Concatenate[Facade[Session], P], R]:
    return blocking(_on_session(verb))


def awaited(verb: _Verb[P, R]) -> Callable[Concatenate[Facade[Session], P], Coroutine[Any, Any, R]]:
    return awaitable(_on_session(verb))


class _Desktop(AnySandbox):
    _is_desktop = True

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
        **overrides: Any,
    ) -> None:
        """Takes a sandbox's arguments, and the screen's `size`. Limits that the policy leaves unset suit a browser."""
        self._size = geometry.screen_size(size)
        super().__init__(
            with_desktop_limits(effective_policy(policy, overrides)),
            backend=backend,
            env={**arguments.env(env), "DISPLAY": DISPLAY},  # the sandbox's own, whatever the caller passed
            image="desktop" if image is None and backends.choose(backend).name in _RUN_OUR_IMAGES else image,
            approver=approver,
            mcp_config=mcp_config,
            metadata=metadata,
            sandbox_id=sandbox_id,
        )

    @staticmethod
    def _awaitable_class() -> type[AsyncSandbox]:
        return AsyncDesktop

    def _extend(self, session: Session) -> DesktopPart:
        self._part = DesktopPart(session, self._size)
        return self._part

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
        holder = self._part.control.holder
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
    launch = giving_process(_called(verbs.launch))
    open = _called(verbs.open_url)
    act = _called(verbs.act)
    watch = _called(verbs.watch)
    hand_back = _called(verbs.hand_back)


class AsyncDesktop(_Desktop, AsyncSandbox):
    """`Desktop` for asyncio. It starts at `async with`, or at its first call."""

    screenshot = awaited(verbs.screenshot)
    click = awaited(verbs.click)
    move = awaited(verbs.move)
    drag = awaited(verbs.drag)
    scroll = awaited(verbs.scroll)
    type = awaited(verbs.type_text)
    press = awaited(verbs.press)
    launch = giving_async_process(awaited(verbs.launch))
    open = awaited(verbs.open_url)
    act = awaited(verbs.act)
    watch = awaited(verbs.watch)
    hand_back = awaited(verbs.hand_back)
