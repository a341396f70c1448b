import json
import subprocess
import sys

import pytest
import soak
import soak_checks
import soak_features
import soak_work
from support import backends


@pytest.mark.timeout(900)
def test_the_short_soak_finds_nothing(backend):
    backends.require("landlock")
    done = subprocess.run([sys.executable, soak.__file__, "--sandboxes=40"], capture_output=True, text=True)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert (report["problems"], done.returncode) == ([], 0), done.stderr
    kinds = {"killed_jail", *(kind.__name__ for kind in soak_work.SHARES | soak_features.SHARES)}
    served = {"calls", "paused", "forked", "port", "restarted", "last_visit"}
    done_by_lane = {name: set(lane["jobs"]) for name, lane in report["lanes"].items()}
    assert done_by_lane == {"native": {"stopped", *kinds}, "landlock": kinds, "server": served}


def test_the_soaks_checks_see_what_is_planted(client):
    code = """
        import subprocess
        from soak_work import SECRET_PREFIX
        soak_checks.TIMEOUT = 0
        soak_checks.adopt_orphans()
        box = Sandbox(backend="native")
        box.run_code(f"'token-0-1-00000001 token-0-1-00000002 {SECRET_PREFIX}';")
        first = soak_checks.census()
        logged = soak_checks.audit()[1]
        before = soak_checks.after_shutdown(folder)
        held = open(folder / "left", "w"), b"x" * (16 << 20)
        orphan = subprocess.check_output("sleep 120 >&- 2>&- & echo $!", shell=True)
        found = soak_checks.leftovers(before, folder) + soak_checks.growth([first, soak_checks.census()])
        os.kill(int(orphan), 9)
        print(*(problem.split()[0] for problem in logged + found))
    """
    assert client(code) == "secret foreign never processes descriptors files caller_kib\n"


def test_steady_growth_counts_and_one_odd_count_does_not():
    def growth(*counts):
        return soak_checks.growth([{"processes": count} for count in counts])

    assert growth(4, 5, 6, 7, 8, 9) == ["processes grew from 5 to 8"]
    assert growth(3, 4, 4, 4, 4, 5) == []


FAULTS = """
import asyncio, itertools, types
from unittest.mock import patch
import soak_features as features, soak_library, soak_work

async def nothing(*_, **__): pass
async def itself(box): return box

def with_the_first(real):
    '''Every call gets the first call's first argument.'''
    given = []
    return lambda first, *rest, **keys: real((given.append(first), given[0])[1], *rest, **keys)

async def twice(box, code, real=AsyncSandbox.run_code):
    return (await real(box, code), await real(box, code))[0] if "stamp" in code else await real(box, code)

async def with_a_strangers_file(box, code, real=AsyncSandbox.run_code):
    await box.files.write("/tmp/token-0-0-00000009", "")
    return await real(box, code)

async def main():
    os.environ["STOCKADE_HOME"] = str(folder / "home")  # no project may lie in it
    lane = soak_library.LibraryLane("native", folder, None)
    lane.complain = lambda problem, *_: lane.problems.append(problem)
    await lane.start()
    for number, (kind, owner, name, fault) in enumerate([
        (soak_work.cell, AsyncSandbox, "run_code", with_a_strangers_file),
        (features.forked, AsyncSandbox, "fork", itself),
        (features.rolled_back, AsyncSandbox, "rollback", nothing),
        (features.paused_in_place, AsyncSandbox, "pause", nothing),
        (features.project_applied, Changes, "apply", lambda _: None),
        (features.secret, features, "Secret", with_the_first(lambda value, hosts: Secret(value, hosts=hosts))),
        (features.function, AsyncSandbox, "run_code", twice),
        (features.port, features, "GREETER", features.GREETER.replace("sys.argv[1]", "'another'")),
    ]):
        with patch.object(owner, name, fault):
            await lane.do(kind, f"token-0-1-{number:08}")
    print(*(problem.split()[0] for problem in lane.problems if ": Wrong: " in problem))

asyncio.run(main())
"""


def test_the_soaks_jobs_see_planted_faults(client):
    assert client(FAULTS) == "cell forked rolled_back paused_in_place project_applied secret function port\n"
