import json
import subprocess
import sys

import pytest
import soak
from soak_work import SHARES


@pytest.mark.timeout(600)
def test_the_short_soak_finds_nothing(backend):
    done = subprocess.run([sys.executable, soak.__file__, "--sandboxes=200"], capture_output=True, text=True)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert (report["problems"], done.returncode) == ([], 0), done.stderr
    assert (
        sum(report["sandboxes"][kind] for kind in ["killed_jail", "stopped", *(job.__name__ for job in SHARES)]) == 200
    )


def test_the_soaks_checks_see_what_is_planted(client):
    code = """
        import subprocess
        soak_checks.TIMEOUT = 0
        soak_checks.adopt_orphans()
        box = Sandbox(backend="native")
        first = soak_checks.census()
        unended = soak_checks.audit()[1]
        before = soak_checks.after_shutdown(folder)
        held = open(folder / "left", "w"), b"x" * (16 << 20)
        orphan = subprocess.check_output("sleep 120 >&- 2>&- & echo $!", shell=True)
        found = soak_checks.leftovers(before, folder) + soak_checks.growth([first, soak_checks.census()])
        os.kill(int(orphan), 9)
        print(*(problem.split()[0] for problem in unended + found))
    """
    assert client(code) == "never processes descriptors files caller_kib\n"
