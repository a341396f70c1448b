import json
import os
import random
import re
import shlex
import signal
import termios
import urllib.request

import pytest
from gate.web import GREETING, Site, asking_about
from support.host import free_port

pytestmark = pytest.mark.usefixtures("audit_log")


def test_pipes_are_clean_and_apart_with_no_cut(cli, audit_log):
    data = random.Random(1).randbytes(12 << 20)
    done = cli("exec", "sh", "-c", "cat; echo --json >&2; exit 7", stdin=data)
    assert (done.returncode, done.stdout == data, done.stderr) == (7, True, b"--json\n")
    start, command = (next(audit_log.records(kinds=[kind], newest_first=True)) for kind in ("sandbox", "command"))
    assert (command.body["timeout"], start.body["policy"]["lifetime"]) == (None, 86400)


def test_a_policy_and_flags_override_the_defaults(cli, tmp_path, audit_log):
    (tmp_path / "p.toml").write_text('memory = "300m"\nmax_lifetime = 500\nmax_output = 100')
    done = cli("exec", "--policy", "p.toml", "--timeout", "1", "--", "sh", "-c", "seq 100; sleep 50")
    assert (done.returncode, len(done.stdout)) == (124, 100)
    start = next(audit_log.records(kinds=["sandbox"], newest_first=True))
    assert [start.body["policy"][key] for key in ("memory", "lifetime")] == [300 << 20, 500]
    assert cli("exec", "--review", "block", "--", "rm", "nothing").returncode == 126


def test_it_starts_no_python_kernel(cli):
    done = cli("exec", "--backend", "native", "sh", "-c", "cd /proc; set -- [0-9]*; echo $#")
    assert done.stdout == b"2\n"  # the supervisor and the shell


def test_bad_usage_is_explained(call, cli):
    for words, said in [
        ((), "Nothing to run"),
        (("--apply", "true"), "needs --project"),
        (("--home", "a", "true"), "needs --project"),
        (("--home", "../a", "true"), "expected a name"),
        (("--publish", "1:2:3", "true"), "HOST_PORT:PORT"),
    ]:
        done = call("exec", *words)
        assert (done.returncode, said in done.stderr) == (2, True), done.stderr
    done = cli("exec", "no-such-program")
    assert (done.returncode, b"--program no-such-program" in done.stderr) == (127, True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_reaches_the_command(cli, number):
    process = cli.start("exec", "python", "-c", TRAPPING)
    assert process.stdout.readline() == b"ready\n"
    process.send_signal(number)
    assert process.wait(60) == number


TRAPPING = """
import os, signal, time
for each in (1, 2, 15): signal.signal(each, lambda number, _: os._exit(number))
print("ready")
for _ in range(600): time.sleep(0.1)  # a signal that comes just before a sleep waits for its end
"""


def test_a_reader_that_goes_away_ends_it(cli):
    process = cli.start("exec", "yes")
    process.stdout.readline()
    process.stdout.close()
    assert process.wait(60) == 141


def test_a_shell_has_a_size_ctrl_c_and_jobs_and_no_keys_are_logged(cli, audit_log):
    terminal = cli.on_terminal("exec", "--env", "PS1=ready> ", "bash", "--norc")
    usual = termios.tcgetattr(terminal.descriptor)
    terminal.expect("ready> ")
    termios.tcsetwinsize(terminal.descriptor, (33, 111))
    terminal.type("until [ \"$(stty size)\" = '33 111' ]; do sleep .05; done; sh -c 'echo $((6 * 7)); exec sleep 99'\r")
    terminal.expect("42")
    terminal.type("\x1a")
    terminal.expect("Stopped")
    terminal.type("kill -9 %1; sh -c 'echo $((6 * 8)); exec sleep 99'\r")
    terminal.expect("48")
    terminal.type("\x03")
    terminal.expect("ready> ")
    terminal.type("stty -echo; echo $((6 * 9)); read word; stty echo; exit ${#word}\r")
    terminal.expect("54")
    for key in "made-up-word\r":
        terminal.type(key)
    assert terminal.process.wait(60) == 12
    assert termios.tcgetattr(terminal.descriptor) == usual
    assert len(list(audit_log.records(kinds=["input"]))) == 4
    assert not list(audit_log.records(text="made-up"))


@pytest.mark.parametrize(("how", "status"), [("signal", 143), ("keys", 137)])
def test_the_terminal_is_given_back_by_a_command_that_will_not_end(cli, how, status):
    script = r"trap '' TERM INT; printf '\033[?1049h\033[?1003h\033]52;c;aGk=\aready'; sleep 99"
    terminal = cli.on_terminal("exec", "sh", "-c", script)
    usual = termios.tcgetattr(terminal.descriptor)
    terminal.expect("ready")
    terminal.process.terminate() if how == "signal" else terminal.type("\x1d" * 3)
    terminal.expect("\x1b[?1049l\x1b[?1003l")
    assert terminal.process.wait(60) == status
    assert (termios.tcgetattr(terminal.descriptor), b"52;" in terminal.screen) == (usual, False)


def test_a_review_that_the_user_set_still_asks_about_each_line(cli, audit_log):
    # Readline can mishandle a Ctrl-C that meets the redraw after a question, so the kernel edits the line.
    # The prompt turns on the mode that readline would, whose return shows that the shell has the terminal again.
    prompt = r"PS1=\e[?2004hready> "
    terminal = cli.on_terminal("exec", "--review", "ask", "--env", prompt, "bash", "--norc", "--noediting")
    terminal.expect("Approve?")
    terminal.type("y\n")
    terminal.expect("ready> ")
    terminal.type("touch canary\r")
    terminal.expect("ready> ")
    for key in "rm canary\r":
        terminal.type(key)
    terminal.expect("Approve?")
    assert termios.tcgetattr(terminal.descriptor)[3] & termios.ICANON
    terminal.type("n\n")
    terminal.expect("drops the line")
    terminal.expect("\x1b[?2004h")
    terminal.type("\x03")
    terminal.expect("^C")
    terminal.expect("ready> ")
    terminal.type("test -e canary; exit\r")
    assert terminal.process.wait(60) == 0
    refused = [each.body["code"] for each in audit_log.records(kinds=["input"], refused=True)]
    assert refused == ["rm canary\n"]


def test_it_ends_with_the_flags_that_would_have_allowed_what_was_refused(cli, tmp_path):
    with Site(address=("127.0.0.2", 0)) as site, Site() as ruled:  # a rule holds for all of a host's ports
        ruled.pages["/it's$(x)"] = b"page"
        (tmp_path / "p.toml").write_text(f'allowed_domains = ["GET {ruled.target}/open"]')
        command = ["--", "curl", "-sf", site.url, f"{ruled.url}/it's$(x)"]
        said = cli("exec", "--policy", "p.toml", *command).stderr.decode()
        flags = shlex.split(said.splitlines()[-1].partition(", add: ")[2])
        assert flags[1::2] == [f"GET {ruled.target}/open", site.target, f"GET {ruled.target}/it's$(x)"]
        again = cli("exec", "--policy", "p.toml", *flags, *command)
    assert (again.stdout.decode(), again.stderr) == (f"{GREETING}page", b"")


def test_the_suggested_flags_are_few(cli):
    last = cli("exec", "--", "curl", "-s", "http://n[1-30].test").stderr.decode().splitlines()[-1]
    assert (last.count("--allow-domain n"), "10 more" in last) == (20, True)


def test_an_unlisted_host_is_asked_about_on_the_terminal(cli, tmp_path, monkeypatch):
    with Site() as site:
        flags, fetch = asking_about(site, tmp_path, monkeypatch), f"curl -s $name:{site.port}"
        terminal = cli.on_terminal(
            "exec", *flags, "--", "sh", "-c", f"echo ready; read name; {fetch}; {fetch}; read end"
        )
        terminal.expect("ready")
        terminal.type("site.test\r")
        terminal.expect("This connection needs your approval")
        terminal.expect(f"connect to site.test:{site.port}")
        terminal.expect("for this sandbox: this host and port")
        terminal.expect("Approve?")
        terminal.type("a\n")
        terminal.expect(GREETING * 2)
        terminal.type("\r")
        assert terminal.process.wait(60) == 0


@pytest.mark.parametrize("command", ["exec", "run"])
def test_a_published_port_has_the_number_asked_for(cli, command):
    port = free_port()
    code = f"import http.server as h; s = h.HTTPServer(('127.0.0.1', {port}), h.SimpleHTTPRequestHandler)"
    code += "; print('ready'); s.handle_request()"
    process = cli.start(command, "--publish", str(port), *["python"] * (command == "exec"), "-c", code)
    url = re.search(r"http\S+", process.stderr.readline().decode())[0]
    assert (f":{port}" in url, process.stdout.readline()) == (True, b"ready\n")
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as reply:
        assert reply.status == 200


def test_ps_lists_a_native_sandbox_only_while_its_owner_lives(cli, call, audit_log):
    def listed():
        return [each["owner"].split("@")[0] for each in json.loads(call("ps", "--backend", "native", "--json").stdout)]

    assert listed() == []
    cli("exec", "true")
    process = cli.start("exec", "sh", "-c", "echo; sleep 99")
    process.stdout.readline()
    assert listed() == [str(process.pid)]
    audit_log.rotate()
    assert listed() == [str(process.pid)]
    process.kill()
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    assert listed() == []


def test_ps_is_not_fooled_by_a_pid_that_is_used_again(call, make_box, monkeypatch):
    box = make_box()
    with monkeypatch.context() as patch:
        patch.setattr("stockade.backends.shared.owners.mark_of", lambda pid: "an earlier process")
        make_box()
    assert [each["name"] for each in json.loads(call("ps", "--backend", "native", "--json").stdout)] == [box.sandbox_id]
    box.close()
    assert json.loads(call("ps", "--backend", "native", "--json").stdout) == []
