"""One sandbox of the service. It is ours only while we renew it, so it ends soon after its owner does."""

import asyncio
import logging
import os
from typing import TYPE_CHECKING, Any

import e2b

from stockade import runtime
from stockade.backends.base import Spec
from stockade.backends.shared.arguments import one_line
from stockade.errors import BackendUnavailable
from stockade.policy.values import format_size

if TYPE_CHECKING:
    from stockade.backends.e2b.backend import E2BBackend

_EVERYWHERE = "0.0.0.0/0"
_KILL_TIMEOUT = 10
_CURES = {
    e2b.AuthenticationException: "Check E2B_API_KEY, or the backend's `api_key`.",
    e2b.RateLimitException: "Close some sandboxes, or have the quota raised.",
}
_USUAL_CURE = "Check E2B_API_URL and E2B_SANDBOX_URL, and that the template exists and may run python3."

_logger = logging.getLogger("stockade")


class Rental:
    def __init__(self, sandbox: e2b.AsyncSandbox, lease: int) -> None:
        self.sandbox = sandbox
        self.renewal_problem = ""  # why the latest renewal failed, if it did
        self._lease = lease
        self._renewing = runtime.current().spawn(self._renew())

    @classmethod
    async def take(cls, backend: "E2BBackend", spec: Spec) -> "Rental":
        """If this is cancelled, nobody renews what the service may have made."""
        terms: dict[str, Any] = {
            "template": spec.image or backend.template,
            "timeout": backend.lease,
            "allow_internet_access": False,
            "network": {"allow_public_traffic": False},  # or a port that the code opens would be a way out
            "metadata": {"made_by": "stockade"},
            "debug": False,
            **{name: getattr(backend, name) for name in ("api_key", "api_url", "sandbox_url", "domain")},
        }
        try:
            sandbox = await e2b.AsyncSandbox.create(**terms, cpu_count=int(spec.cpus), memory_mb=spec.memory >> 20)
        except e2b.SandboxException as error:
            if error.status_code != 400:
                raise
            # A template may come in one size only. `check` decides whether that will do.
            sandbox = await e2b.AsyncSandbox.create(**terms)
        return cls(sandbox, backend.lease)

    async def check(self, spec: Spec) -> dict[str, str]:
        """A service may ignore part of a request, so we ask what it made. Gives what holds each limit."""
        made = await self.sandbox.get_info()
        network = made.network or {}
        is_cut_off = made.allow_internet_access is False or _EVERYWHERE in (network.get("deny_out") or ())
        if not is_cut_off or network.get("allow_out") or network.get("allow_public_traffic") is not False:
            raise BackendUnavailable(
                "The service does not confirm that the sandbox is cut off from the internet, so `allowed_domains` "
                "cannot hold. Use a service that reports allowInternetAccess and allowPublicTraffic."
            )
        memory, cpus = made.memory_mb << 20, made.cpu_count
        if memory > spec.memory or cpus > spec.cpus:
            raise BackendUnavailable(
                f"The service cannot hold `{'memory' if memory > spec.memory else 'cpus'}` so low: its template comes "
                f'with more. Set memory="{made.memory_mb}m" and cpus={cpus}, or use a smaller template.'
            )
        return {
            "memory": "the service" + (f", at {format_size(memory)}" if memory < spec.memory else ""),
            "cpus": "the service" + (f", at {cpus}" if cpus < spec.cpus else ""),
            "network": "the service",
        }

    async def end(self) -> None:
        self._renewing.cancel()
        try:
            async with asyncio.timeout(_KILL_TIMEOUT):
                await self.sandbox.kill()
        except Exception as error:
            name, problem = one_line(self.sandbox.sandbox_id), describe(error)
            _logger.warning(
                "The hosted sandbox %s was not killed (%s). It ends within %d s.", name, problem, self._lease
            )

    async def _renew(self) -> None:
        """Often enough that several renewals in a row may fail."""
        while True:
            await asyncio.sleep(self._lease / 6)
            try:
                await self.sandbox.set_timeout(self._lease, request_timeout=self._lease / 3)
                self.renewal_problem = ""
            except e2b.SandboxNotFoundException:
                return
            except Exception as error:
                self.renewal_problem = describe(error)


def unavailable(error: Exception, backend: "E2BBackend") -> BackendUnavailable:
    """The SDK's errors share no base class, and those of its HTTP client come through as well."""
    problem = describe(error)
    if key := backend.api_key or os.environ.get("E2B_API_KEY"):
        problem = problem.replace(key, "[masked]")
    cure = next((cure for kind, cure in _CURES.items() if isinstance(error, kind)), _USUAL_CURE)
    return BackendUnavailable(f"The E2B service did not give a sandbox: {problem}. {cure}")


def describe(error: BaseException) -> str:
    return one_line(str(error) or type(error).__name__).rstrip(".")
