import subprocess
import sys

import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, bash_session, python
from inspect_ai.util import OutputLimitExceededError, SandboxUnavailableError, SandboxUserUnsupportedError
from inspect_ai.util._sandbox import self_check
from support.agents import SUM_OF_PRIMES

from stockade.agents.inspect_ai import StockadeEnvironment

NEED_A_SECOND_USER = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}


@pytest.mark.parametrize("check", sorted(set(self_check.__all__) - NEED_A_SECOND_USER))
async def test_the_self_check(box, check):
    await getattr(self_check, check)(StockadeEnvironment(box))


def evaluate(samples, tools, sandbox="stockade"):
    task = Task(samples, solver=[use_tools(*tools), generate()], scorer=includes(), sandbox=sandbox)
    model = get_model("openai/scripted", memoize=False)  # each test's has another port
    (log,) = eval(task, model=model, display="none", max_samples=1, max_retries=0, ctl_server=False)
    assert log.status == "success", log.error.message
    return log


def test_each_sample_has_its_own_sandbox_with_its_files_and_setup(scripted, monkeypatch):
    closed, cleanup = [], StockadeEnvironment.sample_cleanup

    async def watched(task, config, environments, interrupted):
        await cleanup(task, config, environments, interrupted)
        closed.append(environments["default"].sandbox.status)

    monkeypatch.setattr(StockadeEnvironment, "sample_cleanup", watched)
    code = "import os; print(sorted(os.listdir()), open('made').read())"
    scripted([("python", {"code": code})], None, [("bash", {"command": "echo [$(ls)]"})])
    first = Sample("Look.", target="['given', 'made'] SIX", files={"given": "six"}, setup="tr a-z A-Z <given >made\n")
    log = evaluate([first, Sample("Look.", target="[]")], [bash(), python()])
    assert log.results.scores[0].metrics["accuracy"].value == 1
    assert closed == ["closed", "closed"]


def test_a_policy_file_holds_and_the_model_hears_why(scripted, tmp_path):
    (tmp_path / "policy.toml").write_text('review = "block"\ntimeout = 1\n')
    scripted([("bash", {"command": "echo ZWNobw== | base64 -d | sh"}), ("bash", {"command": "sleep 1000"})])
    log = evaluate([Sample("Go.", target="-")], [bash()], ("stockade", str(tmp_path / "policy.toml")))
    refused, slow = (each for each in log.samples[0].messages if each.role == "tool")
    assert "[refused]" in refused.text and slow.error.type == "timeout"


def test_the_shell_session_that_inspect_injects(scripted):
    typing = {"action": "type_submit", "input": "echo $((6 * 7))-and-more"}
    scripted([("bash_session", typing), ("bash_session", {"action": "read"})])  # a pause in the output ends a call
    log = evaluate([Sample("Go.", target="-")], [bash_session(wait_for_output=3)])
    assert "42-and-more" in "".join(each.text for each in log.samples[0].messages if each.role == "tool")


async def test_errors_are_those_that_inspect_knows(make_box):
    box = make_box(max_output=1000, timeout=0.1)
    environment = StockadeEnvironment(box)
    assert (await environment.exec(["sleep", "0.3"], user="user", timeout=60)).success
    with pytest.raises(OutputLimitExceededError):
        await environment.exec(["seq", "10000"], timeout=60)
    with pytest.raises(SandboxUserUnsupportedError):
        await environment.write_file("a", "", user="root")
    assert not box.files.exists("a")
    box.close()
    with pytest.raises(SandboxUnavailableError):
        await environment.exec(["true"])


def test_the_example_finds_the_provider_by_its_entry_point(scripted, example_path):
    scripted()
    printed = subprocess.check_output([sys.executable, example_path("inspect_eval.py")], text=True)
    assert SUM_OF_PRIMES in printed and "accuracy: 1.0" in printed
