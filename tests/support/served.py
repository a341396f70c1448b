"""Starts a real `stockade serve` on a free port of loopback."""

import contextlib
import os
import re
import secrets
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import httpx

from support.host import TIMEOUT, eventually, share_images

# Held by the kernel wherever the host can. The tests must also run where only the watchdog does.
TEMPLATES = """
[templates.base]
strict_limits = false
[templates.code-interpreter-v1]
strict_limits = false
"""


@dataclass
class Served:
    process: subprocess.Popen
    url: str
    key: str
    home: Path  # its STOCKADE_HOME
    log: Path  # its stdout and stderr

    @property
    def sdk(self):
        """Keyword arguments for any call of the E2B SDKs that makes or finds a sandbox."""
        return {"api_key": self.key, "api_url": self.url, "sandbox_url": self.url, "domain": "sandbox.invalid"}

    def client(self, key=None, **options):
        headers = {"X-API-Key": key or self.key}
        return httpx.Client(base_url=self.url, headers=headers, timeout=2 * TIMEOUT, trust_env=False, **options)

    def add_key(self, name):
        """The same server, as a new key sees it."""
        return replace(self, key=re.search(r"e2b_\w+", self.stockade("keys", "add", name).stdout)[0])

    def visit(self, sandbox, port, path="/", method="GET", headers=None, **options):
        """Asks for a sandbox's port by its name, with no look-up of that name."""
        headers = {"Host": sandbox.get_host(port), **(headers or {})}
        return httpx.request(method, self.url + path, headers=headers, timeout=TIMEOUT, trust_env=False, **options)

    def stockade(self, *arguments, **options):
        """Runs another command in the same STOCKADE_HOME."""
        command = [sys.executable, "-m", "stockade", *arguments]
        env = {**os.environ, "STOCKADE_HOME": str(self.home)}
        return subprocess.run(command, env=env, capture_output=True, text=True, check=False, **options)


@contextlib.contextmanager
def serving(folder, config=TEMPLATES, *arguments, env=None, key=None, timeout=3 * TIMEOUT):
    """The server's home is `folder`/home. In `env`, None removes a variable."""
    home, log, key = Path(folder, "home"), Path(folder, "server.log"), key or f"e2b_{secrets.token_hex(20)}"
    if not home.exists():
        home.mkdir(parents=True)
        share_images(home)
    Path(folder, "server.toml").write_text(config)
    variables = {**os.environ, "STOCKADE_HOME": str(home), "STOCKADE_API_KEY": key, **(env or {})}
    command = [sys.executable, "-m", "stockade", "serve", "--port=0", f"--config={folder}/server.toml"]
    command += ["--save-time=0", *arguments]  # a test that restarts it gives its own
    with log.open("w") as output:
        given = {name: value for name, value in variables.items() if value is not None}
        process = subprocess.Popen(command, env=given, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        eventually(lambda: "E2B_API_KEY=" in log.read_text() or process.poll() is not None, timeout)
        found = re.search(r"E2B_API_URL=(\S+).*E2B_API_KEY=(e2b_\w+)?", log.read_text(), re.DOTALL)
        assert found, log.read_text()
        yield Served(process, found[1], found[2] or variables["STOCKADE_API_KEY"] or key, home, log)
    finally:
        process.terminate()
        try:
            process.wait(TIMEOUT)
        finally:
            process.kill()
