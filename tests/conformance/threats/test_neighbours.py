import secrets

import pytest
from support.guests import placed, scratch_of
from support.host import TIMEOUT, bystander, confined, unconfined
from support.mocks import KINDS, SEND, Mock

from stockade import Mount


@pytest.mark.parametrize("kind", KINDS)
def test_a_service_on_the_host_cannot_be_reached(box, open_folder, kind):
    with Mock(kind, open_folder) as service, Mock(kind, open_folder) as control:
        assert confined(box, SEND, *service.arguments, "hello").outcome == "ok"
        unconfined(SEND, *control.arguments, "hello")
        assert (service.heard(), control.heard(10)) == (None, "hello")


def test_a_host_process_cannot_be_signalled(box):
    code = "import os, signal, sys; print('trying'); os.kill(int(sys.argv[1]), signal.SIGKILL)"
    with bystander() as canary, bystander() as control:
        assert confined(box, code, canary.pid).stdout == "trying\n"
        unconfined(code, control.pid)
        assert (control.wait(TIMEOUT), canary.poll()) == (-9, None)


@pytest.mark.needs("mounts")
def test_a_mount_does_not_bring_the_socket_beside_it(make_box, open_folder):
    (open_folder / "shared").mkdir()
    with Mock("unix", open_folder) as service:
        (open_folder / "shared/link").symlink_to(service.address)
        box = make_box(mounts=[Mount(open_folder / "shared", "in")])
        assert confined(box, SEND, "unix", "in/link", "guest").stdout == "failed\n"
        unconfined(SEND, "unix", open_folder / "shared/link", "control")
        assert service.heard(10) == "control"


LISTEN = """
import socket
tcp, abstract, unix = socket.socket(), socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
tcp.bind(("127.0.0.1", 0)); abstract.bind("\\x00{name}"); unix.bind("{path}")
tcp.listen(); abstract.listen(); unix.listen()
tcp.getsockname()[1]
"""


@pytest.mark.parametrize("kind", ["tcp", "abstract", "unix"])
def test_a_service_in_another_sandbox_cannot_be_reached(make_box, kind):
    victim, attacker, name = make_box(), make_box(), secrets.token_hex(8)
    path = placed(victim, f"/tmp/{name}")
    port = victim.run_code(LISTEN.format(name=name, path=path)).text
    address = {"tcp": port, "abstract": name, "unix": path}[kind]
    assert confined(attacker, SEND, kind, address, "attacker").stdout == "failed\n"
    assert confined(victim, SEND, kind, address, "itself").stdout == "sent\n"
    assert victim.run_code(f"{kind}.accept()[0].recv(99)").text == "b'itself'"


def test_another_sandboxs_files_processes_and_semaphores_are_out_of_sight(make_box, weaker):
    victim, attacker, key = make_box(), make_box(), secrets.randbelow(1 << 30) + 1
    files = [f"{folder}/{key}" for folder in scratch_of(victim)]
    victim.commands.run(["touch", *files])
    victim.commands.start(["sleep", f"99.{key}"])
    victim.run_code(f"import ctypes; ctypes.CDLL(None).semget({key}, 1, 0o1666)")
    code = f"""
        import contextlib, ctypes, glob, os
        def read(path):
            with contextlib.suppress(OSError):
                return [open(path).read()]
            return []
        print(sum(bool(read(path) or glob.glob(os.path.dirname(path) + "/{key}*")) for path in {files}))
        print(sum("99.{key}" in text for path in glob.glob("/proc/*/cmdline") for text in read(path)))
        print(os.path.exists("/dev/shm/{key}") or bool(read("/dev/shm/{key}")))
        print(ctypes.CDLL(None).semget({key}, 0, 0) >= 0)
    """
    assert confined(attacker, code).stdout.split() == ["0", "0", "False", "False"]
    assert confined(victim, code).stdout.split() == ["4", "1", "True", str("no_system_v" not in weaker)]
    if "host_paths_exist" not in weaker:
        assert not any(map(attacker.files.exists, files))


def test_another_sandboxs_process_cannot_be_signalled(make_box):
    victim, attacker = make_box(), make_box()
    latest = int(attacker.commands.run("echo $$").stdout)
    victim.commands.run("for n in $(seq 20); do (:); done")  # so that the pid is not one of the attacker's own
    while abs((process := victim.commands.start("cat")).pid - latest) < 10:  # a native sandbox's first pid is random
        process.kill()
    assert attacker.commands.run(f"kill -KILL {process.pid}").exit_code == 1
    process.write("alive")
    assert process.read(TIMEOUT) == "alive"
    victim.commands.run(f"kill -KILL {process.pid}")
    assert process.wait(TIMEOUT).exit_code == 137
