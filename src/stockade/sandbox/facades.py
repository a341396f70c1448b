"""The public classes. Each method is a method of the async core, wrapped to be called or to be awaited."""

import functools
import logging
import os
import weakref
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack

from stockade import backends, runtime
from stockade.backends.base import Backend
from stockade.gate.approval import Approver
from stockade.policy import Policy
from stockade.policy.model import PolicyKeys
from stockade.sandbox import arguments, commands, contract, files
from stockade.sandbox.background import Background
from stockade.sandbox.contract import BaseSandbox, EnvironmentType, SandboxInfo, SandboxStatus
from stockade.sandbox.session import Session
from stockade.sandbox.tools import config as tool_config
from stockade.sandbox.tools.servers import ToolServers

Core = TypeVar("Core")
P = ParamSpec("P")
R = TypeVar("R")

_DEFAULT_POLICY = Policy()
_USUAL_BACKENDS = {EnvironmentType.KUBERNETES: "kubernetes", EnvironmentType.SUPERCOMPUTER: "slurm"}


class _Facade(Generic[Core]):
    def __init__(self, core: Core, owner: object) -> None:
        self._core = core
        self._owner = owner  # keeps the sandbox from being collected while a part of it is in use


def _blocking(
    method: Callable[Concatenate[Core, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[_Facade[Core], P], R]:
    @functools.wraps(method)
    def call(self: _Facade[Core], /, *args: P.args, **kwargs: P.kwargs) -> R:
        return runtime.run_blocking(method(self._core, *args, **kwargs))

    return call


def _awaitable(
    method: Callable[Concatenate[Core, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[_Facade[Core], P], Coroutine[Any, Any, R]]:
    @functools.wraps(method)
    async def call(self: _Facade[Core], /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await runtime.run_awaiting(method(self._core, *args, **kwargs))

    return call


class _Process(_Facade[Background]):
    @property
    def pid(self) -> int | None:
        """Inside the sandbox; None if the program could not be started."""
        return self._core.pid

    @property
    def running(self) -> bool:
        return self._core.running


class Process(_Process):
    """A background command or a terminal."""

    read = _blocking(Background.read)
    write = _blocking(Background.write)
    close_stdin = _blocking(Background.close_stdin)
    send_signal = _blocking(Background.send_signal)
    resize = _blocking(Background.resize)
    kill = _blocking(Background.kill)
    wait = _blocking(Background.wait)


class AsyncProcess(_Process):
    """A background command or a terminal."""

    read = _awaitable(Background.read)
    write = _awaitable(Background.write)
    close_stdin = _awaitable(Background.close_stdin)
    send_signal = _awaitable(Background.send_signal)
    resize = _awaitable(Background.resize)
    kill = _awaitable(Background.kill)
    wait = _awaitable(Background.wait)


def _giving_process(
    start: Callable[Concatenate[_Facade[Core], P], Background],
) -> Callable[Concatenate[_Facade[Core], P], Process]:
    @functools.wraps(start)
    def call(self: _Facade[Core], /, *args: P.args, **kwargs: P.kwargs) -> Process:
        return Process(start(self, *args, **kwargs), self._owner)

    return call


def _giving_async_process(
    start: Callable[Concatenate[_Facade[Core], P], Coroutine[Any, Any, Background]],
) -> Callable[Concatenate[_Facade[Core], P], Coroutine[Any, Any, AsyncProcess]]:
    @functools.wraps(start)
    async def call(self: _Facade[Core], /, *args: P.args, **kwargs: P.kwargs) -> AsyncProcess:
        return AsyncProcess(await start(self, *args, **kwargs), self._owner)

    return call


class Commands(_Facade[commands.Commands]):
    run = _blocking(commands.Commands.run)
    start = _giving_process(_blocking(commands.Commands.start))


class AsyncCommands(_Facade[commands.Commands]):
    run = _awaitable(commands.Commands.run)
    start = _giving_async_process(_awaitable(commands.Commands.start))


class Files(_Facade[files.Files]):
    write = _blocking(files.Files.write)
    read = _blocking(files.Files.read)
    read_text = _blocking(files.Files.read_text)
    list = _blocking(files.Files.list)
    stat = _blocking(files.Files.stat)
    exists = _blocking(files.Files.exists)
    move = _blocking(files.Files.move)
    remove = _blocking(files.Files.remove)
    upload = _blocking(files.Files.upload)
    download = _blocking(files.Files.download)


class AsyncFiles(_Facade[files.Files]):
    write = _awaitable(files.Files.write)
    read = _awaitable(files.Files.read)
    read_text = _awaitable(files.Files.read_text)
    list = _awaitable(files.Files.list)
    stat = _awaitable(files.Files.stat)
    exists = _awaitable(files.Files.exists)
    move = _awaitable(files.Files.move)
    remove = _awaitable(files.Files.remove)
    upload = _awaitable(files.Files.upload)
    download = _awaitable(files.Files.download)


class McpServers(_Facade[ToolServers]):
    """A sandbox's tool servers: `sandbox.mcpservers`, or a further set that ends with the same sandbox."""

    def __init__(self, mcp_config: tool_config.Config, sandbox: "Sandbox | AsyncSandbox") -> None:
        if not isinstance(sandbox, _Sandbox):
            arguments.refuse("sandbox", "a sandbox", sandbox)
        super().__init__(sandbox._make_tool_servers(mcp_config), sandbox)

    list_tools = _awaitable(ToolServers.list_tools)
    call_tool = _awaitable(ToolServers.call_tool)
    close = _awaitable(ToolServers.close)


class BlockingMcpServers(_Facade[ToolServers]):
    list_tools = _blocking(ToolServers.list_tools)
    call_tool = _blocking(ToolServers.call_tool)
    close = _blocking(ToolServers.close)


class _Sandbox(_Facade[Session]):
    _environment: ClassVar[EnvironmentType | None] = None  # where its backend has to be
    _is_desktop: ClassVar[bool] = False
    _session_class: ClassVar[type[Session]] = Session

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
        **overrides: Unpack[PolicyKeys],
    ) -> None:
        """`policy` may be a profile's name or a TOML file's path.

        Any policy key, such as `timeout` or `preload`, may be given here to override the policy's."""
        chosen = self._choose(backend)
        if image is not None and not chosen.takes_image:
            arguments.refuse("image", f"left out: the {chosen.name} backend uses the host's Python", image)
        arguments.callback("approver", approver)
        session = self._session_class(
            _effective_policy(policy, overrides),
            chosen,
            arguments.env(env),
            arguments.metadata(metadata),
            contract.identifier(sandbox_id),
            approver,
            None if image is None else arguments.label("image", image),
            self._is_desktop,
        )
        _Facade.__init__(self, session, owner=None)
        self._tool_servers = self._make_tool_servers(mcp_config)
        weakref.finalize(self, session.abandon).atexit = False
        self._after_init()

    def _after_init(self) -> None:
        pass

    def _make_tool_servers(self, config: tool_config.Config | None) -> ToolServers:
        logger = functools.partial(contract.logger_for, type(self), self.sandbox_id)
        return ToolServers(self._core, tool_config.read(config), logger)

    def _choose(self, backend: str | Backend) -> Backend:
        wanted = self._environment
        if wanted is None:
            return backends.choose(backend)
        if backend == "auto" and contract.environment_of(backends.default_name()) != wanted:
            return backends.by_name(_USUAL_BACKENDS.get(wanted, "auto"))
        chosen = backends.choose(backend)
        if contract.environment_of(chosen.name) != wanted:
            arguments.refuse("backend", f"a {wanted} one for {type(self).__name__} (AsyncSandbox takes any)", backend)
        return chosen

    @property
    def sandbox_id(self) -> str:
        return self._core.sandbox_id

    @property
    def metadata(self) -> dict[str, Any]:
        return self._core.metadata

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
        return contract.logger_for(type(self), self.sandbox_id)

    def info(self) -> SandboxInfo:
        """The sandbox's state, its policy, and what holds each of its limits."""
        return self._core.info()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.sandbox_id!r} {self.status}>"


class Sandbox(_Sandbox):
    """A disposable place to run code. It is running when the constructor returns."""

    run_code = run_python = _blocking(Session.run_code)
    run_script = _blocking(Session.run_script)
    set_lifetime = _blocking(Session.set_lifetime)
    restart = _blocking(Session.restart)
    stop_kernel = _blocking(Session.stop_kernel)
    usage = _blocking(Session.usage)
    close = remove = _blocking(Session.close)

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

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncSandbox(_Sandbox, BaseSandbox):
    """`Sandbox` for asyncio. It starts at `async with`, or at its first call."""

    _mcpservers: Callable[[], McpServers | None] = staticmethod(lambda: None)

    start = _awaitable(Session.start)
    run_code = run_python = _awaitable(Session.run_code)
    run_script = _awaitable(Session.run_script)
    set_lifetime = _awaitable(Session.set_lifetime)
    restart = _awaitable(Session.restart)
    stop_kernel = _awaitable(Session.stop_kernel)
    usage = _awaitable(Session.usage)
    close = remove = _awaitable(Session.close)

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
            _Facade.__init__(servers, self._tool_servers, self)
            self._mcpservers = weakref.ref(servers)
        return servers

    async def __aenter__(self) -> Self:
        try:
            await self.start()
        except BaseException:
            self._core.abandon()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _effective_policy(policy: Policy | str | os.PathLike[str] | None, overrides: PolicyKeys) -> Policy:
    if policy is None:
        policy = _DEFAULT_POLICY
    elif isinstance(policy, str | os.PathLike):
        policy = Policy.load(policy)
    elif not isinstance(policy, Policy):
        arguments.refuse("policy", "a Policy, a profile's name or a TOML file's path", policy)
    given: Any = {key: value for key, value in overrides.items() if value is not None}
    policy = policy.replace(**given) if given else policy
    policy.require_tools()
    return policy
