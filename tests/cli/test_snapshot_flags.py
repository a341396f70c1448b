import dataclasses
import json
import os

import pytest
from support.host import eventually

from stockade import Sandbox, SandboxClosed, Snapshot
from stockade.cli import launch
from stockade.cli.doctor import report
from stockade.cli.flags import LaunchOptions
from stockade.cli.printing import Printer
from stockade.errors import CloseReason
from stockade.sandbox.state import stored

pytestmark = pytest.mark.usefixtures("audit_log")


def save(name, code="x = 6", **keys):
    with Sandbox(**keys) as box:
        box.run_code(code)
        box.snapshot().save(name)


def test_variables_and_files_pass_from_command_to_command(cli, tmp_path):
    (tmp_path / "first.py").write_text("import sys\nx = [input(), *sys.argv[1:]]")
    done = cli("run", "--save", "one", "first.py", "--save", "--snapshot", stdin=b"typed\nmore\n")
    assert (done.returncode, done.stderr.startswith(b"stockade: Saved the snapshot one")) == (0, True), done.stderr
    assert b"Not saved" not in done.stderr
    assert cli("exec", "--snapshot", "one", "--save", "two", "sh", "-c", "echo text > f").returncode == 0
    done = cli("shell", "--snapshot", "two", "--save", "three", stdin=b"x += [open('f').read()]\ninput()\npass\n")
    assert b"EOFError" in done.stderr
    done = cli("run", "--snapshot", "three", "-c", "print(x); sys.exit(3)")
    assert (done.returncode, done.stdout) == (3, b"['typed', '--save', '--snapshot', 'text\\n']\n")


def test_a_script_from_a_snapshot_does_not_wait_for_its_input_to_end(cli):
    save("s")
    process = cli.start("run", "--snapshot", "s", "-c", "print(int(input()) * x)")
    process.stdin.write(b"7\n")
    process.stdin.flush()
    assert (process.wait(60), process.stdout.read()) == (0, b"42\n")


def test_a_failure_does_not_replace_a_snapshot(cli):
    save("s")
    before = Snapshot.load("s").id
    done = cli("run", "--save", "s", "-c", "1/0")
    assert (done.returncode, b"ZeroDivisionError" in done.stderr, b"not saved" in done.stderr) == (1, True, True)
    assert Snapshot.load("s").id == before


@pytest.mark.parametrize("flags", [("--save", "../up"), ("--save", ""), ("--snapshot", "none")])
@pytest.mark.parametrize("command", [("run", "-c", "1"), ("shell",), ("exec", "true")])
def test_a_bad_name_is_refused_before_any_work(call, audit_log, command, flags):
    assert call(command[0], *flags, *command[1:]).returncode == 2
    assert not os.path.exists(audit_log.path)


def test_flags_override_the_snapshot_and_defaults_do_not(backend, capfd):
    save("s", lifetime=500, timeout=9, memory="300m", allowed_domains=["example.invalid"])
    policy = launch.read_options(LaunchOptions(snapshot="s", policy_keys={"timeout": 4}), Printer()).policy
    assert (policy.lifetime, policy.timeout, policy.memory, policy.allowed_domains) == (500, 4, 300 << 20, ())
    assert "does not pass on its allowed_domains" in capfd.readouterr().err


def test_a_batch_says_once_what_is_lost_and_keeps_env_out_of_its_output(cli):
    save("s", "x = 6; numbers = (n for n in [1])")
    state, about = stored.load("s")
    stored.save("s", dataclasses.replace(state, build="another"), about)
    code = "import os; print(x, os.environ['K']); raise ValueError(os.environ['K'])"
    jobs = "".join(json.dumps({"id": n, "code": code, "env": {"K": "made-up"}}) + "\n" for n in range(2))
    done = cli("batch", "-", "--snapshot", "s", stdin=jobs.encode())
    assert [json.loads(each)["stdout"] for each in done.stdout.splitlines()] == ["6 [masked]\n"] * 2
    assert b"made-up" not in done.stdout
    assert (done.stderr.count(b"no longer exact"), done.stderr.count(b"numbers")) == (int(state.exact), 1)


def test_hostile_and_damaged_files_are_listed_as_text_and_can_be_removed(call, backend):
    save("good", env={"KEY": "made-up"})
    state, about = stored.load("good")
    evil = "\x1b[2J\nforged"
    state.lost = [evil]
    stored.save("evil", state, dataclasses.replace(about, id=evil, taken_at=evil, env={evil: ""}))
    with open(stored.path_of("torn"), "wb") as file:
        file.write(b"half")
    with open(stored.path_of("good"), "r+b") as file:
        file.seek(4096)
        file.write(b"rot")
    listed = json.loads(call("snapshots", "list", "--json").stdout)
    assert {each["name"]: bool(each["problem"]) for each in listed} == {"evil": False, "good": False, "torn": True}
    assert call("snapshots", "list").stdout.splitlines()[3].split()[::4] == ["torn", "damaged"]
    assert "checksum" in call("snapshots", "show", "good").stderr
    shown = call("snapshots", "show", "evil").stdout
    assert ("\x1b" in shown, "\nforged" in shown, "forged" in shown, "made-up" in shown) == (False, False, True, False)
    assert [call("snapshots", "remove", "torn").returncode for _ in range(2)] == [0, 2]


def test_ps_lists_a_sandbox_that_a_rollback_revived(call, make_box, audit_log):
    def listed():
        return [each["name"] for each in json.loads(call("ps", "--backend", "native", "--json").stdout)]

    box = make_box()
    snapshot = box.snapshot()
    box._core._runtime.loop.call_soon_threadsafe(box._core.guest.channel.close, CloseReason.CRASHED)
    assert eventually(lambda: listed() == [])
    with pytest.raises(SandboxClosed):
        box.run_code("1")
    audit_log.rotate()
    box.rollback(snapshot)
    assert listed() == [box.sandbox_id]
    box.close()
    assert listed() == []


def test_a_shell_pauses_between_cells_and_then_ends(cli, audit_log):
    def happened(text):
        return os.path.exists(audit_log.path) and any(text in each.body.values() for each in audit_log.records())

    process = cli.start("shell", "--idle-pause", "0.1")
    process.stdin.write(b"x = 6; print(x)\n")
    process.stdin.flush()
    assert process.stdout.readline() == b"6\n"
    assert eventually(lambda: happened("pause"))
    assert process.communicate(b"x * 7\n", 60)[0] == b"42\n"
    process = cli.start("shell", "--idle-timeout", "0.1")
    assert eventually(lambda: happened("idle"))
    assert b"idle_timeout" in process.communicate(b"1\n", 60)[1]


def test_a_command_that_runs_is_not_idle(cli):
    done = cli("exec", "--idle-timeout", "0.5", "--idle-pause", "0.1", "sh", "-c", "sleep 1; echo done")
    assert (done.returncode, done.stdout, b"never idle" in done.stderr) == (0, b"done\n", True)


def test_an_upload_goes_to_the_working_folder(cli, tmp_path):
    (tmp_path / "a.txt").write_text("here")
    assert cli("exec", "--workdir", "/tmp/job", "--upload", "a.txt", "cat", "/tmp/job/a.txt").stdout == b"here"


def test_the_doctor_says_why_snapshots_are_not_exact(monkeypatch):
    async def why_not():
        return "a made-up cause"

    monkeypatch.setattr(report, "why_not_exact", why_not)
    verdict = report._exact_snapshots("native")
    assert (verdict.status, "a made-up cause" in verdict.detail) == ("warn", True)
    assert report._exact_snapshots("docker").status == "off"
