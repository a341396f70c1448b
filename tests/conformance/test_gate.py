"""What the gate needs of every backend: the rules that hold while code runs, the log of real work, and packages."""

import importlib.util
import json
import subprocess
import sys

import pytest
from gate.distributions import index_pages, source_only, wheel, write_index
from gate.logs import records_of
from gate.web import Resolver, Site
from support.guests import IS_READ_ONLY
from support.host import eventually, made_up_secret

from stockade import ApprovalDenied, AuditLog, Decision, PolicyError, PolicyViolation

VERBS = ["run_code", "run_script"]


@pytest.mark.parametrize("verb", VERBS)
@pytest.mark.parametrize(
    ("statement", "refused"),
    [
        ("import pygments", "pygments"),
        ("import json, pygments.lexers as lexers", "pygments"),
        ("from pygments import lexers", "pygments"),
        ("def later():\n    import pygments", "pygments"),
        ("import subprocess", "subprocess"),
        ("from urllib import request", "urllib.request"),
    ],
)
def test_a_module_is_refused_before_anything_runs(make_box, verb, statement, refused):
    box = make_box(modules=["traitlets"])
    with pytest.raises(PolicyViolation, match=f"`modules`.*`{refused}`.*traitlets") as caught:
        getattr(box, verb)(f"open('ran', 'w').close()\n{statement}")
    assert (caught.value.rule, box.files.exists("ran")) == ("modules", False)


@pytest.mark.parametrize("verb", VERBS)
@pytest.mark.parametrize("code", ["__import__(name)", "exec('import ' + name)", "exec('import ' + name, {})"])
def test_a_module_is_refused_again_while_the_code_runs(make_box, verb, code):
    box = make_box(modules=["traitlets"])
    run = getattr(box, verb)(f"name = 'stnemgyp'[::-1]\n{code}")
    assert (run.error.name, [(each.rule, each.target) for each in run.denials]) == (
        "ImportError",
        [("modules", "pygments")],
    )
    assert "traitlets" in run.error.value
    assert records_of(box, "outcome", id=run.id)[0].body["denials"][0]["target"] == "pygments"
    assert getattr(box, verb)(f"name = 'traitlets'\n{code}").error is None


def test_the_rules_outlast_a_restart_and_cover_the_agents_own_modules(make_box):
    box = make_box(modules=["helper"], commands=[])
    box.files.write("helper.py", "import os\ndef load(): import pygments\ndef spawn(): os.system('true')")
    box.restart()
    runs = [box.run_code(f"import helper; helper.{function}()") for function in ("load", "spawn")]
    assert [[each.rule for each in run.denials] for run in runs] == [["modules"], ["commands"]]


@pytest.mark.parametrize("verb", VERBS)
def test_a_librarys_own_imports_are_unaffected(make_box, verb):
    code = "from pygments.lexers import get_lexer_by_name\nprint(get_lexer_by_name('rust').name)\nimport asyncio, uuid"
    run = getattr(make_box(modules=["pygments"], commands=[]), verb)(code)
    assert (run.stdout, run.error, run.denials) == ("Rust\n", None, [])


def test_an_empty_list_of_modules_leaves_the_harmless_ones(make_box):
    box = make_box(modules=[])
    assert box.run_code("import json, math; json.dumps(math.floor(2.5))").text == "'2'"
    with pytest.raises(PolicyViolation, match="harmless standard library"):
        box.run_code("import traitlets")


NOT_ONLY_ECHO = [
    "rm canary",
    "echo; rm canary",
    "echo && rm canary",
    "echo | rm canary",
    "echo & rm canary",
    "echo\nrm canary",
    "echo $(rm canary)",
    'echo "`rm canary`"',
    "echo <(rm canary)",
    "echo <<END\n$(rm canary)\nEND",
    "echo ${x:-$(rm canary)}",
    "(rm canary)",
    "if echo; then rm canary; fi",
    "echo() { rm canary; }; echo",
    "x=rm; $x canary",
    "r''m canary",
    "env rm canary",
    "bash -c 'rm canary'",
    "./echo canary",
    "PATH=. echo canary",
    "> canary",
    "echo 'unclosed; rm canary",
    ["rm", "canary"],
    ["sh", "-c", "rm canary"],
]


def test_a_command_is_judged_whole(make_box):
    box = make_box(commands=["echo", "wc"])
    box.files.write("canary", "alive")
    for command in NOT_ONLY_ECHO:
        for call in (box.commands.run, box.commands.start):
            with pytest.raises(PolicyViolation, match=r"`commands`.*Allowed: echo, wc") as caught:
                call(command)
            assert caught.value.rule == "commands"
    assert box.files.read_text("canary") == "alive"
    assert box.commands.run("echo 'a; rm canary' | wc -w").stdout == "3\n"
    assert box.commands.run(["echo", "$(rm canary)"]).stdout == "$(rm canary)\n"


@pytest.mark.parametrize("cell", ["!rm canary", "x = !rm canary", "%%bash\nrm canary", "%sx rm canary"])
def test_a_shell_escape_is_a_command(make_box, cell):
    box = make_box(commands=["echo"])
    box.files.write("canary", "")
    with pytest.raises(PolicyViolation, match="`commands`"):
        box.run_code(cell)
    assert (box.files.exists("canary"), box.run_code("!echo hi").stdout) == (True, "hi\n")


SPAWNING = [
    "subprocess.run([name, 'made'])",
    "subprocess.run(f'echo; {name} made', shell=True)",
    "os.system(name + ' made')",
    "os.popen(name + ' made').read()",
    "os.waitpid(os.posix_spawnp(name, [name, 'made'], os.environ), 0)",
]


@pytest.mark.parametrize("verb", VERBS)
@pytest.mark.parametrize("code", SPAWNING)
def test_a_command_is_refused_again_while_the_code_runs(make_box, verb, code):
    box = make_box(commands=["echo", "mkdir"])
    run = getattr(box, verb)(f"import os, subprocess; name = 'hcuot'[::-1]\n{code}")
    assert [(each.rule, each.target) for each in run.denials] == [("commands", "touch")]
    assert (run.outcome, "echo, mkdir" in str(run), box.files.exists("made")) == ("error", True, False)
    getattr(box, verb)(f"import os, subprocess; name = 'ridkm'[::-1]\n{code}")
    assert box.files.exists("made")


@pytest.mark.needs("paths")
def test_paths_hold_where_the_guardrails_are_off(make_box, weaker):
    box = make_box(paths=["data"], review="log")
    run = box.commands.run("touch data/inside; touch outside; mkdir other; mv data moved; chmod 777 .; touch outside")
    assert ("Permission denied" if "no_read_only_mounts" in weaker else "Read-only") in run.stderr
    assert [each.path for each in box.files.list(recursive=True)] == ["data", "data/inside"]


def test_flagged_code_waits_for_a_person_and_the_log_names_them(make_box):
    answers = [Decision(False, by="grace"), Decision(True, by="linus")]
    box = make_box(approver=lambda request: answers.pop(0))
    box.files.write("canary", "")
    code = "from os import remove as r; r('canary')"
    with pytest.raises(ApprovalDenied):
        box.run_code(code)
    assert box.files.exists("canary")
    assert box.run_code(code).findings
    assert not box.files.exists("canary")
    decisions = [(each.decided_by, each.body["decision"]["allow"]) for each in records_of(box, "code")]
    assert decisions == [("grace", False), ("linus", True)]


def test_real_work_is_logged_with_how_it_ended(make_box, backend):
    box = make_box(metadata={"agent": "ada"})
    runs = [
        box.run_code("print('out'); 6 * 7"),
        box.run_script("1 / 0"),
        box.commands.run("echo warn >&2; touch made; exit 3"),
        box.commands.run("sleep 9", timeout=0.1),
        box.commands.start("sleep 9").kill(),
    ]
    box.close()
    cell, script, command, late, killed = (records_of(box, "outcome", id=run.id)[0].body for run in runs)
    assert (cell["outcome"], cell["stdout"], cell["results"]) == ("ok", "out\n", "42")
    assert "ZeroDivisionError" in script["error"]
    assert (command["exit_code"], command["stderr"], command["changed_files"][0]["path"]) == (3, "warn\n", "made")
    assert (late["outcome"], killed["exit_code"]) == ("timeout", 137)
    start, *_, end = records_of(box)
    name = getattr(backend, "name", backend)
    assert (start.body["backend"], start.body["metadata"], end.kind) == (name, {"agent": "ada"}, "closed")
    assert AuditLog().verify(end.hash).ok


def test_a_sandbox_that_ends_by_itself_is_logged_with_the_reason(make_box):
    box = make_box(lifetime=0.1)
    assert [each.body["reason"] for each in eventually(lambda: records_of(box, "closed"))] == ["lifetime"]


def test_a_secret_that_the_code_prints_is_masked_in_the_log_only(make_box):
    secret = made_up_secret()
    box = make_box(env={"TOKEN": secret})
    assert box.commands.run("echo $TOKEN; echo $TOKEN >&2; touch $TOKEN").stdout == f"{secret}\n"
    assert box.run_code("import os; display(os.environ['TOKEN']); raise KeyError(os.environ['TOKEN'])").error
    assert secret not in json.dumps([each.to_dict() for each in records_of(box)])


def test_the_guest_cannot_see_the_log(box, weaker):
    assert box.commands.run(["head", "-c1", AuditLog().path]).exit_code == 1
    assert "host_paths_exist" in weaker or box.commands.run(["test", "-e", AuditLog().path]).exit_code == 1


@pytest.fixture
def index(monkeypatch):
    Resolver(monkeypatch)
    with Site(pages=index_pages(wheel("made_up_wheel"))) as site:
        site.install = f"pip install --retries 0 --index-url {site.url}/simple made-up-wheel"
        yield site


@pytest.mark.parametrize("prefix", ["", "%"], ids=["command", "magic"])
def test_pip_install_works_inside_and_dies_with_the_sandbox(make_box, index, prefix):
    box = make_box(allowed_domains=[index.target])
    assert box.run_code("import made_up_wheel").error.name == "ModuleNotFoundError"
    run = box.run_code(prefix + index.install) if prefix else box.commands.run(index.install)
    assert "Successfully installed" in run.stdout, run
    assert box.run_code("import made_up_wheel; made_up_wheel.ANSWER").text == "42"
    assert box.run_script("import made_up_wheel; made_up_wheel.main()").stdout == "42\n"
    assert box.commands.run("made_up_wheel").stdout == "42\n"
    box.close()
    assert make_box(allowed_domains=[index.target]).run_code("import made_up_wheel").error.name == "ModuleNotFoundError"
    importlib.invalidate_caches()
    assert importlib.util.find_spec("made_up_wheel") is None


def test_pip_install_needs_its_index_allowed(box, index):
    run = box.commands.run(index.install, env={"no_proxy": "", "NO_PROXY": ""})  # the mock is on loopback
    assert (run.outcome, [each.target for each in run.denials], index.connections) == ("error", [index.target], 0)


PACKAGES = ["six", "made-up-member"]


@pytest.fixture(scope="session")
def own_index(tmp_path_factory):
    """uv looks here first and stops at a hit, so the ordinary index is never asked for a made-up name."""
    folder = tmp_path_factory.mktemp("index")
    write_index(folder, wheel("made_up_member"), source_only("made_up_source", folder / "built"))
    return folder


@pytest.mark.index
@pytest.mark.needs("packages")
class TestPackageSets:
    """All share one build, for which IPython and pip come from the ordinary package index."""

    @pytest.fixture(autouse=True)
    def _use_own_index(self, own_index, monkeypatch):
        monkeypatch.setenv("UV_INDEX", (own_index / "simple").as_uri())

    def test_a_set_replaces_the_hosts_packages(self, make_box, weaker):
        box = make_box(packages=PACKAGES)
        assert box.run_code("import six, made_up_member; made_up_member.ANSWER").text == "42"
        assert box.commands.run("made_up_member; python -c 'import six, made_up_member'").stdout == "42\n"
        for run in (
            box.run_code("import pytest"),
            box.run_script("import pytest"),
            box.commands.run("python -m pytest"),
        ):
            assert "No module named" in str(run)
        assert box.commands.run(["cat", pytest.__file__]).exit_code == 1
        assert "host_paths_exist" in weaker or not box.files.exists(pytest.__file__)
        assert make_box().run_code("import made_up_member").error.name == "ModuleNotFoundError"

    def test_extra_packages_join_the_set_and_may_be_imported(self, make_box):
        box = make_box(packages=["six"], extra_packages=[each for each in PACKAGES if each != "six"], modules=["six"])
        assert box.run_code("import six, made_up_member; made_up_member.ANSWER").text == "42"

    def test_a_set_is_read_only(self, make_box, weaker):
        box = make_box(packages=PACKAGES)
        for path in ("m.__file__", "m.__file__ + '.new'"):
            assert box.run_code(f"import made_up_member as m; open({path}, 'a')").error.name in (
                "OSError",
                "PermissionError",
            )
        assert "no_read_only_mounts" in weaker or box.run_code(IS_READ_ONLY + "is_read_only(m.__file__)").text == "True"

    def test_a_set_is_built_once(self, make_box, monkeypatch):
        make_box(packages=PACKAGES)
        monkeypatch.setenv("UV_OFFLINE", "not a value that uv would start with")
        assert make_box(packages=PACKAGES[::-1]).run_code("import made_up_member").error is None
        with pytest.raises(PolicyError, match="packages"):
            make_box(packages=["made-up-member"])

    def test_pip_installs_beside_a_set_and_leaves_it_alone(self, make_box, request):
        make_box(packages=PACKAGES)
        index = request.getfixturevalue("index")
        box = make_box(packages=PACKAGES, allowed_domains=[index.target])
        run = box.commands.run(index.install)
        assert box.run_code("import made_up_wheel, made_up_member").error is None, run
        assert make_box(packages=PACKAGES).run_code("import made_up_wheel").error.name == "ModuleNotFoundError"

    def test_a_package_with_no_wheel_is_refused_and_its_code_never_runs(self, make_box, own_index, tmp_path):
        marker = own_index / "built"
        marker.unlink(missing_ok=True)
        with pytest.raises(PolicyError, match=r"(?s)made-up-source.*usable wheels"):
            make_box(packages=["made-up-source"])
        assert not marker.exists()
        control = ["pip", "install", "--no-cache", "--offline", "--python", sys.executable, "--target", tmp_path]
        subprocess.run([sys.executable, "-m", "uv", *control, "made-up-source"], capture_output=True, check=False)
        assert marker.exists()
