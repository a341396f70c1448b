"""Runs many sandboxes, some of which end badly, and checks that nothing is lost, mixed up or left.

python tests/endurance/soak.py [--minutes 60 | --sandboxes 20000] [--at-once 4] [--seed 0] [--lanes native,server]
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

# Each lane is a process of its own, with this share of --sandboxes.
LANES = {"native": 0.75, "landlock": 0.2, "server": 0.05}


def run_lane(name, folder, options):
    for each in ("home", "tmp"):
        (folder / each).mkdir(parents=True)
    # Wherever a file might be left, it is in this folder.
    os.chdir(folder)
    os.environ.update(STOCKADE_HOME=str(folder / "home"), HOME=str(folder / "home"), TMPDIR=str(folder / "tmp"))
    for variable in [each for each in os.environ if each.lower().endswith("_proxy")]:
        del os.environ[variable]

    import soak_checks
    from soak_work import PATIENCE

    if name == "server":
        from soak_server import ServerLane as Lane
    else:
        from soak_library import LibraryLane as Lane

    soak_checks.TIMEOUT = PATIENCE / 3
    return asyncio.run(Lane(name, folder, options).run(round(options.sandboxes * LANES[name])))


def soak(options, folder):
    # By default glibc keeps each thread's peak, which would look like growth.
    os.environ.update(MALLOC_ARENA_MAX="1", MALLOC_MMAP_THRESHOLD_="131072")
    began, lanes = time.monotonic(), {}
    with contextlib.ExitStack() as stack:
        running = {}
        for name in options.lanes:  # a pool each, so that a lane which dies takes no other's report with it
            pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            running[name] = pool.submit(run_lane, name, folder / name, options)
        for name, lane in running.items():
            error = lane.exception()
            lanes[name] = {"problems": [f"it stopped: {error.__cause__ or error!r}"]} if error else lane.result()
    return {
        "seconds": round(time.monotonic() - began),
        "jobs": sum(sum(lane.get("jobs", {}).values()) for lane in lanes.values()),
        "problems": [f"{name}: {problem}" for name, lane in lanes.items() for problem in lane.pop("problems")],
        "lanes": lanes,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--minutes", type=float, help="how long the rounds last")
    length.add_argument("--sandboxes", type=int, default=20_000, help="jobs after the first round, in all three lanes")
    parser.add_argument("--at-once", type=int, default=4, help="jobs in each lane")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lanes", type=lambda text: text.split(","), default=list(LANES))
    options = parser.parse_args()
    if options.sandboxes < 20 or options.at_once < 1 or options.seed < 0:
        parser.error("--sandboxes must be at least 20, --at-once at least 1, and --seed at least 0")
    if options.minutes is not None and not options.minutes > 0:
        parser.error("--minutes must be above 0")
    if not set(options.lanes) <= set(LANES):
        parser.error(f"--lanes takes {', '.join(LANES)}")
    with tempfile.TemporaryDirectory(prefix="soak-") as folder:
        report = soak(options, Path(folder).resolve())
    print(json.dumps(report, indent=2))
    return 1 if report["problems"] else 0


if __name__ == "__main__":
    sys.exit(main())
