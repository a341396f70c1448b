"""The e2b backend on a stand-in for E2B's own default template."""

import os
import signal
from pathlib import Path

import e2b
import pytest
from default_template import JUPYTER, KILLS, SSH, DefaultTemplate
from support import backends
from support.host import descendants, eventually, status_of

from stockade import BackendUnavailable, Sandbox

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="the stand-in runs a service as root")

WAYS_TO_ROOT = f"""
import socket
for family, address in ((socket.AF_INET, {JUPYTER}), (socket.AF_UNIX, {SSH!r})):
    print(socket.socket(family).connect_ex(address) == 0)
for folder in ("/usr/local", "/code", "/run", "/home/user", "/tmp"):
    try:
        open(folder + "/planted", "w").close()
    except OSError:
        pass
"""


@pytest.fixture
def template(monkeypatch, tmp_path):
    backends.require("native")
    made = DefaultTemplate(tmp_path)
    monkeypatch.setattr(e2b.AsyncSandbox, "create", made.create)
    monkeypatch.setattr("stockade.backends.e2b.instance._KILL_COUNTERS", [KILLS])
    return made


def line_of_descent(template):
    """The template's first process, our relay and the supervisor."""
    return sorted(descendants(template.process.pid), key=lambda pid: -len(descendants(pid)))[:3]


def test_the_defaults_start_and_are_reported_truly(template):
    with Sandbox(backend="e2b") as box:
        assert box.info().limits == {
            "memory": "the service, at 2 GiB",
            "cpus": "affinity",
            "network": "network namespace",
            "disk": "tmpfs",
            "processes": "rlimit",
            "max_file_size": "rlimit",
        }
        assert box.run_code("import os; len(os.sched_getaffinity(0))").text == "1"
        assert box.run_code("os.sched_setaffinity(0, range(2))").error.name == "PermissionError"
        assert box.commands.run("df -m --output=size /workspace").stdout.split()[1] == "512"
        assert box.commands.run("cat /proc/self/oom_score_adj").stdout == "1000\n"


def test_the_code_reaches_no_service_of_roots_and_plants_no_file_for_one(template):
    with Sandbox(backend="e2b") as box:
        assert box.run_code(WAYS_TO_ROOT).stdout.split() == ["False", "False"]
        assert box.files.exists("/home/user/planted")
        root = f"/proc/{line_of_descent(template)[0]}/root"
        folders = ("/usr/local", "/code", "/run", "/home/user", "/tmp")
        assert [each for each in folders if "planted" in os.listdir(root + each)] == []


def test_without_namespaces_a_template_with_such_a_service_is_refused(template):
    template.refuses_namespaces = True
    with pytest.raises(BackendUnavailable, match=r"another user on port 8888.*user namespaces"):
        Sandbox(backend="e2b")


@pytest.mark.parametrize("keys", [{"memory": "512m"}, {"memory": "1500m"}, {"strict_limits": True}])
def test_a_memory_limit_that_was_asked_for_is_still_refused(template, keys):
    with pytest.raises(BackendUnavailable, match=r'cannot hold `memory`.*memory="2048m"'):
        Sandbox(backend="e2b", **keys)


@pytest.mark.parametrize(("is_survived", "reason"), [(True, "crashed"), (False, "memory")])
def test_only_a_memory_kill_since_the_last_answer_is_the_closing_reason(template, is_survived, reason):
    with Sandbox(backend="e2b") as box:
        first, relay, supervisor = line_of_descent(template)
        count = Path(f"/proc/{first}/root{KILLS}")
        if is_survived:
            count.write_text("oom_kill 1\n")
        assert box.run_code("6 * 7").text == "42"
        # The count and the death come together, as they do from the kernel.
        os.kill(relay, signal.SIGSTOP)
        assert eventually(lambda: status_of(relay)["State"][0] == "T")
        count.write_text("oom_kill 1\n")
        os.kill(supervisor, signal.SIGKILL)
        assert eventually(lambda: status_of(supervisor)["State"][0] == "Z")
        os.kill(relay, signal.SIGCONT)
        assert eventually(lambda: box.info().close_reason) == reason
