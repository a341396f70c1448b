import json

import pytest
from support.backends import require

from stockade.cli.doctor import canaries

# A filter on the test's own child refuses the call, as a default container's filter does.
REFUSE_NAMESPACES = """
import errno, pyseccomp
refusal = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
refusal.add_rule(pyseccomp.ERRNO(errno.EPERM), "unshare")
refusal.load()
"""
REFUSE_BOTH = f"""{REFUSE_NAMESPACES}
refusal.add_rule(pyseccomp.ERRNO(errno.ENOSYS), "landlock_create_ruleset")
refusal.load()
"""
PRETEND_MACOS = "import asyncio, sys, sysconfig, urllib.request; sysconfig.get_config_vars(); sys.platform = 'darwin'"


def test_every_live_check_passes_and_a_watched_limit_comes_with_a_fix(cli):
    done = cli("doctor", "--json", env={"STOCKADE_CGROUP": "none"})
    report = json.loads(done.stdout)
    assert [check["status"] for check in report["checks"]] == ["ok"] * 9, report["checks"]
    assert (done.returncode, report["ok"]) == (0, True)
    memory = next(limit for limit in report["limits"] if limit["name"] == "memory")
    assert memory["status"] == "warn"
    assert "STOCKADE_CGROUP" in memory["fix"]


@pytest.mark.parametrize(
    ("prelude", "cure"), [(REFUSE_BOTH, b"To fix user namespaces"), (PRETEND_MACOS, b"Docker Desktop")]
)
def test_a_host_that_cannot_isolate_gets_a_cure(cli, prelude, cure):
    done = cli("doctor", prelude=prelude)
    assert (done.returncode, done.stderr) == (1, b"")
    assert cure in done.stdout
    assert b"A sandbox cannot start" in done.stdout


def test_a_host_with_no_namespaces_is_shown_the_weaker_walls_and_they_pass(cli):
    require("landlock")
    done = cli("doctor", prelude=REFUSE_NAMESPACES)
    said = " ".join(done.stdout.decode().split())
    assert done.returncode == 0, said
    for part in ("starts on the landlock backend", "a path on the host exists", "To fix user namespaces"):
        assert part in said
    assert said.count("; the probe succeeds") == 9


def test_a_check_fails_if_the_wall_is_breached_or_the_control_proves_nothing(box):
    breached = canaries.Wall("breached", "it holds", "print('leak')", lambda printed: "leak" in printed)
    toothless = canaries.Wall("toothless", "it holds", "pass", lambda printed: "leak" in printed)
    first, second = canaries.check_walls(box, [breached, toothless])
    assert (first.status, second.status) == ("fail", "fail")
    assert "NOT true" in first.detail
    assert "nothing is proved" in second.detail
