"""Commands under a made-up home. pip, uv and npm install them; pipx's, nvm's and pyenv's layouts are stand-ins."""

import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
import zipfile

import pytest
from support.projects import SECRET, repository, write

pytestmark = pytest.mark.usefixtures("audit_log")

PYTHON = os.path.realpath(sys._base_executable)
# A stand-in for an agent's CLI, since aider is too large for CI: it asks a model, edits, commits and uses its home.
AGENT = """
import json, os, subprocess, sys, urllib.request
def main():
    if sys.argv[1] == "sh":
        sys.exit(subprocess.call(sys.argv[1:]))
    with urllib.request.urlopen(os.environ["OPENAI_API_BASE"] + "/chat/completions", b"{}") as reply:
        open("notes.txt", "w").write(json.load(reply)["choices"][0]["message"]["content"])
    open(os.path.expanduser("~/history"), "a").write("asked")
    subprocess.run("git add notes.txt && git commit -qm Note", shell=True, check=True)
"""
NODE_AGENT = """#!/usr/bin/env node
process.exit(require("child_process").spawnSync("sh", process.argv.slice(3), {stdio: "inherit"}).status)
"""
SHIM = '#!/usr/bin/env bash\nprogram="${{0##*/}}"\nexec "{0}/libexec/pyenv" exec "$program" "$@"\n'
PRIVATE = [".ssh/id_rsa", ".local/bin/other", ".local/share/other/token", ".nvm/etc/npmrc", ".pyenv/version"]


class Home:
    def __init__(self, path):
        self.path = write(path, dict.fromkeys(PRIVATE, SECRET))
        self.env = {"HOME": str(path), "PATH": f"{path}/.local/bin:{os.environ['PATH']}"}
        self.wheel = path / "agent-1-py3-none-any.whl"
        with zipfile.ZipFile(self.wheel, "w") as wheel:
            wheel.writestr("made_up_agent.py", AGENT)
            for name, text in {
                "METADATA": "Metadata-Version: 2.1\nName: agent\nVersion: 1\n",
                "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
                "entry_points.txt": "[console_scripts]\nagent = made_up_agent:main\n",
                "RECORD": "",
            }.items():
                wheel.writestr(f"agent-1.dist-info/{name}", text)

    def run(self, *command):
        env = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "UV_", "PIP_"))}
        subprocess.run(command, env=env | self.env, cwd=self.path, check=True, capture_output=True)

    def pip(self, python, *flags):
        self.run(sys.executable, "-m", "pip", "--python", python, "install", "--no-index", *flags, self.wheel)

    def uv(self):
        self.run(sys.executable, "-m", "uv", "tool", "install", "--offline", "--python", PYTHON, self.wheel)
        write(self.path, {".local/share/uv/tools/agent/uv-receipt.toml": SECRET})

    def pipx(self):
        self.run(PYTHON, "-m", "venv", "--without-pip", venv := self.path / ".local/share/pipx/venvs/agent")
        self.pip(venv / "bin/python")
        write(venv, {"pipx_metadata.json": SECRET})
        (self.path / ".local/bin/agent").symlink_to(venv / "bin/agent")

    def pip_user(self):
        self.pip(PYTHON, "--user", "--break-system-packages")

    def pyenv(self):
        self.run(PYTHON, "-m", "venv", "--without-pip", venv := self.path / ".pyenv/versions/tools")
        self.pip(venv / "bin/python")
        root = self.path / ".pyenv"
        write(root, {"shims/agent": SHIM.format(root), "libexec/pyenv": f"#!/bin/sh\necho {venv}/bin/$2\n"})
        for name in ("shims/agent", "libexec/pyenv"):
            (root / name).chmod(0o755)
        self.env["PATH"] = f"{root}/shims:{self.env['PATH']}"

    def nvm(self):
        if not shutil.which("npm"):
            pytest.skip("npm is not installed")
        (prefix := self.path / ".nvm/versions/node/v1").joinpath("bin").mkdir(parents=True)
        shutil.copy(shutil.which("node"), prefix / "bin/node")
        self.env["PATH"] = f"{prefix}/bin:{self.env['PATH']}"
        package = {"package.json": '{"name": "agent", "version": "1.0.0", "bin": "cli.js"}', "cli.js": NODE_AGENT}
        source = write(self.path / "source", package)
        self.run("npm", "install", "-g", "--offline", "--install-links", "--prefix", prefix, source)
        write(prefix, {"etc/npmrc": SECRET, "lib/node_modules/other/token": SECRET})


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path / "me")


@pytest.mark.parametrize("layout", ["uv", "pipx", "pip_user", "pyenv", "nvm"])
def test_the_command_runs_read_only_and_the_rest_of_home_is_unseen(cli, home, layout):
    getattr(home, layout)()
    look = f"grep -rlF {SECRET.strip()!r} {home.path}; find {home.path} -type f -writable; echo ran"
    for name in ("agent", shutil.which("agent", path=home.env["PATH"])):
        done = cli("exec", name, "sh", "-c", look, env=home.env)
        assert (done.stdout, done.stderr) == (b"ran\n", b"")


def test_the_python_of_an_environment_has_its_packages(cli, home):
    home.pyenv()
    done = cli("exec", home.path / ".pyenv/versions/tools/bin/python", "-c", "import made_up_agent", env=home.env)
    assert done.returncode == 0, done.stderr


def test_a_shim_that_leads_out_of_pyenv_is_refused(cli, home):
    home.pyenv()
    write(home.path, {".pyenv/libexec/pyenv": f"#!/bin/sh\necho {home.path}/.pyenv/versions/../../.ssh/id_rsa\n"})
    done = cli("exec", "agent", env=home.env)
    assert (done.returncode, b"pyenv which agent" in done.stderr) == (2, True)


def test_a_link_in_the_project_opens_nothing(cli, home):
    (home.path / ".local/bin/other").chmod(0o755)
    (project := home.path / "shop").mkdir()
    (project / "tool").symlink_to(home.path / ".local/bin/other")
    assert cli("exec", "--project", project, project / "tool", env=home.env).returncode == 127


def test_the_recipe_with_a_stand_in_agent_and_a_mock_model(cli, home, tmp_path):
    class Model(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(2)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": "from the model"}}]}).encode())

    home.uv()
    project = repository(tmp_path / "shop")
    with http.server.HTTPServer(("127.0.0.1", 0), Model) as mock:
        threading.Thread(target=mock.serve_forever, args=(0.02,), daemon=True).start()
        address = f"127.0.0.1:{mock.server_port}"
        flags = ["--home", "agent", "--allow-domain", address, "--env", f"OPENAI_API_BASE=http://{address}/v1"]
        done = cli("exec", "--project", project, *flags, "--apply", "--", "agent", "edit", env=home.env)
        mock.shutdown()
    assert (done.returncode, b"branch stockade/" in done.stderr) == (0, True), done.stderr
    assert (project / "notes.txt").read_text() == "from the model"
