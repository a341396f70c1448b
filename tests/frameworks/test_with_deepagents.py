import base64
import glob
import struct

import pytest
from deepagents import create_deep_agent
from langchain_tests.integration_tests import SandboxIntegrationTests
from support import backends
from support.agents import SUM_OF_PRIMES, png, pngs_in

from stockade import Sandbox
from stockade.agents.deepagents import SandboxBackend


class TestStandardSuite(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls):
        with Sandbox(backend=backends.require("native")) as box:
            yield SandboxBackend(box)


def results_of(box):
    agent = create_deep_agent("anthropic:scripted", backend=SandboxBackend(box))
    return [each for each in agent.invoke({"messages": [("user", "Go.")]})["messages"] if each.type == "tool"]


def test_an_agent_writes_edits_and_runs_a_script_and_sees_its_plot(box, scripted):
    script = "import matplotlib.pyplot as p; p.plot([3,1,2]); p.savefig('NAME'); print('saved')"
    model = scripted(
        [("write_file", {"file_path": "/workspace/a.py", "content": script})],
        [("edit_file", {"file_path": "/workspace/a.py", "old_string": "NAME", "new_string": "a.png"})],
        [("execute", {"command": "python a.py"})],
        [("glob", {"pattern": "**/*.png"})],
        [("read_file", {"file_path": "/workspace/a.png"})],
    )
    results = results_of(box)
    assert "saved" in results[2].text and "a.png" in results[3].text
    assert pngs_in(model.requests[-1]) == [box.files.read("a.png")]


def test_edits_of_one_file_in_one_turn_all_last(box, scripted):
    box.files.write("a.txt", "abcd")
    path = {"file_path": "/workspace/a.txt"}
    scripted([("edit_file", {**path, "old_string": each, "new_string": each.upper()}) for each in "abcd"])
    results_of(box)
    assert box.files.read_text("a.txt") == "ABCD"


def test_a_long_result_is_set_aside_where_the_agent_can_read_it(box, scripted):
    scripted(
        [("execute", {"command": "seq 100000"})],
        [("read_file", {"file_path": "/large_tool_results/call_0", "offset": 50_000, "limit": 1})],
    )
    long, page = results_of(box)
    assert "/large_tool_results/call_0" in long.text and len(long.text) < 5000
    assert page.text.split() == ["50001", "50001"]


def test_the_model_cannot_lengthen_the_timeout(make_box):
    backend = SandboxBackend(make_box(timeout=0.5))
    for asked in (0, 3600):
        response = backend.execute("sleep 30", timeout=asked)
        assert response.exit_code == 124 and "[timeout]" in response.output


def test_files_work_under_a_commands_rule_and_refusals_are_told(make_box):
    backend = SandboxBackend(make_box(commands=["pytest"], paths=["project"]))
    assert backend.write("/workspace/project/a.txt", "one\r\ntwo\r\n").error is None
    assert backend.edit("/workspace/project/a.txt", "one\ntwo", "1\n2").occurrences == 1
    assert backend.sandbox.files.read("project/a.txt") == b"1\r\n2\r\n"
    assert [each["path"] for each in backend.glob("project/*.{txt,md}").matches] == ["project/a.txt"]
    assert "writable folders" in backend.write("/workspace/b.txt", "").error
    assert "`commands` rule" in backend.grep("1").error
    assert backend.execute("ls").exit_code == 126
    assert "pytest" in backend.description


def test_an_edit_of_a_host_file_needs_approval(make_writable_box, tmp_path):
    (tmp_path / "kept.txt").write_text("mine")
    backend = SandboxBackend(make_writable_box(tmp_path, review="ask", approver=lambda request: False))
    assert "Denied" in backend.edit("/workspace/out/kept.txt", "mine", "gone").error
    assert (tmp_path / "kept.txt").read_text() == "mine"


def test_an_edit_keeps_the_mode_and_cannot_fill_the_hosts_memory(box):
    backend = SandboxBackend(box)
    backend.execute("echo 'echo a' > run.sh; chmod +x run.sh; yes | head -c 100000 > many")
    backend.edit("/workspace/run.sh", "a", "b")
    assert backend.execute("./run.sh; printf c; echo d >&2").output == "b\nc\nd\n"
    assert "too large" in backend.edit("/workspace/many", "y", "n" * 1000, replace_all=True).error


def test_globs_find_what_pythons_do_and_none_stalls_the_host(box, tmp_path):
    for name in ("a.py", ".h.py", "d/b.py", "d/e/c.txt", "d/.g/f.py", "a" * 200):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    box.files.upload(tmp_path, ".")
    backend = SandboxBackend(box)
    for pattern in ("*", "**", "**/*.py", "d/**/*", "*/*/*", ".*", "d/e/c.txt", "no/*", "d/.g/*", "*a" * 40 + "b"):
        found = [each["path"] for each in backend.glob(pattern).matches]
        assert sorted(found) == sorted(glob.glob(pattern, root_dir=tmp_path, recursive=True)), pattern
    assert [each["path"] for each in backend.glob("/workspace/*.py").matches] == ["/workspace/a.py"]
    assert "alternatives" in backend.glob("{a,b}" * 40).error


def test_the_example(run_example):
    assert SUM_OF_PRIMES in run_example("deep_agent.py")


def test_redraws_are_gone_and_a_large_picture_is_scaled(box):
    backend = SandboxBackend(box)
    assert backend.execute(r"printf '10%%\r99%%\n'").output == "99%\n"
    box.files.write("wide.png", png(4000, 2))
    shown = base64.b64decode(backend.read("/workspace/wide.png").file_data["content"])
    assert struct.unpack_from(">II", shown, 16) == (2000, 1)


def test_it_works_in_a_project(make_box, tmp_path):
    (tmp_path / "a.py").write_text("VAT = 19\n")
    backend = SandboxBackend(make_box(project=tmp_path))
    assert f"Work in {tmp_path}." in backend.description
    assert backend.edit("a.py", "19", "21").occurrences == 1
    assert backend.grep("VAT").matches == [{"path": f"{tmp_path}/a.py", "line": 1, "text": "VAT = 21"}]
    assert [each["path"] for each in backend.glob("*.py").matches] == ["a.py"]


def test_grep_keeps_the_usual_paths_where_programs_see_others(make_box):
    backend = SandboxBackend(make_box(backend=backends.require("landlock")))
    backend.write("/workspace/d/a", "needle")
    assert backend.grep("needle").matches == [{"path": "/workspace/d/a", "line": 1, "text": "needle"}]
