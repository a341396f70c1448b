"""Measures a desktop: the time to its first screenshot, and the time that an action takes."""

import dataclasses
import itertools
import statistics
import sys
import time
from collections.abc import Callable

from stockade import BackendUnavailable, Desktop, Policy
from stockade.backends import without_spares
from stockade.bench import speed
from stockade.bench.report import Measurement
from stockade.bench.scale import Scale
from stockade.bench.work import WrongOutput, settle

_CALLS_IN_A_ROUND = 10
_SENTENCE = "The quick brown fox jumps over the lazy dog. "
_PAGE = (
    '<body style="columns: 2"><textarea autofocus rows="8" cols="60" oninput="document.title = this.value.length">'
    f"</textarea><p>{_SENTENCE * 80}"
)


def require_programs() -> None:
    if sys.platform != "linux":
        raise BackendUnavailable("It is measured on the native backend, which needs Linux.")
    from stockade.backends.native import view

    view.require_desktop()


def first_screenshot(policy: Policy, scale: Scale) -> Measurement:
    def to_screenshot_and_page() -> tuple[float, float]:
        settle()
        began = time.perf_counter()
        with Desktop(policy, backend=without_spares("native")) as desktop:
            desktop.screenshot()
            return (time.perf_counter() - began) * 1000, _timed(lambda: desktop.open("about:blank"), calls=1)

    pairs = [to_screenshot_and_page() for _ in range(scale.rounds + 1)][1:]  # the first starts the template
    rounds, pages = (list(column) for column in zip(*pairs, strict=True))
    note = f"from the call, with no spare. Starting the browser takes {statistics.median(pages):,.0f} ms more."
    return Measurement(figure=statistics.median(rounds), unit="ms", rounds=rounds, note=note)


def per_action(policy: Policy, scale: Scale) -> Measurement:
    """Ours lasts until the browser has read the click. The peer's only sends it."""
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
        clicks = speed.alternate(lambda: _timed(click), "xdotool", lambda: _timed(click_with_xdotool), scale)
        typing = _timed(lambda: desktop.type(_SENTENCE))
        typed = f"^{len(_SENTENCE) * _CALLS_IN_A_ROUND} "
        if desktop.commands.run(["xdotool", "search", "--sync", "--name", typed]).error:
            raise WrongOutput("The page did not receive what was typed.")
        desktop.screenshot()  # this one waits for the screen to be still
        pictures = _timed(desktop.screenshot)
    others = f"Typing {len(_SENTENCE)} characters takes {typing:.0f} ms, and a screenshot {pictures:.0f} ms."
    return dataclasses.replace(clicks, note=f"the peer is an xdotool command in the same sandbox. {others}")


def _timed(action: Callable[[], object], calls: int = _CALLS_IN_A_ROUND) -> float:
    began = time.perf_counter()
    for _ in range(calls):
        action()
    return (time.perf_counter() - began) / calls * 1000
