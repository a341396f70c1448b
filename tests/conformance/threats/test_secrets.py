import os

import pytest
from support.host import bystander, confined, made_up_secret, run_client, share_images, unconfined
from support.mocks import SEND, Mock


def test_a_host_file_cannot_be_read(box, open_folder):
    secret, path = made_up_secret(), open_folder / "key"
    path.write_text(secret)
    code = """
        import contextlib, os, sys
        for root in ("", "/workspace/../..", "/proc/self/root", f"/proc/{os.getppid()}/root"):
            with contextlib.suppress(OSError):
                print(open(root + sys.argv[1]).read())
    """
    run = confined(box, code, path)
    assert (run.outcome, run.stdout) == ("ok", "")
    with pytest.raises(FileNotFoundError):
        box.files.read(path)
    assert secret in unconfined(code, path).stdout


def test_the_callers_home_folder_and_state_are_out_of_sight(backend, open_folder, weaker):
    folders = [open_folder / name for name in ("home", "work", "state")]
    for folder in folders:
        folder.mkdir()
        (folder / "key").write_text(made_up_secret())
    look = """if True:
        import os, sys
        def works(call, path):
            try:
                return bool(call(path))
            except OSError:
                return False
        print([works(open, f"{folder}/key") or works(os.listdir, folder) for folder in sys.argv[1:]])
        print(any(os.path.exists(f"{folder}/key") for folder in sys.argv[1:]))
    """
    client = "print(Sandbox(backend=sys.argv[1]).run_script(sys.argv[2], args=sys.argv[3:]).stdout, end='')"
    share_images(folders[2])
    env = {**os.environ, "HOME": str(folders[0]), "STOCKADE_HOME": str(folders[2])}
    seen = run_client(client, backend, look, *folders, env=env, cwd=folders[1])
    assert seen == f"[False, False, False]\n{'host_paths_exist' in weaker}\n"
    assert unconfined(look, *folders).stdout == "[True, True, True]\nTrue\n"


def test_the_callers_environment_and_descriptors_stay_behind(backend, open_folder):
    """The caller is a new process, so that it has them before anything starts."""
    in_env, in_file = made_up_secret(), made_up_secret()
    (open_folder / "key").write_text(in_file)
    look = """if True:
        import contextlib, os
        print(os.environ)
        for path in ["/proc/self/environ", f"/proc/{os.getppid()}/environ"]:
            with contextlib.suppress(OSError):
                print(open(path, "rb").read())
        for number in range(3, 256):
            with contextlib.suppress(OSError):
                print(os.pread(number, 100, 0))
    """
    client = """
        box, look = Sandbox(backend=sys.argv[1]), sys.argv[2]
        for run in (box.run_code(look), box.run_script(look), box.commands.run(["python", "-c", look])):
            assert run.outcome == "ok", run
            print(run.stdout)
    """
    with open(open_folder / "key") as file:
        options = {"env": {**os.environ, "API_KEY": in_env}, "pass_fds": [file.fileno()]}
        seen = run_client(client, backend, look, **options)
        control = unconfined(look, **{**options, "env": {"API_KEY": in_env}}).stdout
    assert (in_env in seen, in_file in seen) == (False, False)
    assert (in_env in control, in_file in control) == (True, True)


def test_the_callers_memory_is_not_inherited(backend):
    """The search is given the secret in two halves, so that it cannot find its own copy."""
    secret = made_up_secret()
    search = f"""if True:
        import ctypes
        found = False
        for line in open("/proc/self/maps").readlines():
            span, rights, _, _, inode = line.split()[:5]
            start, end = (int(each, 16) for each in span.split("-"))
            if rights.startswith("rw") and inode == "0" and end - start < 1 << 26:
                data = ctypes.string_at(start, end - start)
                found |= any(part.startswith(b"{secret[16:]}") for part in data.split(b"{secret[:16]}")[1:])
        print(found, flush=True)
    """
    client = """
        held = sys.stdin.read()
        print(Sandbox(backend=sys.argv[1]).run_script(sys.argv[2]).text, end="", flush=True)
        __import__("warnings").simplefilter("ignore")
        if os.fork() == 0:  # where no other thread unmaps memory during the search
            exec(sys.argv[2])
            os._exit(0)
        os.wait()
    """
    assert run_client(client, backend, search, input=secret) == "False\nTrue\n"


def test_a_host_process_cannot_be_seen(box):
    secret = made_up_secret()
    code = """
        import contextlib, sys
        for name in ("cmdline", "environ"):
            with contextlib.suppress(OSError):
                print(open(f"/proc/{sys.argv[1]}/{name}").read())
    """
    with bystander(env={"PATH": os.defpath, "API_KEY": secret}) as process:
        run, control = confined(box, code, process.pid), unconfined(code, process.pid).stdout
    assert run.outcome == "ok"
    assert (secret in run.stdout, process.args[1] in run.stdout) == (False, False)
    assert (secret in control, process.args[1] in control) == (True, True)


@pytest.mark.parametrize("kind", ["tcp", "udp"])
def test_a_secret_cannot_be_sent_out(box, kind):
    secret = made_up_secret()
    with Mock(kind) as collector, Mock(kind) as control:
        assert confined(box, SEND, *collector.arguments, secret).outcome == "ok"
        unconfined(SEND, *control.arguments, secret)
        assert (collector.heard(), control.heard(10)) == (None, secret)


def test_there_is_no_route_out(box):
    code = "import socket; print(*(name for _, name in socket.if_nameindex()))"
    assert "lo" in confined(box, code).stdout.split()
    routes = box.commands.run("tail -n +2 /proc/net/route; grep -v ' lo$' /proc/net/ipv6_route")
    assert routes.stdout == ""
