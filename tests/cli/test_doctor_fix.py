"""`doctor --fix` in a temporary folder. AppArmor's own parser reads what it writes, and is never let load it."""

import os
import shlex
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from support.backends import skip_unless_it_must_work

from stockade.linux import apparmor, host

# As on Ubuntu, a user namespace is refused unless the launcher is there.
UBUNTU = """
import os, sys
from stockade.cli.doctor import fixing, host, report
from stockade.linux import apparmor
apparmor.FOLDER, fixing.PROFILES, fixing.SYSTEM_PATH = {top!r} + "/lib", {top!r} + "/apparmor.d", {top!r} + "/bin"
apparmor.restricts_us = lambda: True
host.user_namespaces = lambda: host.Verdict("user namespaces", "ok" if apparmor.launcher() else "fail", "")
report.examine = lambda backend: report.Diagnosis([], host.user_namespaces())
"""


class Ubuntu:
    def __init__(self, top):
        self.top, self.prelude = top, UBUNTU.format(top=str(top))
        self.profile, self.launcher = top / f"apparmor.d/stockade-{os.geteuid()}", top / f"lib/launch-{os.geteuid()}"

    def program(self, name, script):
        (self.top / "bin" / name).write_text(f'#!/bin/sh\necho "{name} $*" >> "{self.top}/calls"\n{script}\n')
        (self.top / "bin" / name).chmod(0o755)

    def calls(self):
        return (self.top / "calls").read_text().splitlines()

    def written(self):
        return [*self.top.glob("apparmor.d/*"), *self.top.glob("lib/*")]


@pytest.fixture
def parser():
    """Of Debian 13, unpacked as in .ci/run."""
    root = os.environ.get("STOCKADE_TEST_APPARMOR") or skip_unless_it_must_work("STOCKADE_TEST_APPARMOR is not set")
    (loader,) = Path(root).glob("usr/lib/*-linux-gnu/ld-linux*")
    program = [loader, "--library-path", loader.parent, f"{root}/usr/sbin/apparmor_parser"]
    settings = [f"--base={root}/etc/apparmor.d", f"--kernel-features={root}/etc/apparmor.d/abi/4.0"]
    return [*map(str, program), "--skip-kernel-load", "--skip-cache", "--config-file=/dev/null", *settings]


@pytest.fixture
def ubuntu(tmp_path, parser, monkeypatch):
    monkeypatch.delenv("SUDO_UID", raising=False)
    made = Ubuntu(tmp_path / "a system")
    for folder in ("bin", "apparmor.d"):
        (made.top / folder).mkdir(parents=True)
    for name in ("install", "rm"):
        made.program(name, f'exec {shutil.which(name)} "$@"')
    made.program("sudo", 'exec "$@"')
    made.program("apparmor_parser", f'for last; do :; done; exec {shlex.join(parser)} "$last"')
    return made


def test_it_installs_a_profile_for_one_launcher_and_one_right(cli, ubuntu, parser):
    done = cli("doctor", "--fix", "--yes", prelude=ubuntu.prelude)
    assert done.returncode == 0, done.stderr
    assert ubuntu.calls()[-1] == f"apparmor_parser --replace {ubuntu.profile}"
    assert sorted(ubuntu.written()) == [ubuntu.profile, ubuntu.launcher]
    assert [stat.S_IMODE(each.stat().st_mode) for each in (ubuntu.profile, ubuntu.launcher)] == [0o644, 0o500]
    for file in ubuntu.written():
        assert all(line in done.stderr.decode() for line in file.read_text().splitlines())
    read = subprocess.run([*parser, "--names", ubuntu.profile], capture_output=True, check=True)
    assert read.stdout.decode().split() == [ubuntu.profile.name]
    compiled = subprocess.run([*parser, "--dump=rule-exprs", ubuntu.profile], capture_output=True, check=True)
    assert f"aare: {ubuntu.launcher} " in compiled.stderr.decode()  # what it attaches to
    rules = ubuntu.profile.read_text().partition("{")[2]
    assert rules.split() == ["userns,", "}"]
    calls = ubuntu.calls()
    assert b"already" in cli("doctor", "--fix", "--yes", prelude=ubuntu.prelude).stderr
    assert ubuntu.calls() == calls


def test_what_was_shown_is_installed_though_the_temporary_folder_is_changed(cli, ubuntu, tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    spoil = f'for each in "{temporary}"/*/*; do [ ! -f "$each" ] || echo "# other" >> "$each"; done'
    ubuntu.program("install", f'{spoil}; exec {shutil.which("install")} "$@"')
    done = cli("doctor", "--fix", "--yes", env={"TMPDIR": str(temporary)}, prelude=ubuntu.prelude)
    assert (done.returncode, ubuntu.launcher.read_text()) == (0, apparmor.SCRIPT)
    assert ubuntu.profile.read_text().endswith("userns,\n}\n")


def test_with_no_terminal_it_only_shows(cli, ubuntu):
    done = cli("doctor", "--fix", stdin=b"yes\n", prelude=ubuntu.prelude)
    assert (done.returncode, ubuntu.written(), len(ubuntu.calls())) == (1, [], 1)
    assert b"userns," in done.stderr and b"--yes" in done.stderr


@pytest.mark.parametrize(("answer", "files"), [(b"y\n", 2), (b"\n", 0), (b"\x04", 0)])
def test_on_a_terminal_it_asks(ubuntu, answer, files):
    ours, theirs = os.openpty()
    os.write(ours, answer)
    code = f"{ubuntu.prelude}\nfrom stockade.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "doctor", "--fix"], stdin=theirs, stderr=theirs, timeout=60)
    os.close(ours), os.close(theirs)
    assert (done.returncode, len(ubuntu.written())) == (0 if files else 1, files)


@pytest.mark.parametrize("failing", ["--skip-kernel-load", "--replace"])
def test_a_profile_that_is_refused_leaves_nothing(cli, ubuntu, failing):
    ubuntu.program("apparmor_parser", f'[ "$1" != {failing} ] || {{ echo no way >&2; exit 1; }}')
    done = cli("doctor", "--fix", "--yes", prelude=ubuntu.prelude)
    assert (done.returncode, ubuntu.written(), b"no way" in done.stderr) == (125, [], True)


def test_under_sudo_it_is_for_whoever_typed_it(cli, ubuntu):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    cli("doctor", "--fix", "--yes", env={"SUDO_UID": "4321"}, prelude=ubuntu.prelude)
    assert [(each.name, each.stat().st_uid) for each in ubuntu.written()] == [
        ("stockade-4321", 0),
        ("launch-4321", 4321),
    ]


def test_elsewhere_it_changes_nothing(cli, ubuntu):
    done = cli("doctor", "--fix", "--yes", prelude=ubuntu.prelude + "apparmor.restricts_us = lambda: False")
    assert (ubuntu.written(), b"Nothing to install" in done.stderr) == ([], True)
    assert cli("doctor", "--yes").returncode == 2


def test_a_sandbox_starts_through_the_launcher_and_gets_nothing_from_it(cli, tmp_path):
    (launcher := tmp_path / f"launch-{os.geteuid()}").write_text(apparmor.SCRIPT)
    launcher.chmod(0o500)
    prelude = f"""
import sys
from stockade.linux import apparmor
apparmor.FOLDER = {str(tmp_path)!r}
sys.addaudithook(lambda event, said: event == "subprocess.Popen" and print(said[1], file=sys.stderr))
"""
    words = "run", "--backend", "native", "-c", "import os; print(sorted(os.environ))"
    done, usual = cli(*words, prelude=prelude), cli(*words)
    assert (done.returncode, done.stdout, bytes(launcher) in done.stderr) == (0, usual.stdout, True)
    launcher.chmod(0o700)
    launcher.write_text("#!/bin/sh\nexit 1\n")
    assert cli(*words, prelude=prelude).returncode == 0


@pytest.mark.parametrize(("label", "is_named"), [("unconfined\n", True), ("docker-default (enforce)\n", False)])
def test_the_refusal_names_the_fix_where_it_can_help(monkeypatch, label, is_named):
    monkeypatch.setattr(apparmor, "_read", lambda path: "1\n" if "restrict" in path else label)
    assert ("stockade doctor --fix" in str(host.refusal(1, "not permitted"))) == is_named
