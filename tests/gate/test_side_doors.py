"""Ways to run code, or to reach out, that are not the code itself."""

import contextlib
import io
import threading

import pytest

from stockade import ApprovalDenied, AuditLog, Decision, Mount, PolicyViolation, rules


def records_of(box, *kinds):
    return [each.body for each in AuditLog().records(sandbox=box.sandbox_id, kinds=kinds)]


def test_a_variable_that_runs_code_is_asked_about_and_recorded(make_box):
    asked = []
    box = make_box(approver=lambda request: bool(asked.append(request)))
    box.files.write("canary", "")
    with pytest.raises(ApprovalDenied):
        box.commands.run("true", cwd="/tmp", env={"BASH_ENV": "$(rm /workspace/canary)", "TOKEN": "made-up"})
    env = {"BASH_ENV": "$(rm /workspace/canary)", "TOKEN": "[masked]"}
    assert asked[0].details == {"cwd": "/tmp", "env": env}
    assert records_of(box, "command")[0]["env"] == env
    assert box.files.exists("canary")


def test_a_yes_to_unreadable_code_never_covers_the_next(make_box):
    asked = []
    box = make_box(approver=lambda request: asked.append(request) or Decision(True, scope="sandbox"))
    box.run_code("print(1")
    box.run_code("print(2")
    assert len(asked) == 2


def test_a_program_streamed_to_a_shell_is_recorded(box):
    assert box.commands.run("bash", stdin=io.BytesIO(b"echo streamed\n")).stdout == "streamed\n"
    assert [body["code"] for body in records_of(box, "input")] == ["echo streamed\n"]


@pytest.mark.parametrize("how", ["escapes", "long command", "long input"])
def test_other_sandboxes_go_on_while_code_is_screened(make_box, monkeypatch, how):
    box, other = make_box(commands=["true", "sh"]), make_box()
    refusal, answers, threads = rules.command_refusal, [], []

    def judge_once_the_other_has_answered(command, allowed):
        if "true" in command and not threads:
            threads.append(threading.Thread(target=lambda: answers.append(other.run_code("1 + 1").text)))
            threads[0].start()
            threads[0].join(60)
            answers.append("judged")
        return refusal(command, allowed)

    monkeypatch.setattr(rules, "command_refusal", judge_once_the_other_has_answered)
    if how == "escapes":
        box.run_code("!true")
    elif how == "long command":
        box.commands.run("true;" * 1000)
    else:
        box.commands.run("sh", stdin="true;" * 1000)
    assert answers == ["2", "judged"]


@pytest.mark.parametrize(
    ("review", "has_approver", "answer"),
    [
        ("auto", False, None),
        ("auto", True, ApprovalDenied),
        ("log", True, None),
        ("ask", True, ApprovalDenied),
        ("always", True, ApprovalDenied),
        ("block", True, PolicyViolation),
    ],
)
def test_a_file_call_gets_the_same_answer_as_a_command(make_box, tmp_path, review, has_approver, answer):
    box = make_box(review=review, approver=(lambda request: not request.findings) if has_approver else None)
    (tmp_path / ".env").write_text("made-up")
    box.files.upload(tmp_path, ".")
    calls = [
        lambda: box.commands.run("cat .env"),
        lambda: box.files.read_text(".env"),
        lambda: box.files.exists("/workspace/.env"),
        lambda: box.files.download(".env", tmp_path / "copy"),
        lambda: box.files.move(".env", "plain"),
        lambda: box.files.move("plain", ".env"),
        lambda: box.files.upload(tmp_path / ".env", "."),
        lambda: box.files.write(".ssh/config", ""),
        lambda: box.files.list(".ssh"),
        lambda: box.files.remove(".ssh"),
    ]
    for call in calls:
        with pytest.raises(answer) if answer else contextlib.nullcontext():
            call()
    actions = [each for each in records_of(box, "command", "file") if each["findings"]]
    assert [[finding["rule"] for finding in each["findings"]] for each in actions] == [["sensitive-path"]] * len(calls)
    box.files.upload(tmp_path / ".env", ".env.example")


def test_with_nobody_to_ask_a_secret_may_be_put_in_the_sandbox_s_own_folders(make_box, tmp_path):
    box = make_box(mounts=[Mount(tmp_path, "/mnt/r", writable=True)])
    box.files.write(".env", "made-up")
    box.files.upload(tmp_path, "/home/user/.aws")
    assert box.commands.run("ln -s /mnt/r link").outcome == "ok"
    for refused in ("/mnt/r/.env", "link/.env"):
        with pytest.raises(ApprovalDenied, match="sensitive-path"):
            box.files.write(refused, "made-up")
    with pytest.raises(ApprovalDenied, match="sensitive-path"):
        box.files.read(".env")


def test_a_kill_is_recorded(box):
    box.commands.start(["sleep", "60"]).kill()
    assert [body["code"] for body in records_of(box, "control")] == ["kill the process"]


def test_a_shortened_secret_is_masked(make_box):
    secret = "made-up-" + "0123456789" * 8
    box = make_box(env={"TOKEN": secret})
    box.run_code("import os; print(os.environ['TOKEN'][:40] + '...')")
    assert secret[:20] not in str(records_of(box))


def test_a_write_outside_paths_names_the_rule_and_what_is_allowed(make_box):
    (denial,) = make_box(paths=["output"]).run_code("open('a.txt', 'w')").denials
    assert denial.rule == "paths"
    assert "/workspace/output" in denial.message
