import termios

from gate.web import GREETING, Site, asking_about

from stockade.cli.listing import Listing
from stockade.gate.audit.store import user_name

QUESTION = "Approve? [y/a/v/N] "
FLAGGED = "code = 'print(6 * 7)'; exec(code)"


def decisions(audit_log):
    records = audit_log.records(kinds=["code"])
    return [(each.decided_by, each.body["decision"]["allow"], each.body["decision"]["scope"]) for each in records]


def send_cell(terminal, cell):
    terminal.process.stdin.write(f"{cell}\n".encode())
    terminal.process.stdin.flush()


def test_it_asks_on_the_terminal_while_stdin_and_stdout_are_pipes(cli, audit_log):
    terminal = cli.on_terminal("run", "-c", "# \x1b[2J\u202e\u3164[bold]\nexec(input())", piped=True)
    terminal.type("n\n")  # typed ahead, so it must not count
    terminal.expect("  1 | # \\x1b[2J\\u202e\\u3164[bold]\r\n")
    terminal.expect("> 2 | exec(input())")
    terminal.expect("dynamic-code")
    terminal.expect(QUESTION)
    terminal.type("y\n")
    assert terminal.process.communicate(b"print(6 * 7)\n", 60)[0] == b"42\n"
    assert decisions(audit_log) == [(user_name(), True, "once")]


def test_a_script_that_reads_the_terminal_does_not_take_the_answer_about_a_host(cli, tmp_path, monkeypatch):
    with Site() as site:
        code = f"import urllib.request as r; print(r.urlopen('http://site.test:{site.port}').read(), input() * 2)"
        terminal = cli.on_terminal("run", *asking_about(site, tmp_path, monkeypatch), "--review", "log", "-c", code)
        terminal.expect(QUESTION)
        terminal.type("y\nmine\n")
        terminal.expect(f"{GREETING}' minemine")


def test_each_answer_and_an_interrupted_question(cli, audit_log):
    terminal = cli.on_terminal("shell", piped=True)
    for keys, sign in [("\n", "Denied by"), ("\x04", "input ended"), ("y\x03", "Interrupted"), ("y\n", "y\r\n")]:
        send_cell(terminal, FLAGGED)
        terminal.expect(QUESTION)
        terminal.type(keys)
        terminal.expect(sign)
    send_cell(terminal, FLAGGED)
    terminal.expect(QUESTION)
    terminal.type("a\n")
    assert terminal.process.communicate(FLAGGED.encode(), 60)[0] == b"42\n" * 3
    expected = [(False, "once"), (False, "once"), (True, "once"), (True, "sandbox"), (True, "sandbox")]
    assert decisions(audit_log) == [(user_name(), *each) for each in expected]


def test_a_question_that_times_out_gives_the_terminal_back(cli, tmp_path):
    (tmp_path / "hasty.toml").write_text("approval_timeout = 0.3")
    terminal = cli.on_terminal("shell", "--policy", "hasty.toml")
    modes = termios.tcgetattr(terminal.descriptor)
    terminal.expect("In [1]:")
    terminal.type(FLAGGED + "\r")
    terminal.expect("approval_timeout")
    terminal.expect("In [2]:")
    terminal.type("1111 * 7\r")
    terminal.expect("7777")
    terminal.expect("In [3]:")
    terminal.type("\x04")
    assert terminal.process.wait(60) == 0
    assert termios.tcgetattr(terminal.descriptor)[3] == modes[3]


def test_long_code_can_be_paged_through_and_the_users_own_upload_is_no_question(cli, tmp_path):
    (tmp_path / "job.py").write_text("".join(f"step_{n} = 0\n" for n in range(42)) + FLAGGED)
    terminal = cli.on_terminal("run", "job.py", "--review", "always", "--upload", "job.py")
    terminal.expect("lines 1 to 40 not shown")
    terminal.expect(QUESTION)
    for keys, sign in [("v\n", "Enter for more"), ("\n", "The end"), ("\n", QUESTION), ("n\n", "Denied by")]:
        terminal.type(keys)
        terminal.expect(sign)
    assert all(f"step_{n} ".encode() in terminal.screen for n in range(42))
    assert terminal.process.wait(60) == 126


def test_padding_and_long_lines_hide_nothing():
    code = "first" + "\n" * 5000 + "a = 1;" + " " * 9000 + "界" * 300 + ";the_end\n" + "b" * 9000
    rows = list(Listing(code, [5001], 80).excerpt())
    flagged = "".join(row.text.partition("| ")[2] for row in rows if row.is_flagged)
    assert flagged == "a = 1; [9,000 spaces] " + "界" * 300 + ";the_end"
    assert [row.text.strip() for row in rows[:2]] == ["1 | first", ": (4,999 blank lines)"]
    assert "the rest of line 5002 not shown" in rows[-1].text
    assert len(rows) < 20
    assert all(len(row.text) + row.text.count("界") <= 80 for row in rows)
