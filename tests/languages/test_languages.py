"""Cells in other languages, with the real kernels: Deno, IRkernel and JJava."""

import json
import os
import shutil

import pytest
from support import backends
from support.host import eventually

from stockade import ApprovalDenied, AuditLog, Decision, InvalidArgument, MissingKernel, PolicyViolation

# Sets x to 41, prints "out" and gives x + 1; reads $A; fails with "oops"; never ends.
SAMPLES = {
    "javascript": ("let x = 41; console.log('out'); x + 1", "process.env.A", "throw new Error('oops')", "for (;;) {}"),
    "typescript": (
        "let x: number = 41; console.log('out'); x + 1",
        "process.env.A",
        "throw Error('oops')",
        "for (;;) {}",
    ),
    "r": ("x <- 41; cat('out\\n'); x + 1", "Sys.getenv('A')", "stop('oops')", "repeat {}"),
}


@pytest.fixture(params=["native", "landlock"])
def any_box(request, make_box):
    return make_box(backend=backends.require(request.param), timeout=90)


@pytest.fixture(params=SAMPLES)
def language(request):
    if request.param == "r" and not (shutil.which("R") or os.environ.get("STOCKADE_MUST_WORK")):
        pytest.skip("R is not installed")
    return request.param


def test_state_output_env_errors_and_timeouts(any_box, language):
    first, reads_a, fails, spins = SAMPLES[language]
    streamed = []
    run = any_box.run_code(f"```{language}\n{first}\n```", language=language, on_stdout=streamed.append)
    assert (run.outcome, "".join(streamed), run.stderr) == ("ok", "out\n", "")
    assert run.results[-1].is_last_expression and run.results[-1].text.endswith("42")
    assert "it's é" in any_box.run_code(reads_a, language=language, env={"A": "it's é"}).text
    assert "é" not in any_box.run_code(reads_a, language=language).text
    assert "oops" in any_box.run_code(fails, language=language).error.value
    stopped = any_box.run_code(spins, language=language, timeout=0.5)
    assert stopped.outcome == "timeout"
    assert any_box.run_code("x", language=language).text.endswith("41") == stopped.state_kept
    assert any_box.run_code("x").error.name == "NameError"


def test_no_output_or_value_is_given_to_the_next_cell(box):
    lines = "".join(f"{each}\n" for each in range(500))
    for each in range(3):
        run = box.run_code(f"for (let i = 0; i < 500; i++) console.log(i); {each}", language="js")
        assert (run.stdout, run.results[-1].text) == (lines, str(each))
    assert box.run_code("Deno.jupyter.broadcast = null; 1", language="js").outcome == "ok"


@pytest.mark.parametrize("language", ["r"], indirect=True)
def test_plots(box, language):
    assert box.run_code("plot(1:3)", language="R", timeout=90).results[0].png.startswith(b"\x89PNG")
    assert "image/svg+xml" in box.run_code("Deno.jupyter.svg`<svg/>`", language="ts").results[0].data


def test_bash_keeps_its_variables_and_folder_until_a_restart(box):
    box.run_code("x=1; f() { echo $x $PWD; }; cd /tmp", language="bash")
    assert box.run_code("f", language="bash").stdout == box.fork().run_code("f", language="sh").stdout == "1 /tmp\n"
    assert box.run_code("f", language="bash", kernel=1).exit_code == 127
    box.restart()
    assert box.run_code("f", language="bash").exit_code == 127


def test_a_kernel_that_ends_is_reported_and_replaced(box):
    def js(code, **keys):
        return box.run_code(code, language="javascript", **keys)

    assert (js("Deno.exit(3)").error.value, js("let x = 1; x").text) == ("The kernel exited with code 3.", "1")
    assert box.snapshot().lost == ["the variables of its javascript kernel"]
    pid = js("Deno.pid").text
    box.commands.run(f"kill -9 {pid}")
    assert eventually(lambda: not box.files.exists(f"/proc/{pid}"))
    assert not js("x").state_kept
    pid = js("Deno.pid").text
    box.restart()
    assert eventually(lambda: not box.files.exists(f"/proc/{pid}"))
    assert not js("await new Promise(() => setTimeout(() => {}, 1e6))", timeout=3).state_kept


def test_any_installed_kernel_by_name_or_language(make_box):
    box = make_box(timeout=110)
    argv = ["deno", "jupyter", "--kernel", "--conn", "{connection_file}"]
    box.files.write("~/.local/share/jupyter/kernels/Mine/kernel.json", json.dumps({"argv": argv, "language": "Odd"}))
    box.files.write("~/.local/share/jupyter/kernels/broken/kernel.json", "{")
    assert box.run_code("1 + 1", language="mine").text == box.run_code("1 + 1", language="odd").text == "2"
    assert "cannot reach" in box.run_code("1", language="odd", env={"A": "b"}).error.value
    assert box.run_code('System.getProperty("A")', language="java", env={"A": "b"}).text == "b"


def test_a_missing_kernel_names_its_install_command(make_box):
    box = make_box(env={"PATH": "/nowhere"})
    for language, command in (("js", "pip install deno"), ("r", "r-cran-irkernel"), ("cobol", "kernelspec install")):
        with pytest.raises(MissingKernel, match=command):
            box.run_code("1", language=language)
    with pytest.raises(InvalidArgument, match="language"):
        box.run_code("1", language="../x")
    assert box.run_script("class MissingKernel(Exception): pass\nraise MissingKernel").outcome == "error"


def test_the_gate_asks_about_what_it_cannot_read_and_records_it(make_box):
    asked = []

    def approver(request):
        asked.append(request.details["language"])
        return Decision(len(asked) > 1, "ann", scope="sandbox")

    box = make_box(approver=approver)
    with pytest.raises(ApprovalDenied, match="analysis does not read"):
        box.run_code("Deno.writeTextFileSync('ran', '')", language="js")
    assert [box.run_code("1", language="js").text for _ in range(2)] == ["1", "1"]
    assert (asked, box.files.exists("ran")) == (["javascript"] * 2, False)
    assert {each.body["language"] for each in AuditLog().records(sandbox=box.sandbox_id, kinds=["code"])} == {
        "javascript"
    }
    for keys in ({"review": "block"}, {"commands": ["ls"]}):
        with pytest.raises(PolicyViolation):
            make_box(**keys).run_code("1", language="js")
    with pytest.raises(PolicyViolation, match="curl"):
        make_box(commands=["ls"]).run_code("curl x", language="bash")
    assert make_box(commands=["javascript"], modules=[]).run_code("1", language="js").text == "1"
