"""Measures `stockade serve`, in a process of its own, through the official E2B SDK."""

import asyncio
import contextlib
import http.client
import importlib
import os
import re
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

from stockade import BackendUnavailable, Policy
from stockade.bench import memory, speed
from stockade.bench.report import FULL, MEGABYTE, Measurement, Scale
from stockade.bench.work import PRINT_ONE, Program, WrongOutput, docker_run
from stockade.errors import require_extra

CLIENTS = 50

_CROWD_SECONDS = 60
_PAUSED_FOR_EACH_OPEN = 5
_FAILED_REQUESTS = re.compile(r'^stockade_http_requests_total\{.*status="[45]\d\d"\} .*', re.MULTILINE)


def against_docker_run(policy: Policy, scale: Scale) -> Measurement:
    sdk, peer = _sdk(), docker_run()
    with _server(1) as ((connection,), _):

        def create_run_kill() -> None:
            with _blaming_the_service():
                box = sdk.Sandbox.create(**connection)
                _check(PRINT_ONE, box.run_code(PRINT_ONE.code))
                if not box.kill():
                    raise WrongOutput("The server did not find the sandbox to kill.")

        return speed.compare(create_run_kill, PRINT_ONE, [peer], scale)


def many_clients(policy: Policy, scale: Scale) -> Measurement:
    sdk, seconds = _sdk(), _CROWD_SECONDS * min(scale.batch_seconds / FULL.batch_seconds, 1)
    with _server(CLIENTS) as (connections, _), _blaming_the_service():
        times = asyncio.run(_crowd(sdk, connections, time.monotonic() + seconds))
        _require_no_failed_request(connections[0])
    note = (
        f"{len(times):,} rounds in {seconds:.0f} s, with no error and no other client's output. Each client has a key "
        "of its own, and in a round creates, runs a cell and a command, reads a file, lists and kills. The figure is "
        f"the median round; the slowest took {max(times):,.0f} ms."
    )
    return Measurement(figure=statistics.median(times), unit="ms", note=note)


def fork(policy: Policy, scale: Scale) -> Measurement:
    def forked(parent: Any) -> Any:
        (child,) = parent.fork()
        if isinstance(child, Exception):
            raise child
        return child

    return _against_create(lambda _: None, forked, scale)


def resume(policy: Policy, scale: Scale) -> Measurement:
    return _against_create(lambda parent: parent.pause(), lambda parent: parent.connect(), scale)


def _against_create(prepare: Callable[[Any], object], begin: Callable[[Any], Any], scale: Scale) -> Measurement:
    sdk = _sdk()
    with _server(1) as ((connection,), _), _blaming_the_service():
        parent = sdk.Sandbox.create(**connection)
        parent.run_code("kept = 1")

        def to_first_result(start: Callable[[], Any], program: Program) -> float:
            time.sleep(speed.SPARE_AGE)
            began = time.perf_counter()
            _check(program, (box := start()).run_code(program.code))
            elapsed = time.perf_counter() - began
            if box is not parent:
                box.kill()
            return elapsed * 1000

        def ours() -> float:
            prepare(parent)
            return to_first_result(lambda: begin(parent), Program("print(kept)", "1\n"))

        return speed.alternate(
            ours, "a create", lambda: to_first_result(lambda: sdk.Sandbox.create(**connection), PRINT_ONE), scale
        )


def many_paused(policy: Policy, scale: Scale) -> Measurement:
    sdk, count = _sdk(), _PAUSED_FOR_EACH_OPEN * scale.open_sandboxes
    with _server(1) as ((connection,), pid), _blaming_the_service():

        def paused(number: int) -> str:
            box = sdk.Sandbox.create(**connection)
            box.files.write("number", str(number))
            box.pause()
            return str(box.sandbox_id)

        before = memory.resident_size(pid)
        with ThreadPoolExecutor(4) as pool:
            ids = list(pool.map(paused, range(count)))
        after = memory.resident_size(pid)
        for number in (0, count - 1):
            if (found := sdk.Sandbox.connect(ids[number], **connection).files.read("number")) != str(number):
                raise WrongOutput(f"The paused sandbox {number} came back with the file of {found!r:.100}.")
    note = f"The growth of the server's RSS over {count:,} of them, from {before / MEGABYTE:.0f} MB."
    return Measurement(figure=(after - before) / MEGABYTE, unit="MB", note=note)


async def _crowd(sdk: Any, connections: list[dict[str, str]], until: float) -> list[float]:
    times: list[float] = []

    async def client(connection: dict[str, str]) -> None:
        while True:
            began = time.monotonic()
            await _round(sdk, connection)
            times.append((time.monotonic() - began) * 1000)
            if time.monotonic() > until:
                return

    await asyncio.gather(*map(client, connections))
    return times


async def _round(sdk: Any, connection: dict[str, str]) -> None:
    mark = secrets.token_hex(16)
    box = await sdk.AsyncSandbox.create(**connection)
    # Appended, so that a sandbox which two clients shared would show both marks.
    cell = Program(f"with open('/tmp/mark', 'a') as file: file.write('{mark}')\nprint('{mark}')", f"{mark}\n")
    _check(cell, await box.run_code(cell.code))
    seen = (await box.commands.run("cat /tmp/mark")).stdout, await box.files.read("/tmp/mark")
    listed = [each.sandbox_id for each in await sdk.AsyncSandbox.list(**connection).next_items()]
    if seen != (mark, mark) or listed != [box.sandbox_id] or not await box.kill():
        raise WrongOutput(f"The client of {box.sandbox_id} wrote {mark}, read {seen!r:.500} and listed {listed}.")


def _check(program: Program, execution: Any) -> None:
    if execution.error or execution.logs.stderr or "".join(execution.logs.stdout) != program.prints:
        raise program.wrong("the server", repr(execution))


def _require_no_failed_request(connection: dict[str, str]) -> None:
    """The SDK tries some requests again, which would hide their errors."""
    with contextlib.closing(http.client.HTTPConnection(urlsplit(connection["api_url"]).netloc, timeout=60)) as client:
        client.request("GET", "/metrics", headers={"X-API-Key": connection["api_key"]})
        counted = client.getresponse().read().decode()
    if "stockade_http_requests_total{" not in counted:
        raise WrongOutput(f"/metrics counted no requests: {counted[:200]}")
    if failed := _FAILED_REQUESTS.findall(counted):
        raise WrongOutput(f"Some requests failed: {'; '.join(failed)}")


@contextlib.contextmanager
def _blaming_the_service() -> Iterator[None]:
    try:
        yield
    except WrongOutput:
        raise
    except Exception as error:  # the SDK's errors and those of its transports have no common base
        raise WrongOutput(f"A client got {type(error).__name__}: {error}") from error


def _sdk() -> Any:
    require_extra("fastapi", "server")
    try:
        return importlib.import_module("e2b_code_interpreter")
    except ImportError:
        raise BackendUnavailable("It needs the official SDK: pip install e2b-code-interpreter") from None


@contextlib.contextmanager
def _server(keys: int) -> Iterator[tuple[list[dict[str, str]], int]]:
    """The SDK's arguments for each key, and the pid. The keys end up in the benchmark's temporary STOCKADE_HOME."""
    from stockade.server.credentials import KeyStore

    made = [KeyStore().add(f"bench-{secrets.token_hex(8)}")[1] for _ in range(keys)]
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"
    os.environ.pop("E2B_DEBUG", None)
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as config:
        # As in the other rows, limits are held by the kernel where it can, and otherwise by the watchdog.
        print("[templates.code-interpreter-v1]\nstrict_limits = false", file=config, flush=True)
        command = [sys.executable, "-m", "stockade", "serve", "--port=0", "--backend=native", "--config", config.name]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = next((found[1] for line in server.stdout or () if (found := re.search(r"_URL=(\S+)", line))), "")
                if not url:
                    raise WrongOutput(f"`stockade serve` ended with status {server.wait()}.")
                where = {"api_url": url, "sandbox_url": url, "domain": "bench.invalid"}
                yield [{"api_key": key, **where} for key in made], server.pid
            finally:
                server.terminate()
