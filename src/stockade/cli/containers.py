"""`stockade ps` and `stockade prune`: native sandboxes, containers in Docker and Podman, and pods in Kubernetes."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated, NamedTuple

from stockade.cli.exits import UsageError, reporting_failures
from stockade.cli.flags import JsonList, flag
from stockade.cli.printing import Printer, one_line
from stockade.errors import BackendUnavailable, MissingExtra

if TYPE_CHECKING:
    from stockade.backends.docker.api import Engine
    from stockade.backends.shared.engine import Kind
    from stockade.backends.shared.owners import Listed

_KINDS: "tuple[Kind, ...]" = ("docker", "podman")
_WITHOUT_ENGINE = ("native", "landlock")
_UNITS = (86400, "d"), (3600, "h"), (60, "m"), (1, "s")

Backend = Annotated[str | None, flag("--backend", "NAME", "docker, podman (both of those) or kubernetes.")]
Host = Annotated[str | None, flag("--host", "URL", "The engine's address, if not the usual one.")]


class _Found(NamedTuple):
    engine: str
    listed: "Listed"
    remove: Callable[[], None]


def ps(
    backend: Annotated[
        str | None, flag("--backend", "NAME", "native, docker, podman (all three) or kubernetes.")
    ] = None,
    host: Host = None,
    as_json: JsonList = False,
) -> None:
    """List the sandboxes that run on this host, in Docker, Podman or Kubernetes, and whose they are."""
    with reporting_failures(as_json) as printer:
        if backend not in (None, "native", *_KINDS, "kubernetes"):
            raise UsageError(f"--backend must be native, docker, podman or kubernetes, not {backend!r}.")
        if backend == "native" and host:
            raise UsageError("--host is for Docker and Podman.")
        found = _native() if backend in (None, "native") and not host else []
        if backend != "native":
            try:
                with _finding(backend, host, printer) as everything:
                    found += [(each.engine, each.listed) for each in everything]
            except BackendUnavailable:
                if backend or host:
                    raise
                printer.notice("Containers are not listed, since no engine answered. `--backend docker` says why.")
        if as_json:
            names = ("backend", "engine")  # the second is the first release's
            printer.json(
                [{**dict.fromkeys(names, kind), **asdict(each), "leftover": each.is_leftover} for kind, each in found]
            )
            return
        rows = [
            (each.name, kind, each.state, _age(each.age), f"{each.owner} ({each.owner_is})") for kind, each in found
        ]
        printer.table(("NAME", "BACKEND", "STATE", "AGE", "OWNER"), rows)
        if count := sum(each.is_leftover for _, each in found):
            flags = "".join(f" --{name} {value}" for name, value in (("backend", backend), ("host", host)) if value)
            printer.notice(f"{count} left over. Remove with `stockade prune{flags}`.")


def prune(
    backend: Backend = None,
    host: Host = None,
    dry_run: Annotated[bool, flag("--dry-run", None, "Only say what would be removed.")] = False,
) -> None:
    """Remove the containers and pods that dead processes left in Docker, Podman or Kubernetes."""
    with reporting_failures() as printer, _finding(backend, host, printer) as everything:
        found = [each for each in everything if each.listed.is_leftover]
        for each in found:
            if not dry_run:
                each.remove()
            printer.stdout.write_line(f"{'Would remove' if dry_run else 'Removed'} {one_line(each.listed.name)}")
        if not found:
            printer.stdout.write_line("Nothing is left over.")


def _native() -> "list[tuple[str, Listed]]":
    """From the audit log, so that a start does no further work. Each ends with its owner, so none is left over."""
    from stockade.backends.shared import owners
    from stockade.gate.audit.log import AuditLog

    log, now = AuditLog(), datetime.now(UTC)
    if sys.platform != "linux" or not os.path.exists(log.path):
        return []
    # An hour more, since the clock may have been set since the boot.
    starts = log.unclosed(since=now - timedelta(seconds=time.clock_gettime(time.CLOCK_BOOTTIME), hours=1))
    found = []
    for start in starts:
        pid, backend = start.body.get("pid"), start.body.get("backend")
        if backend in _WITHOUT_ENGINE and isinstance(pid, int) and owners.is_alive(pid, start.body.get("pid_mark")):
            age = (now - datetime.fromisoformat(start.time)).total_seconds()
            owner = f"{pid}@{os.uname().nodename}"
            found.append((backend, owners.Listed(start.sandbox_id, "running", max(age, 0), owner, "alive")))
    return found


@contextlib.contextmanager
def _finding(backend: str | None, host: str | None, printer: Printer) -> Iterator[list[_Found]]:
    if backend == "kubernetes":
        if host:
            raise UsageError("--host is for Docker and Podman. Choose a cluster with KUBECONFIG.")
        from stockade import runtime

        yield runtime.run_blocking(_pods())
        return
    from stockade.backends.shared import engine

    if backend not in (None, *_KINDS):
        raise UsageError(f"--backend must be docker, podman or kubernetes, not {backend!r}.")
    try:
        engine.require_library()
    except MissingExtra as missing:
        if backend or host:
            raise
        printer.notice(f"No engine was asked. {missing}")
        yield []
        return
    with _talking_to(backend, host) as engines:
        from stockade.backends.docker import api

        yield [
            _Found(engine.kind, each, functools.partial(api.remove, engine, each.name))
            for engine in engines
            for each in api.containers(engine)
        ]


async def _pods() -> list[_Found]:
    from stockade import runtime
    from stockade.backends.kubernetes.backend import KubernetesBackend, load_library

    await load_library()
    from stockade.backends.kubernetes import cluster

    api = (await cluster.connect(KubernetesBackend())).api

    def remove(name: str) -> None:
        runtime.run_blocking(api.delete_pod(name))

    return [_Found("kubernetes", each, functools.partial(remove, each.name)) for each in await cluster.pods(api)]


@contextlib.contextmanager
def _talking_to(backend: str | None, host: str | None) -> "Iterator[list[Engine]]":
    from docker.errors import DockerException

    from stockade.backends.docker import api
    from stockade.backends.shared import engine

    engines, problems = {}, []
    try:
        for kind in (kind for kind in _KINDS if backend in (None, kind)):
            try:
                found = api.look_up(kind, host)
                engines[found.endpoint.url] = found
            except BackendUnavailable as problem:
                problems.append(problem)
        if not engines:
            raise problems[0]
        yield list(engines.values())
    except DockerException as error:
        raise BackendUnavailable(f"The engine refused: {engine.describe(error)}. See its log.") from error


def _age(seconds: float) -> str:
    size, unit = next((size, unit) for size, unit in _UNITS if max(seconds, 1) >= size)
    return f"{seconds // size:.0f}{unit}"
