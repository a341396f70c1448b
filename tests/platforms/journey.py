"""A user's first hour, on whichever system runs this. It needs no pytest, whose fixtures here assume Linux.

python tests/platforms/journey.py [--no-engine | STEP...]

It leaves an image and audit records in STOCKADE_HOME.
"""

import contextlib
import http.server
import importlib
import json
import os
import signal
import ssl
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import urllib.request
from pathlib import Path

import stockade
from stockade import AuditLog, BackendUnavailable, Sandbox, Secret, Snapshot, run_many

IS_WINDOWS = os.environ.get("IMITATE", sys.platform) == "win32"
COMMAND = [sys.executable, "-m", "stockade"]
EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
EVERY_BYTE = bytes(range(256)) + b"\r\n\x1a\n"
DIRECTLY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def cli(*words, status=0, stdin=b"", **env):
    done = subprocess.run([*COMMAND, *words], input=stdin, capture_output=True, env=os.environ | env, timeout=900)
    assert done.returncode == status and b"Traceback" not in done.stderr, done.stdout[-3000:] + done.stderr[-1000:]
    return done


def no_engine_every_command_loads():
    for name in stockade.__all__:
        getattr(stockade, name)
    for module in ("server.running", "mcp_server.server", "backends.docker.instance", "backends.images.building"):
        importlib.import_module(f"stockade.{module}")
    for command in ("run", "shell", "exec", "batch", "mcp", "serve", "doctor", "bench", "audit", "ps", "check"):
        cli(command, "--help")
    for group in ("image", "snapshots", "changes", "keys"):
        json.loads(cli(group, "list", "--json").stdout)


def no_engine_the_refusal_says_what_to_start():
    absent = {"DOCKER_HOST": "unix:///absent.sock", "STOCKADE_BACKEND": "auto"}
    if sys.platform == "win32":
        absent["DOCKER_HOST"] = "npipe:////./pipe/stockade-absent"
    if os.environ.get("IMITATE", sys.platform) != "linux":
        assert b"Docker Desktop" in cli("run", "-c", "1", status=125, **absent).stderr
        assert b"Docker Desktop" in cli("doctor", status=1, **absent).stdout


def the_demo():
    done = subprocess.run([sys.executable, EXAMPLES / "analyse_csv.py"], capture_output=True, timeout=1800)
    assert (done.returncode, b"Best region: South" in done.stdout) == (0, True), done
    assert Path("output/revenue.png").read_bytes().startswith(b"\x89PNG")


def files_and_signals():
    Path("in/é").mkdir(parents=True)
    Path("in/é/bytes").write_bytes(EVERY_BYTE)
    with Sandbox() as box:
        box.files.upload("in", "in")
        assert box.files.read("in/é/bytes") == EVERY_BYTE
        box.files.download("in", "out")
        assert Path("out/é/bytes").read_bytes() == EVERY_BYTE
        assert len(box.run_code("print('x' * 500_000)").stdout) == 500_001
        for name in ("SIGKILL", "SIGBUS", "SIGUSR1"):
            assert name in box.run_code(f"import os, signal; os.kill(os.getpid(), signal.{name})").error.value
        process = box.commands.start("sleep 60")
        name = "SIGABRT" if sys.platform == "win32" else "SIGUSR1"  # numbered otherwise than on Linux
        process.send_signal(getattr(signal, name))
        assert name in process.wait().error.value
    assert AuditLog().verify().problem is None


def snapshots():
    with Sandbox() as box:
        box.files.write("bytes", EVERY_BYTE)
        for number in (1, 2):
            box.run_code(f"x = {number}")
            box.snapshot().save("journey")
            loaded = Snapshot.load("journey")  # still open when it is replaced, and removed
        box.pause()
        assert box.run_code("x").text == "2"
    Snapshot.remove("journey")
    with Sandbox(snapshot=loaded) as child:
        assert (child.run_code("x").text, child.files.read("bytes")) == ("2", EVERY_BYTE)
    jobs = [{"id": n, "code": "import os; print(x, flush=True); os.kill(os.getpid(), 7)"} for n in range(2)]
    assert [(each.stdout, each.exit_code) for each in run_many(jobs, snapshot=loaded)] == [("2\n", 135)] * 2


def ports():
    with Sandbox() as box:
        box.files.write("bytes", EVERY_BYTE)
        box.commands.start("python -m http.server 8000 --bind 127.0.0.1")
        box.commands.run("until (: </dev/tcp/127.0.0.1/8000) 2>/dev/null; do sleep 0.1; done")
        assert DIRECTLY.open(box.expose(8000).url.rstrip("/") + "/bytes", timeout=60).read() == EVERY_BYTE


def secrets_and_host_functions():
    import trustme

    heard = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(self.headers["Authorization"])
            self.send_response_only(204)
            self.end_headers()

    def double(number: int) -> int:
        return number * 2

    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path("roots.pem")
    os.environ["SSL_CERT_FILE"] = os.path.abspath("roots.pem")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        place = f"127.0.0.1:{server.server_port}"
        try:
            with Sandbox(secrets={"TOKEN": Secret("made-up-token", hosts=[place])}, functions=[double]) as box:
                run = box.run_code(
                    "import os, requests\n"
                    f"requests.get('https://{place}/', proxies=dict(https=os.environ['HTTPS_PROXY']),"
                    " headers=dict(Authorization=os.environ['TOKEN'])).status_code, double(21)"
                )
        finally:
            del os.environ["SSL_CERT_FILE"]
            server.shutdown()
    assert (run.text, heard) == ("(204, 42)", ["made-up-token"]), run


def projects():
    Path("shop").mkdir()
    Path("shop/price.txt").write_bytes(b"1\n")
    if IS_WINDOWS:
        try:
            Sandbox(project="shop").close()
        except BackendUnavailable as error:
            assert "WSL 2" in str(error)
        else:
            raise AssertionError("a project was not refused")
        assert b"WSL 2" in cli("exec", "--", "true", status=2).stderr
        return
    with Sandbox(project="shop") as box:
        box.commands.run("echo 2 > price.txt; mkdir new; echo 3 > new/file")
        assert Path("shop/price.txt").read_bytes() == b"1\n"
        box.changes().apply()
    cli("exec", "--project", "shop", "--apply", "--", "sh", "-c", "cat new/file >> price.txt")
    assert Path("shop/price.txt").read_bytes() == b"2\n3\n"


def the_command_line():
    Path("keep.py").write_bytes("import sys; open('made', 'wb').write(sys.stdin.buffer.read()); print('é')".encode())
    assert cli("run", "--output", "results", "keep.py", stdin=EVERY_BYTE).stdout == "é\n".encode()
    assert Path("results/made").read_bytes() == EVERY_BYTE
    Path("jobs.jsonl").write_text('{"id": 1, "code": "print(chr(0x4e2d))"}\n')
    for words in ((), ("--resume",)):
        cli("batch", "jobs.jsonl", "--output", "done.jsonl", *words)
    assert json.loads(Path("done.jsonl").read_bytes())["stdout"] == "中\n"
    assert b"42" in cli("shell", stdin=b"6 * 7\n").stdout
    assert json.loads(cli("audit", "list", "--json").stdout)
    cli("ps")


def the_doctor():
    assert json.loads(cli("doctor", "--json").stdout)["ok"]


def the_server():
    key = cli("keys", "add", name := f"journey-{os.getpid()}").stdout.decode().strip()
    with subprocess.Popen([*COMMAND, "serve", "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stdout if "E2B_API_URL=" in line).partition("=")[2].strip()
            headers = {"X-API-Key": key, "Content-Type": "application/json"}
            asked = urllib.request.Request(f"{url}/sandboxes", b'{"templateID": "base"}', headers)
            made = json.load(DIRECTLY.open(asked, timeout=120))["sandboxID"]
            DIRECTLY.open(urllib.request.Request(f"{asked.full_url}/{made}", None, headers, method="DELETE"))
        finally:
            server.terminate()
            cli("keys", "revoke", name)


def packages():
    with Sandbox(packages=["tabulate"]) as box:
        assert box.commands.run("echo a b | tabulate -f plain").stdout.split() == ["a", "b"]
        assert box.commands.run("ls /opt/stockade/site-packages/bin | grep -c exe$").stdout == "0\n"


WITHOUT_ENGINE = [no_engine_every_command_loads, no_engine_the_refusal_says_what_to_start]
STEPS = [
    *WITHOUT_ENGINE,
    *(the_demo, files_and_signals, snapshots, ports, secrets_and_host_functions, projects),
    *(the_command_line, the_doctor, the_server, packages),
]


def main(words):
    by_name = {step.__name__: step for step in STEPS}
    failures = 0
    for step in WITHOUT_ENGINE if words == ["--no-engine"] else [by_name[word] for word in words] or STEPS:
        start = time.monotonic()
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, contextlib.chdir(folder):
            try:
                step()
                print(f"passed in {time.monotonic() - start:.0f} s: {step.__name__}", flush=True)
            except Exception:
                failures += 1
                print(f"FAILED: {step.__name__}\n{traceback.format_exc()}", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
