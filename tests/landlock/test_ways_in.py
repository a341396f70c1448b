"""What is built on a sandbox, where its folders lie elsewhere than requests say."""

import json
import os
import subprocess
import sys

import pytest
from e2b_code_interpreter import Sandbox as SdkSandbox
from support import backends
from support.host import run_client
from support.mcp_hosts import over_stdio, said
from support.projects import git, kinds, repository, sh, write
from support.served import serving

from stockade.agents.toolbox import Toolbox

NO_NAMESPACES = """
    import errno, pyseccomp
    refusal = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    refusal.add_rule(pyseccomp.ERRNO(errno.EPERM), "unshare")
    refusal.load()
    sys.stderr = sys.stdout
"""


@pytest.fixture
def backend():
    return backends.require("landlock")


@pytest.fixture
def command(backend, tmp_path):
    def run(verb, *words, stdin=""):
        whole = [sys.executable, "-m", "stockade", verb, "--backend", backend, *words]
        done = subprocess.run(whole, input=stdin, cwd=tmp_path, capture_output=True, text=True, start_new_session=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_auto_takes_it_last_with_one_warning(backend):
    code = f"""{NO_NAMESPACES}
    for memory in ("200m", "300m"):
        with Sandbox(memory=memory) as box:
            print(box.info().backend, box.run_code("6 * 7").text, bool(box.info().weaknesses))
    """
    warning, *results = run_client(code).splitlines()
    assert ("weaker" in warning, results) == (True, ["landlock 42 True"] * 2)


def test_the_server_takes_it_only_where_a_template_names_it(backend, tmp_path):
    write(tmp_path, {"serve.toml": "[templates.usual]\n[templates.named]\nbackend = 'landlock'\n"})
    code = f"""{NO_NAMESPACES}
    from stockade.server import config
    for template in config.load(sys.argv[1]).templates.values():
        try:
            print(Sandbox(backend=template.backend).info().backend)
        except BackendUnavailable as error:
            print("cannot isolate" in str(error))
    """
    assert run_client(code, tmp_path / "serve.toml") == "True\nlandlock\n"


def test_the_sdk_works_with_a_template_that_names_it(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    template = f"[templates.weaker]\nbackend = '{backend}'\nstrict_limits = false\n"
    with serving(tmp_path, template, "--drain=0") as served, SdkSandbox.create("weaker", **served.sdk) as box:
        box.files.write("n", "6")
        assert box.run_code("int(open('n').read()) * 7").text == "42"
        box.run_code("n=$(cat ~/n)", language="bash")
        assert box.run_code("echo $n", language="bash").logs.stdout == ["6\n"]
        assert box.commands.run("cat n").stdout == "6"


def test_a_program_that_names_the_usual_path_is_told_the_real_one(box):
    name = os.urandom(8).hex()
    box.files.write(name, "")
    for run in (box.run_code(f"open('/workspace/{name}')"), box.commands.run(f"cat /workspace/{name}")):
        assert f"{box.info().workspace}/{name}" in run.denials[0].message
    assert box.commands.run("cat missing $PWD/missing ~/missing").denials == []


def test_tools_take_either_path(box):
    tools = Toolbox(box)
    tools.call("write_file", {"path": "/workspace/d/a.txt", "content": "needle\n"})
    for folder in ("d", "/workspace/d", f"{box.info().workspace}/d"):
        assert tools.call("search_files", {"pattern": "needle", "path": folder}).text.endswith("d/a.txt:1:needle")
        assert "needle" in tools.call("read_file", {"path": f"{folder}/a.txt"}).text
        assert "needle" in tools.call("run_command", {"command": "cat a.txt", "cwd": folder}).text


def test_a_projects_environment_runs_the_copy_and_is_no_change(make_box, tmp_path):
    project = repository(tmp_path / "shop", {"src/shop.py": "WHO = 'host'\n", "bin/tracked": f"{tmp_path}/shop\n"})
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project / ".venv"], check=True)
    (packages,) = project.glob(".venv/lib/*/site-packages")
    write(packages, {"__editable__.shop.pth": f"{project}/src\n"})
    write(project, {".venv/bin/shop": f"#!{project}/.venv/bin/python\nimport shop; print(shop.WHO)\n"})
    (project / ".venv/bin/shop").chmod(0o755)
    box = make_box(project=project)
    before = sh(box, "git status --short")
    assert (sh(box, "shop; git diff --stat"), kinds(box.changes())) == ("host", {})
    box.files.write("src/shop.py", "WHO = 'copy'\n")
    with box.snapshot() as snapshot:
        box.rollback(snapshot)
    assert sh(box, "shop; . .venv/bin/activate; python -c 'import shop; print(shop.WHO)'") == "copy\ncopy"
    assert (before, kinds(box.changes())) == ("?? .venv/", {"src/shop.py": "modified"})


def test_a_linked_worktree_can_commit(make_box, tmp_path):
    main, linked = repository(tmp_path / "main"), tmp_path / "linked"
    git(main, "worktree", "add", "-q", linked)
    box = make_box(project=linked)
    assert sh(box, "git status --short; git worktree prune -n") == ""
    tip = sh(box, "echo 2 > app.py; git commit -qam Second; git rev-parse HEAD")
    changes = box.changes()
    assert kinds(changes) == {"app.py": "modified"}
    changes.apply()
    assert git(main, "rev-parse", f"stockade/{changes.id}") == tip
    assert str(main) in git(linked, "rev-parse", "--git-dir")


def test_a_venv_made_inside_outlasts_a_rollback(make_box):
    box = make_box(timeout=120)
    sh(box, "python -m venv env")
    with box.snapshot() as snapshot:
        box.rollback(snapshot)
    assert f"from {box.info().workspace}/env/" in sh(box, "env/bin/pip --version")


def test_run_saves_outputs_and_goes_on_from_a_snapshot(command, tmp_path):
    script = "import sys, helper; x = input(); open('out', 'w').write(x + open(__file__).read(6))"
    write(tmp_path, {"job/main.py": script, "job/helper.py": ""})
    command("run", "--upload", "job", "--output", "first", "job/main.py", stdin="a\n")
    command("run", "--upload", "job", "--output", "second", "--save", "landlock-run", "job/main.py", stdin="b\n")
    assert [(tmp_path / each / "out").read_text() for each in ("first", "second")] == ["aimport", "bimport"]
    assert command("run", "--snapshot", "landlock-run", "-c", "print(x, input())", stdin="c\n") == "b c\n"


def test_exec_shell_and_batch(command, tmp_path):
    repository(tmp_path / "shop")
    assert command("exec", "--project", "shop", "--", "python", "app.py") == "1\n"
    assert "42" in command("shell", stdin="6 * 7\n")
    write(tmp_path, {"jobs.jsonl": json.dumps({"id": "a", "code": "print(input())", "stdin": "said"}) + "\n"})
    command("batch", "jobs.jsonl", "--output", "results.jsonl")
    assert '"said\\n"' in (tmp_path / "results.jsonl").read_text()


async def test_mcp(backend):
    async with over_stdio("--backend", backend) as client:
        await client.call_tool("write_file", {"path": "/workspace/n", "content": "6"})
        assert await said(client, "run_code", code="int(open('n').read()) * 7") == "42"
