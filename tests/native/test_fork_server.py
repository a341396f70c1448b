import json
import os
import re
from pathlib import Path

import pytest
from support.host import (
    alive,
    descendants,
    eventually,
    made_up_secret,
    proc_text,
    run_client,
    running_client,
    status_of,
    unconfined,
)
from support.mocks import SEND, Mock

from stockade import PolicyError


def kill_in_the_jail(client, victim):
    """Gives all the processes that the client had."""
    family = descendants(client.pid)
    # Forks share their parent's command line, so the one to kill is that with the most descendants.
    named = [pid for pid in family if f"jail.{victim}" in proc_text(pid, "cmdline")]
    os.kill(max(named, key=lambda pid: len(descendants(pid))), 9)
    return family


@pytest.mark.parametrize("victim", ["anchor", "shared_fork_server"])
def test_a_killed_jail_closes_its_sandboxes_and_is_replaced(victim):
    code = """
        box = Sandbox()
        print(box.run_code("1").text, flush=True)
        input()
        try:
            box.run_code("1")
        except SandboxClosed as closed:
            print(closed.reason)
        print(Sandbox().run_code("2").text)
    """
    with running_client(code) as client:
        assert client.stdout.readline() == "1\n"
        family = kill_in_the_jail(client, victim)
        assert eventually(lambda: not alive(family))
        assert client.communicate("\n", timeout=60)[0] == "crashed\n2\n"


def test_a_jail_that_breaks_while_idle_leaves_nothing():
    code = """
        Sandbox(backend=NativeBackend(spares=0)).close()
        print("closed", flush=True)
        input()
        print(Sandbox().run_code("2").text)
    """
    with running_client(code) as client:
        assert client.stdout.readline() == "closed\n"
        family = kill_in_the_jail(client, "shared_fork_server")
        assert eventually(lambda: not alive(family))
        assert client.communicate("\n", timeout=60)[0] == "2\n"


def test_a_missing_preload_is_named_and_spoils_nothing(make_box):
    with pytest.raises(PolicyError, match=r"preload.*no_such_module"):
        make_box(preload=["no_such_module"])
    assert make_box().run_code("1").text == "1"


@pytest.mark.parametrize(
    ("name", "source", "said"),
    [
        ("raises", "raise RuntimeError('bad luck')", "bad luck"),
        ("exits", "raise SystemExit(3)", "SystemExit"),
        ("dies", "import os; os._exit(3)", "died"),
        ("shares", "import mmap; kept = mmap.mmap(-1, 4096)", "shared"),
    ],
)
def test_a_preload_that_cannot_be_used_is_an_error(own_venv, name, source, said):
    (own_venv.packages / f"preload_{name}.py").write_text(source)
    code = """
        try:
            Sandbox(preload=[sys.argv[1]])
        except (PolicyError, BackendUnavailable) as error:
            print(error)
    """
    assert said in run_client(code, f"preload_{name}", python=own_venv.python)


def test_a_preloaded_module_runs_confined(own_venv):
    secret, canary = made_up_secret(), own_venv.root / "canary"
    canary.write_text(secret)
    with Mock("tcp") as mock:
        source = (
            f"import os, sys\nsaw = [os.path.exists({str(canary)!r}), 'API_KEY' in os.environ]\n"
            f"argv, sys.argv = sys.argv, ['', *{mock.arguments}, 'hello']\n{SEND}\nsys.argv = argv\n"
        )
        (own_venv.packages / "nosy.py").write_text(source)
        env = {**os.environ, "API_KEY": secret}
        code = "print(Sandbox(preload=['nosy']).run_code('import nosy; nosy.saw').text)"
        assert run_client(code, python=own_venv.python, env=env) == "[False, False]\n"
        assert mock.heard() is None

        assert unconfined(source + "print(saw)", env=env).stdout == "sent\n[True, True]\n"
        assert mock.heard(10) == "hello"


def test_a_venv_under_tmp_works_but_shows_nothing_of_the_project_around_it(own_venv):
    (own_venv.packages / "only_here.py").write_text("answer = 42")
    (own_venv.root / "settings.env").write_text(made_up_secret())
    code = """
        import json
        with Sandbox() as box:
            print(json.dumps({
                "cell": box.run_code("import only_here; only_here.answer").text,
                "command": box.commands.run("python -c 'import only_here; print(only_here.answer, end=str())'").stdout,
                "tmp": box.commands.run("touch /tmp/new").exit_code,
                "site": box.commands.run(["touch", sys.argv[1] + "/planted"]).exit_code,
                "seen": [path for path in sys.argv[2:] if box.files.exists(path)],
            }))
    """
    paths = [own_venv.root / "settings.env", own_venv.source, own_venv.packages / "only_here.py"]
    report = run_client(code, own_venv.packages, *paths, python=own_venv.python, cwd=own_venv.root)
    assert json.loads(report) == {"cell": "42", "command": "42", "tmp": 0, "site": 1, "seen": [str(paths[-1])]}
    assert not (own_venv.packages / "planted").exists()


def test_a_working_folder_inside_what_is_shown_is_hidden(own_venv):
    folder = own_venv.root / "bin/work"
    folder.mkdir()
    (folder / "key").write_text(made_up_secret())
    code = "print(Sandbox().files.exists(sys.argv[1]))"
    assert run_client(code, folder / "key", python=own_venv.python, cwd=folder) == "False\n"
    assert run_client(code, folder / "key", python=own_venv.python, cwd="/") == "True\n"


def test_the_checkout_is_not_visible(box):
    assert os.path.exists(__file__)
    assert not box.files.exists(__file__)


BOTH_WAYS = """
    try:
        with Sandbox() as box:
            print(box.run_code("6 * 7").text, box.commands.run("python -c 'print(42)'").stdout.strip(), end=" ")
            print([box.files.exists(path) for path in sys.argv[1:]])
    except BackendUnavailable as error:
        print(error)
"""


def test_an_interpreter_named_by_a_way_through_another_folder(own_venv):
    assert run_client(BOTH_WAYS, python="../bin/python", cwd=own_venv.source) == "42 42 []\n"


def test_an_interpreter_that_needs_a_library_path_gets_the_libraries_and_nothing_beside_them(own_venv):
    """This copy of Python asks for the C library by a name that only LD_LIBRARY_PATH leads to."""
    python, folder = own_venv.python.with_name("needy"), own_venv.root / "modules"
    python.write_bytes(own_venv.python.read_bytes().replace(b"libc.so.6\0", b"libq.so.6\0"))
    python.chmod(0o755)
    folder.mkdir()
    (folder / "libq.so.6").symlink_to(re.search(r"/\S+/libc\.so\.6", Path("/proc/self/maps").read_text())[0])
    beside = [folder / "libother.so.1.2", folder / "notes.txt"]
    for each in beside:
        each.touch()
    env = {**os.environ, "LD_LIBRARY_PATH": f"{folder}::{os.environ.get('LD_LIBRARY_PATH', '')}"}
    assert run_client(BOTH_WAYS, *beside, python=python, env=env) == "42 42 [True, False]\n"

    env["LD_LIBRARY_PATH"] = env["LD_LIBRARY_PATH"].replace(str(folder), "modules")
    assert "absolute path of that library's folder" in run_client(BOTH_WAYS, python=python, env=env, cwd=own_venv.root)


def test_sandboxes_start_again_after_the_venv_is_made_anew(own_venv):
    code = """
        import shutil
        packages = sys.argv[1]
        print(Sandbox(backend="native").run_code("1").text)
        shutil.copytree(packages, packages + ".new", copy_function=os.link)
        shutil.rmtree(packages)
        os.rename(packages + ".new", packages)
        with open(packages + "/added_later.py", "w") as file:
            file.write("VALUE = 2")
        os.chmod(packages + "/added_later.py", 0o644)
        for _ in range(4):  # more than there were spares
            print(Sandbox(backend="native").run_code("import added_later; added_later.VALUE").text)
    """
    assert run_client(code, own_venv.packages, python=own_venv.python).split() == ["1", "2", "2", "2", "2"]


def test_more_libraries_on_the_path_than_the_caller_may_open_files(own_venv):
    (folder := own_venv.root / "many").mkdir()
    for number in range(300):
        (folder / f"lib{number}.so").touch()
    limited = """
    import resource
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))"""
    env = {**os.environ, "LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}"}
    assert run_client(limited + BOTH_WAYS, folder / "lib299.so", env=env) == "42 42 [True]\n"


@pytest.mark.parametrize("step", ["anchor.start", "view.describe"])
def test_a_jail_that_fails_to_load_leaves_no_sandbox_and_no_open_file(step):
    code = f"""
        import gc, os, time
        from stockade.backends.shared import anchor, view
        from support.host import open_paths

        def fail(*_):
            raise OSError(5, "made up")

        def left():
            gc.collect()
            files = open_paths()
            return [each for each in gc.get_objects() if type(each) is Sandbox], [f for f in files if "memfd" in f]

        {step} = fail
        try:
            Sandbox(backend="native")
        except BackendUnavailable as error:
            print("made up" in str(error))
        deadline = time.monotonic() + 20
        while any(left()) and time.monotonic() < deadline:
            time.sleep(0.05)
        print(*left())
    """
    assert run_client(code, cwd=Path(__file__).parents[1]) == "True\n[] []\n"


def test_the_zygotes_warm_up_leaves_it_no_descriptor():
    code = """
        from stockade.cli.launch import _ForScripts
        with (_ForScripts if sys.argv[1] == "cold" else Sandbox)(backend=NativeBackend(spares=0)) as box:
            print(box.run_script("print(1)").stdout, end="", flush=True)
            input()
    """
    if os.geteuid():
        pytest.skip("only root can list the descriptors of a process that is not dumpable")
    counts = []
    for kind in ("cold", "warm"):
        with running_client(code, kind) as client:
            assert client.stdout.readline() == "1\n"
            (zygote,) = (pid for pid in descendants(client.pid) if status_of(pid)["NSpid"][-2:] == [str(pid), "1"])
            counts.append(len(os.listdir(f"/proc/{zygote}/fd")))
    assert counts[0] == counts[1]


def test_a_fork_that_has_faulted_in_the_footprint_copies_few_pages_as_it_works():
    code = """
        import os, resource
        from stockade.guest.footprint import Footprint

        block = bytearray(b"x" * 4096 * 1000)

        def work():
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            block[::4096] = b"y" * 1000
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

        footprint = Footprint(work)
        for is_readied in (False, True):
            if os.fork() == 0:
                if is_readied:
                    footprint.fault_in_until_readable(os.pipe()[0], wait=0)
                print(block.count(b"y"), work() > 500, flush=True)
                os._exit(0)
            os.wait()
    """
    assert run_client(code).split() == ["0", "True", "0", "False"]
