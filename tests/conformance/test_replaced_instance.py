"""A sandbox is a record: its running instance can be replaced under one id, one gate and one audit trail."""

import dataclasses
import threading

import pytest
from support.host import TIMEOUT

from stockade import AuditLog, Decision, SandboxClosed, runtime
from stockade.errors import InstanceReplaced

FLAGGED = "import shutil; shutil.rmtree('absent', ignore_errors=True)"


def replace_instance(box):
    runtime.run_blocking(box._core.replace_instance())


def test_the_record_the_gate_and_the_trail_outlast_the_instance(make_box, weaker):
    asked = []
    box = make_box(
        env={"TOKEN": "made-up-value"},
        approver=lambda request: asked.append(request) or Decision(True, "operator-1", scope="sandbox"),
    )
    box.run_code(f"x = 1; open('old', 'w').close(); {FLAGGED}")
    before, gate, old = box.info(), box._core._gate, box._core._guest

    replace_instance(box)

    assert old.destroyed.done()
    assert box._core._guest.instance is not old.instance
    assert box._core._gate is gate
    if "moving_workspace" in weaker:
        before = dataclasses.replace(before, workspace=box._core._guest.instance.placed("/workspace"))
    assert box.info() == before
    assert box.run_code("import os; 'x' in globals(), os.listdir()").text == "(False, [])"
    assert box.run_code(f"print(os.environ['TOKEN']); {FLAGGED}").stdout == "made-up-value\n"
    assert len(asked) == 1
    box.close()

    records = list(AuditLog().records(sandbox=box.sandbox_id))
    assert {record.sandbox for record in records} == {box._core.record.trail_id}
    story = [record.kind for record in records if record.kind not in ("question", "outcome", "backend")]
    assert story == ["sandbox", "code", "control", "code", "code", "closed"]
    assert [record.body["stdout"] for record in records if record.kind == "outcome" and "stdout" in record.body][
        -1
    ] == "[masked]\n"


def test_a_call_on_the_old_instance_is_cut_short_and_says_why(box):
    started, errors = threading.Event(), []

    def run():
        with pytest.raises(SandboxClosed) as caught:
            box.run_code(
                "print(flush=True); import time; time.sleep(1000)", timeout=1000, on_stdout=lambda _: started.set()
            )
        errors.append(caught.value)

    (thread := threading.Thread(target=run)).start()
    assert started.wait(TIMEOUT)
    replace_instance(box)
    thread.join()
    assert isinstance(errors[0], InstanceReplaced)
    assert "The sandbox itself goes on" in str(errors[0])
    assert box.run_code("1 + 1").text == "2"
