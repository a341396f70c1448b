"""The timed rows. Each function measures one kind of work against its peer."""

import contextlib
import dataclasses
import functools
import gzip
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from typing import NamedTuple

from stockade import BackendUnavailable, Desktop, NativeBackend, Policy, QemuBackend, Sandbox, runtime
from stockade.backends import without_spares
from stockade.backends.base import Backend
from stockade.backends.kubernetes import options
from stockade.backends.kubernetes.backend import KubernetesBackend
from stockade.backends.shared import fonts
from stockade.batch.jobs import Job
from stockade.batch.running import run_many, usable_cores
from stockade.bench import speed, work
from stockade.bench.report import Measurement, Scale
from stockade.bench.work import BARE, PRINT_ONE, Peer, Program, WrongOutput, settle

IMPORT = ("-c", "import stockade; print(stockade.__name__)")
HELP = ("-m", "stockade", "--help")
RUN = ("-m", "stockade", "run", "-c", "print('stockade')")
EXEC = ("-m", "stockade", "exec", "--", "echo", "stockade")

_IN_A_ROW = 20  # far more than there are spares
_OPEN_AT_ONCE = 8
_HELD_MEMORY = ("AnonPages", "Shmem", "SUnreclaim", "PageTables", "KernelStack")
_BROKEN_EVERY = 8
_WRONG_ANSWER = "    return NotImplemented\n"
_CALLS_IN_A_ROUND = 10
_SENTENCE = "The quick brown fox jumps over the lazy dog. "
_PAGE = (
    '<body style="columns: 2"><textarea autofocus rows="8" cols="60" oninput="document.title = this.value.length">'
    f"</textarea><p>{_SENTENCE * 80}"
)


def in_new_sandboxes(program: Program, policy: Policy, scale: Scale) -> Measurement:
    def create_run_close() -> None:
        with Sandbox(policy) as box:
            program.run_in(box)

    return _against_all(create_run_close, program, work.NEW_EACH_TIME, scale)


def from_the_fourth(program: Program, policy: Policy, scale: Scale) -> Measurement:
    for _ in range(3):
        with Sandbox(policy) as box:
            program.run_in(box)
    settle()
    return in_new_sandboxes(program, policy, dataclasses.replace(scale, with_rivals=False))


def the_first_time(program: Program, policy: Policy, scale: Scale) -> Measurement:
    fonts.make()  # as the peer's matplotlib has done too
    runtime.run_blocking(NativeBackend().shut_down())  # a fork server takes the list as it starts
    return in_new_sandboxes(program, policy.replace(learn_preload=False), dataclasses.replace(scale, with_rivals=False))


def in_an_open_sandbox(program: Program, policy: Policy, scale: Scale) -> Measurement:
    with Sandbox(policy) as box:
        return _against_all(functools.partial(program.run_in, box), program, work.KEPT_OPEN, scale)


def _against_all(
    run_once: Callable[[], None], program: Program, makers: dict[str, work.Maker], scale: Scale
) -> Measurement:
    with work.installed(makers if scale.with_rivals else {}, program) as (found, note):
        return dataclasses.replace(speed.compare(run_once, program, [BARE, *found], scale), note=note)


def engine_cell(backend: str, policy: Policy, scale: Scale) -> Measurement:
    with Sandbox(policy, backend=without_spares(backend)) as box, work.docker_exec() as peer:
        return speed.compare(lambda: PRINT_ONE.run_in(box), PRINT_ONE, [peer], scale)


def landlock_start(policy: Policy, scale: Scale) -> Measurement:
    def on(backend: str) -> float:
        def create_run_close() -> None:
            with Sandbox(policy, backend=backend) as box:
                PRINT_ONE.run_in(box)

        return speed.timed(create_run_close, _IN_A_ROW)

    measured = speed.alternate(lambda: on("landlock"), "native", lambda: on("native"), scale)
    return dataclasses.replace(measured, note="both sides include teardown and new spares.")


def qemu_snapshot(policy: Policy, scale: Scale) -> Measurement:
    few = dataclasses.replace(scale, rounds=min(scale.rounds, 3))
    return _first_results(QemuBackend(spares=0), "boot", QemuBackend(spares=0, snapshots=False), policy, few)


def cold_start(name: str, policy: Policy, scale: Scale) -> Measurement:
    """With no spare. Memory is the growth of what the whole host cannot reclaim, so it needs a quiet one."""
    backend = without_spares(name)
    rounds = [speed.to_first_result(PRINT_ONE, policy, backend) for _ in range(scale.rounds)]
    before = _host_memory()
    with contextlib.ExitStack() as stack:
        for _ in range(_OPEN_AT_ONCE):
            PRINT_ONE.run_in(stack.enter_context(Sandbox(policy, backend=backend)))
        each = (_host_memory() - before) / _OPEN_AT_ONCE / 1e6
    note = f"the host's memory grew by {each:.0f} MB for each of {_OPEN_AT_ONCE} open sandboxes." if before else ""
    return Measurement(figure=statistics.median(rounds), unit="ms", rounds=rounds, note=note)


def _host_memory() -> int:
    """0 where the host does not say."""
    with contextlib.suppress(OSError), open("/proc/meminfo") as file:
        return sum(int(line.split()[1]) for line in file if line.partition(":")[0] in _HELD_MEMORY) * 1024
    return 0


def require_cluster() -> None:
    if not options.is_chosen():
        raise BackendUnavailable("No cluster is chosen. Set STOCKADE_KUBERNETES_NAMESPACE to make pods there.")


def kubernetes_spare(policy: Policy, scale: Scale) -> Measurement:
    return _first_results(KubernetesBackend(), "new pod", KubernetesBackend(spares=0), policy, scale)


def _first_results(ours: Backend, peer: str, theirs: Backend, policy: Policy, scale: Scale) -> Measurement:
    on = functools.partial(speed.to_first_result, PRINT_ONE, policy)
    return speed.alternate(lambda: on(ours), peer, lambda: on(theirs), scale)


def against_a_bare_start(arguments: Sequence[str], policy: Policy, scale: Scale) -> Measurement:
    def ours() -> None:
        if b"stockade" not in (printed := _python(arguments)):
            raise WrongOutput(f"`python {' '.join(arguments)}` printed {printed[-500:]!r}.")

    return speed.compare(ours, PRINT_ONE, [Peer("python -c pass", lambda _: _python(["-c", "pass"]))], scale)


def _python(arguments: Sequence[str]) -> bytes:
    return subprocess.run([sys.executable, *arguments], stdin=subprocess.DEVNULL, capture_output=True).stdout


class Answer(NamedTuple):
    name: str
    program: str
    is_right: bool


def human_eval(policy: Policy, scale: Scale) -> Measurement:
    """Grades PyPI's `human-eval` in sandboxes, and in bare subprocesses at the same concurrency."""
    given, concurrency = answers(), usable_cores()
    peer = Peer(BARE.name, lambda _: grade(given, functools.partial(_in_subprocesses, concurrency)))
    ours = functools.partial(grade, given, functools.partial(in_sandboxes, policy, concurrency))
    right = sum(each.is_right for each in given)
    note = f"{right} solutions passed and {len(given) - right} broken ones failed in each round, {concurrency} at once."
    return dataclasses.replace(speed.compare(ours, PRINT_ONE, [peer], scale), note=note)


def answers() -> list[Answer]:
    """Each problem's own solution with its tests, and for some a broken one too."""
    data = (resources.files("human_eval") / "data" / "HumanEval.jsonl.gz").read_bytes()
    found = []
    for index, problem in enumerate(map(json.loads, gzip.decompress(data).splitlines())):
        name, prompt, tests = problem["task_id"], problem["prompt"], problem["test"]
        tests += f"\ncheck({problem['entry_point']})\n"
        found.append(Answer(name, f"{prompt}{problem['canonical_solution']}\n{tests}", True))
        if index % _BROKEN_EVERY == 1:
            found.append(Answer(f"{name}, broken", f"{prompt}{_WRONG_ANSWER}\n{tests}", False))
    return found


def grade(given: Sequence[Answer], run: Callable[[Sequence[Answer]], dict[str, int | None]]) -> None:
    """`run` gives each answer's exit code. Only a program that ran and failed its tests exits with 1."""
    exit_codes = run(given)
    for answer in given:
        expected, got = int(not answer.is_right), exit_codes.get(answer.name)
        if got != expected:
            raise WrongOutput(f"{answer.name} should exit with {expected}, not {got}.")


def in_sandboxes(policy: Policy, concurrency: int, given: Sequence[Answer]) -> dict[str, int | None]:
    exit_codes = {}
    for result in run_many((Job(each.name, each.program) for each in given), policy, concurrency=concurrency):
        if not result.answered:
            raise WrongOutput(f"{result.id} was {result.outcome}: {result.error}")
        exit_codes[str(result.id)] = result.exit_code
    return exit_codes


def _in_subprocesses(concurrency: int, given: Sequence[Answer]) -> dict[str, int | None]:
    def run(answer: Answer) -> tuple[str, int]:
        command = [sys.executable, "-I", "-c", answer.program]
        return answer.name, subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode

    with ThreadPoolExecutor(concurrency) as threads:
        return dict(threads.map(run, given))


def require_desktop() -> None:
    if sys.platform != "linux":
        raise BackendUnavailable("It is measured on the native backend, which needs Linux.")
    from stockade.backends.shared import view

    view.require_desktop()


def desktop_start(policy: Policy, scale: Scale) -> Measurement:
    def to_screenshot_and_page() -> tuple[float, float]:
        settle()
        began = time.perf_counter()
        with Desktop(policy, backend=without_spares("native")) as desktop:
            desktop.screenshot()
            return (time.perf_counter() - began) * 1000, speed.timed(lambda: desktop.open("about:blank"))

    pairs = [to_screenshot_and_page() for _ in range(scale.rounds + 1)][1:]  # the first starts the fork server
    rounds, pages = (list(column) for column in zip(*pairs, strict=True))
    note = f"from the call, with no spare. Starting the browser takes {statistics.median(pages):,.0f} ms more."
    return Measurement(figure=statistics.median(rounds), unit="ms", rounds=rounds, note=note)


def per_action(policy: Policy, scale: Scale) -> Measurement:
    """Ours lasts until the browser has read the click. The peer's only sends it."""
    timed = functools.partial(speed.timed, calls=_CALLS_IN_A_ROUND)
    places = itertools.cycle([(100, 130), (200, 130)])  # two in one place would wait out a double click
    with Desktop(policy, backend=without_spares("native")) as desktop:

        def click_with_xdotool() -> None:
            run = desktop.commands.run(["xdotool", "mousemove", *map(str, next(places)), "click", "--delay", "0", "1"])
            if run.error:
                raise WrongOutput(f"xdotool failed: {str(run)[-500:]!r}")

        def click() -> None:
            desktop.click(*next(places))

        desktop.files.write("page.html", _PAGE)
        desktop.open("file:///workspace/page.html")
        clicks = speed.alternate(lambda: timed(click), "xdotool", lambda: timed(click_with_xdotool), scale)
        typing = timed(lambda: desktop.type(_SENTENCE))
        typed = f"^{len(_SENTENCE) * _CALLS_IN_A_ROUND} "
        if desktop.commands.run(["xdotool", "search", "--sync", "--name", typed]).error:
            raise WrongOutput("The page did not receive what was typed.")
        desktop.screenshot()  # this one waits for the screen to be still
        pictures = timed(desktop.screenshot)
    others = f"Typing {len(_SENTENCE)} characters takes {typing:.0f} ms, and a screenshot {pictures:.0f} ms."
    return dataclasses.replace(clicks, note=f"the peer is an xdotool command in the same sandbox. {others}")
