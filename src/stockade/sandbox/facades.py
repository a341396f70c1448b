"""The public classes. Each method is a method of the async core, wrapped to be called or to be awaited."""

import functools
import logging
import os
import weakref
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Concatenate, Generic, ParamSpec, Self, TypeVar

from stockade import backends, runtime
from stockade.backends.base import Backend, Use
from stockade.gate.approval import Approver, HeldApprover
from stockade.policy import Policy
from stockade.sandbox import arguments, base, commands, files, ports
from stockade.sandbox import snapshot as snapshots
from stockade.sandbox.base import BaseSandbox
from stockade.sandbox.commands import Background
from stockade.sandbox.lifecycle import TOOL_HISTORY, Extension
from stockade.sandbox.record import EnvironmentType, Record, SandboxInfo, SandboxStatus, environment_of
from stockade.sandbox.session import Session
from stockade.sandbox.snapshot import Snapshot
from stockade.sandbox.tools import config as tool_config
from stockade.sandbox.tools.model import Context
from stockade.sandbox.tools.servers import ToolServers

if TYPE_CHECKING:
    from stockade.sandbox.functions.offer import Offer

Core = TypeVar("Core")
Held = TypeVar("Held", covariant=True)
P = ParamSpec("P")
R = TypeVar("R")

_DEFAULT_POLICY = Policy()
_USUAL_BACKENDS = {EnvironmentType.KUBERNETES: "kubernetes", EnvironmentType.SUPERCOMPUTER: "slurm"}


class Facade(Generic[Held]):
    """Only this package reads `_core`."""

    def __init__(self, core: Held, owner: object) -> None:
        self._core = core
        self._owner = owner  # keeps the sandbox from being collected while a part of it is in use


def blocking(
    method: Callable[Concatenate[Core, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[Facade[Core], P], R]:
    @functools.wraps(method)
    def call(self: Facade[Core], /, *args: P.args, **kwargs: P.kwargs) -> R:
        return runtime.run_blocking(method(self._core, *args, **kwargs))

    return call


def awaitable(
    method: Callable[Concatenate[Core, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[Facade[Core], P], Coroutine[Any, Any, R]]:
    @functools.wraps(method)
    async def call(self: Facade[Core], /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await runtime.run_awaiting(method(self._core, *args, **kwargs))

    return call


class _AnyProcess(Facade[Background]):
    @property
    def pid(self) -> int | None:
        """Inside the sandbox; None if the program could not be started."""
        return self._core.pid

    @property
    def running(self) -> bool:
        return self._core.running


class Process(_AnyProcess):
    """A background command or a terminal."""

    read = blocking(Background.read)
    write = blocking(Background.write)
    close_stdin = blocking(Background.close_stdin)
    send_signal = blocking(Background.send_signal)
    resize = blocking(Background.resize)
    kill = blocking(Background.kill)
    wait = blocking(Background.wait)


class AsyncProcess(_AnyProcess):
    """A background command or a terminal."""

    read = awaitable(Background.read)
    write = awaitable(Background.write)
    close_stdin = awaitable(Background.close_stdin)
    send_signal = awaitable(Background.send_signal)
    resize = awaitable(Background.resize)
    kill = awaitable(Background.kill)
    wait = awaitable(Background.wait)


def giving_process(
    start: Callable[Concatenate[Facade[Core], P], Background],
) -> Callable[Concatenate[Facade[Core], P], Process]:
    @functools.wraps(start)
    def call(self: Facade[Core], /, *args: P.args, **kwargs: P.kwargs) -> Process:
        return Process(start(self, *args, **kwargs), self._owner)

    return call


def giving_async_process(
    start: Callable[Concatenate[Facade[Core], P], Coroutine[Any, Any, Background]],
) -> Callable[Concatenate[Facade[Core], P], Coroutine[Any, Any, AsyncProcess]]:
    @functools.wraps(start)
    async def call(self: Facade[Core], /, *args: P.args, **kwargs: P.kwargs) -> AsyncProcess:
        return AsyncProcess(await start(self, *args, **kwargs), self._owner)

    return call


class _AnyPort(Facade[ports.Exposed]):
    @property
    def port(self) -> int:
        """The host's."""
        return self._core.port

    @property
    def url(self) -> str:
        return self._core.url

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.url}>"


class Port(_AnyPort):
    """A port of the sandbox on the host's loopback. It stays open until it or the sandbox is closed."""

    close = blocking(ports.Exposed.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncPort(_AnyPort):
    """A port of the sandbox on the host's loopback. It stays open until it or the sandbox is closed."""

    close = awaitable(ports.Exposed.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Commands(Facade[commands.Commands]):
    run = blocking(commands.Commands.run)
    start = giving_process(blocking(commands.Commands.start))


class AsyncCommands(Facade[commands.Commands]):
    run = awaitable(commands.Commands.run)
    start = giving_async_process(awaitable(commands.Commands.start))


class Files(Facade[files.Files]):
    write = blocking(files.Files.write)
    read = blocking(files.Files.read)
    read_text = blocking(files.Files.read_text)
    list = blocking(files.Files.list)
    stat = blocking(files.Files.stat)
    exists = blocking(files.Files.exists)
    move = blocking(files.Files.move)
    remove = blocking(files.Files.remove)
    upload = blocking(files.Files.upload)
    download = blocking(files.Files.download)


class AsyncFiles(Facade[files.Files]):
    write = awaitable(files.Files.write)
    read = awaitable(files.Files.read)
    read_text = awaitable(files.Files.read_text)
    list = awaitable(files.Files.list)
    stat = awaitable(files.Files.stat)
    exists = awaitable(files.Files.exists)
    move = awaitable(files.Files.move)
    remove = awaitable(files.Files.remove)
    upload = awaitable(files.Files.upload)
    download = awaitable(files.Files.download)


class McpServers(Facade[ToolServers]):
    """A sandbox's tool servers: `sandbox.mcpservers`, or a further set that ends with the same sandbox."""

    def __init__(self, mcp_config: tool_config.Config, sandbox: "Sandbox | AsyncSandbox") -> None:
        if not isinstance(sandbox, AnySandbox):
            arguments.refuse("sandbox", "a sandbox", sandbox)
        super().__init__(sandbox._make_tool_servers(mcp_config), sandbox)

    list_tools = awaitable(ToolServers.list_tools)
    call_tool = awaitable(ToolServers.call_tool)
    close = awaitable(ToolServers.close)


class BlockingMcpServers(Facade[ToolServers]):
    list_tools = blocking(ToolServers.list_tools)
    call_tool = blocking(ToolServers.call_tool)
    close = blocking(ToolServers.close)


class AnySandbox(Facade[Session]):
    """What `Sandbox` and `AsyncSandbox` share. A subclass may replace the class variables and the three hooks."""

    _environment: ClassVar[EnvironmentType | None] = None  # where its backend has to be
    _is_desktop: ClassVar[bool] = False
    _is_served: ClassVar[bool] = False
    _use: ClassVar[Use] = "cells"
    _offer: "Offer | None" = None

    def __init__(
        self,
        policy: Policy | str | os.PathLike[str] | None = None,
        *,
        backend: str | Backend = "auto",
        env: Mapping[str, str] | None = None,
        image: str | None = None,
        approver: Approver | None = None,
        mcp_config: tool_config.Config | None = None,
        metadata: Mapping[str, Any] | None = None,
        sandbox_id: str | None = None,
        snapshot: Snapshot | str | None = None,
        functions: Sequence[Callable[..., Any]] | None = None,
        guest_tools: Context | None = None,
        **overrides: Any,
    ) -> None:
        """`policy` may be a profile's name or a TOML file's path.

        Any policy key, such as `timeout` or `preload`, may be given here to override the policy's.
        With a `snapshot` it starts from that, and both override the snapshot's own policy."""
        origin = None
        if snapshot is not None:
            snapshot = snapshots.resolve(snapshot)
            origin, given = snapshots.origin_of(snapshot), effective_policy(policy, {}).given()
            if not self._is_served:  # there the template alone decides
                policy = snapshots.policy_of(snapshot).replace(**given)
            if backend == "auto" and (place := snapshots.place_of(snapshot)):
                backend, image = place[0], image or place[1]
        chosen = self._choose(backend)
        if image is not None and not chosen.takes_image:
            arguments.refuse("image", f"left out: the {chosen.name} backend uses the host's Python", image)
        arguments.callback("approver", approver)
        policy = effective_policy(policy, overrides)
        if image is None:
            chosen.require_tools(policy)
        record = Record(
            policy=policy,
            backend=chosen.name,
            metadata=arguments.metadata(metadata),
            sandbox_id=base.identifier(sandbox_id),
            image=None if image is None else arguments.label("image", image),
            is_desktop=self._is_desktop,
            is_served=self._is_served,
            use=self._use,
        )
        self._for_forks: dict[str, Any] = {"approver": approver}
        self._approver = None if approver is None else HeldApprover(approver)
        ask = None if self._approver is None else self._approver.weakly()
        session = Session(record, chosen, arguments.env(env), ask, origin)
        session.extension = self._extend(session)
        if origin:
            session.require_snapshots()
        Facade.__init__(self, session, owner=None)
        self._tool_servers = self._make_tool_servers(mcp_config)
        if functions is not None or guest_tools is not None:
            self._open_to_the_guest(functions, guest_tools)
            self._for_forks |= {"functions": functions and tuple(functions), "guest_tools": guest_tools}
            self._for_forks |= {"mcp_config": mcp_config} if guest_tools else {}
        # Weakly, since a failed start's traceback leads from the session back here. The runtime holds one that runs.
        weakref.finalize(self, _abandon, weakref.ref(session)).atexit = False
        self._after_init()

    @staticmethod
    def _awaitable_class() -> type["AsyncSandbox"]:
        return AsyncSandbox

    def _extend(self, session: Session) -> Extension | None:
        return None

    def _after_init(self) -> None:
        pass

    def _child(self, snapshot: Snapshot, keys: Mapping[str, Any]) -> Self:
        metadata = {key: each for key, each in self.metadata.items() if key != TOOL_HISTORY}
        return type(self)(**{**self._for_forks, "metadata": metadata, **keys}, snapshot=snapshot)

    def _open_to_the_guest(self, functions: object, guest_tools: object) -> None:
        from stockade.sandbox.functions import offer, serving  # most sandboxes are given none

        given = offer.Offer(functions, guest_tools, self._tool_servers)
        if given.functions or given.servers:
            self._offer, self._core.functions = given, serving.Calls(self._core, given)

    def _make_tool_servers(self, config: tool_config.Config | None) -> ToolServers:
        logger = functools.partial(base.logger_for, type(self), self.sandbox_id)
        return ToolServers(self._core, tool_config.read(config), logger)

    def _choose(self, backend: str | Backend) -> Backend:
        wanted = self._environment
        if wanted is None:
            return backends.choose(backend)
        if backend == "auto" and environment_of(backends.default_name()) != wanted:
            return backends.by_name(_USUAL_BACKENDS.get(wanted, "auto"))
        chosen = backends.choose(backend)
        if environment_of(chosen.name) != wanted:
            arguments.refuse("backend", f"a {wanted} one for {type(self).__name__} (AsyncSandbox takes any)", backend)
        return chosen

    @property
    def sandbox_id(self) -> str:
        return self._core.record.sandbox_id

    @property
    def metadata(self) -> dict[str, Any]:
        return self._core.record.metadata

    @property
    def policy(self) -> Policy:
        return self._core.policy

    @property
    def status(self) -> SandboxStatus:
        return self._core.status

    @property
    def timeout(self) -> float:
        return self._core.policy.timeout

    @property
    def logger(self) -> logging.Logger:
        return base.logger_for(type(self), self.sandbox_id)

    def info(self) -> SandboxInfo:
        """The sandbox's state, its policy, and what holds each of its limits."""
        return self._core.info()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.sandbox_id!r} {self.status}>"


class Sandbox(AnySandbox):
    """A disposable place to run code. It is running when the constructor returns."""

    run_code = run_python = blocking(Session.run_code)
    run_script = blocking(Session.run_script)
    set_lifetime = blocking(Session.set_lifetime)
    restart = blocking(Session.restart)
    stop_kernel = blocking(Session.stop_kernel)
    usage = blocking(Session.usage)
    changes = blocking(Session.changes)
    snapshot = blocking(snapshots.take)
    rollback = blocking(snapshots.rollback)
    set_network = blocking(Session.set_network)
    pause = blocking(Session.pause)
    resume = blocking(Session.resume)
    close = remove = blocking(Session.close)

    def fork(self, **keys: Any) -> Self:
        """Another sandbox with its variables, files, policy, approver and functions. `keys` are the constructor's."""
        with self.snapshot() as snapshot:
            return self._child(snapshot, keys)

    def expose(self, port: int, host_port: int = 0) -> Port:
        """Shows the sandbox's TCP `port` on the host's loopback, at `host_port` or else at a free one."""
        return Port(runtime.run_blocking(ports.expose(self._core, port, host_port)), self)

    def cleanup(self) -> None:
        """Closes the MCP servers, giving each a moment to finish, and then the sandbox."""
        try:
            runtime.run_blocking(self._core.close_dependants())
        finally:
            self.remove()

    @property
    def commands(self) -> Commands:
        return Commands(commands.Commands(self._core), self)

    @property
    def files(self) -> Files:
        return Files(files.Files(self._core), self)

    @property
    def mcpservers(self) -> BlockingMcpServers:
        return BlockingMcpServers(self._tool_servers, self)

    def _after_init(self) -> None:
        try:
            runtime.run_blocking(self._core.start())
        except BaseException:
            self._core.abandon()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object = None, /, *_: object) -> None:
        try:
            if kind and self._core.copies:  # nobody chose to give up the changes
                runtime.run_blocking(self._core.end())
        finally:
            self.close()


class AsyncSandbox(AnySandbox, BaseSandbox):
    """`Sandbox` for asyncio. It starts at `async with`, or at its first call."""

    _mcpservers: Callable[[], McpServers | None] = staticmethod(lambda: None)

    start = awaitable(Session.start)
    run_code = run_python = awaitable(Session.run_code)
    run_script = awaitable(Session.run_script)
    set_lifetime = awaitable(Session.set_lifetime)
    restart = awaitable(Session.restart)
    stop_kernel = awaitable(Session.stop_kernel)
    usage = awaitable(Session.usage)
    changes = awaitable(Session.changes)
    snapshot = awaitable(snapshots.take)
    rollback = awaitable(snapshots.rollback)
    set_network = awaitable(Session.set_network)
    pause = awaitable(Session.pause)
    resume = awaitable(Session.resume)
    close = remove = awaitable(Session.close)

    async def fork(self, **keys: Any) -> Self:
        """Another sandbox with its variables, files, policy, approver and functions. `keys` are the constructor's."""
        with await self.snapshot() as snapshot:
            return await self._child(snapshot, keys).__aenter__()

    async def expose(self, port: int, host_port: int = 0) -> AsyncPort:
        """Shows the sandbox's TCP `port` on the host's loopback, at `host_port` or else at a free one."""
        return AsyncPort(await runtime.run_awaiting(ports.expose(self._core, port, host_port)), self)

    async def cleanup(self) -> None:
        """Closes the MCP servers, giving each a moment to finish, and then the sandbox."""
        try:
            await runtime.run_awaiting(self._core.close_dependants())
        finally:
            await self.remove()

    @property
    def commands(self) -> AsyncCommands:
        return AsyncCommands(commands.Commands(self._core), self)

    @property
    def files(self) -> AsyncFiles:
        return AsyncFiles(files.Files(self._core), self)

    @property
    def mcpservers(self) -> McpServers:
        # A cycle would leave a forgotten sandbox running until the collector came by, hence the weak reference.
        if (servers := self._mcpservers()) is None:
            servers = McpServers.__new__(McpServers)
            Facade.__init__(servers, self._tool_servers, self)
            self._mcpservers = weakref.ref(servers)
        return servers

    async def __aenter__(self) -> Self:
        try:
            await self.start()
        except BaseException:
            self._core.abandon()
            raise
        return self

    async def __aexit__(self, kind: object = None, /, *_: object) -> None:
        try:
            if kind and self._core.copies:
                await runtime.run_awaiting(self._core.end())
        finally:
            await self.close()


class LocalSandbox(AsyncSandbox):
    """On this machine. `backend` may name any of the local ones."""

    _environment = EnvironmentType.LOCAL


class KubernetesSandbox(AsyncSandbox):
    """In a pod. `backend` may be a configured `KubernetesBackend`."""

    _environment = EnvironmentType.KUBERNETES


class SuperSandbox(AsyncSandbox):
    """In a Slurm job. `backend` may be "pbs", or a configured `SlurmBackend` or `PbsBackend`."""

    _environment = EnvironmentType.SUPERCOMPUTER


def _abandon(held: "weakref.ref[Session]") -> None:
    if session := held():
        session.abandon()


def as_async(sandbox: object) -> AsyncSandbox:
    """The same sandbox with verbs to await, so that code which takes either class is written once."""
    if not isinstance(sandbox, AnySandbox):
        arguments.refuse("sandbox", "a Sandbox or an AsyncSandbox", sandbox)
    view = object.__new__(sandbox._awaitable_class())
    vars(view).update(vars(sandbox), _owner=sandbox)
    return view


async def placed(sandbox: AnySandbox, path: str) -> str:
    """Where code and commands find what a file call would call `path`."""
    return await runtime.run_awaiting(sandbox._core.placed(path))


def offer_of(sandbox: AnySandbox) -> "Offer | None":
    """The functions and tools that its cells can call, if any."""
    return sandbox._offer


def effective_policy(policy: Policy | str | os.PathLike[str] | None, overrides: Mapping[str, Any]) -> Policy:
    if policy is None:
        policy = _DEFAULT_POLICY
    elif isinstance(policy, str | os.PathLike):
        policy = Policy.load(policy)
    elif not isinstance(policy, Policy):
        arguments.refuse("policy", "a Policy, a profile's name or a TOML file's path", policy)
    given = {key: value for key, value in overrides.items() if value is not None}
    return policy.replace(**given) if given else policy
