"""Starting, configuring and stopping `stockade serve`."""

import re
import signal
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
import trustme
from e2b.exceptions import RateLimitException, ServiceBusyException
from e2b_code_interpreter import Sandbox
from support.host import alive, cgroups_of, descendants, eventually, pids_running, unique_sleep
from support.served import TEMPLATES, serving

from stockade import AuditLog, PolicyError
from stockade.server import config

DOCS = (Path(__file__).parents[2] / "docs/server.md").read_text()


def loaded(tmp_path, text, backend=None):
    (tmp_path / "server.toml").write_text(text)
    return config.load(str(tmp_path / "server.toml"), backend)


def test_sigterm_lets_calls_finish_and_leaves_nothing(backend, tmp_path):
    with serving(tmp_path, TEMPLATES + "[quota]\nsandboxes = 2", "--save-time=60") as served, served.client() as api:
        busy, idle = Sandbox.create(**served.sdk), Sandbox.create(**served.sdk)
        with pytest.raises(RateLimitException, match="The server's quota of 2 sandboxes"):
            Sandbox.create(**served.sdk)
        processes = descendants(served.process.pid)
        with ThreadPoolExecutor() as pool:
            code = "import os, time\nopen('started', 'w')\nwhile not os.path.exists('go'): time.sleep(0.01)\n'done'"
            running = pool.submit(busy.run_code, code)
            assert eventually(lambda: busy.files.exists("started"))
            served.process.send_signal(signal.SIGTERM)
            assert eventually(lambda: api.get("/health").status_code == 503)
            with pytest.raises(ServiceBusyException, match="shutting down"):
                Sandbox.create(**served.sdk)
            busy.files.write("go", "")
            assert running.result().text == "done"
        assert served.process.wait(60) == 0
    assert eventually(lambda: not alive(processes))
    closed = AuditLog(served.home / "audit.db").records(kinds=["closed"])
    assert {each.sandbox_id for each in closed if each.body["reason"] == "saved"} == {busy.sandbox_id, idle.sandbox_id}
    assert "Traceback" not in served.log.read_text()


def test_after_sigkill_and_a_restart_nothing_is_left_and_the_first_key_still_works(backend, tmp_path):
    sleep, no_key = unique_sleep(), {"STOCKADE_API_KEY": None}
    with serving(tmp_path, env=no_key) as first:
        assert urlsplit(first.url).hostname == "127.0.0.1"
        sandbox = Sandbox.create(**first.sdk)
        sandbox.commands.run(" ".join(sleep), background=True)
        sandbox.commands.run("cat", background=True, stdin=True).send_stdin("recorded")
        assert eventually(lambda: pids_running(sleep))
        processes = descendants(first.process.pid)
        first.process.kill()
        assert eventually(lambda: not alive(processes))
    with serving(tmp_path, TEMPLATES, f"--port={urlsplit(first.url).port}", "--drain=0", env=no_key) as second:
        assert first.key not in second.log.read_text() + (second.home / "keys.json").read_text()
        assert Sandbox.list(**first.sdk).next_items() == []
        assert not sandbox.is_running()
        with pytest.raises(Exception, match="stopped without saving it, so it was lost"):
            sandbox.commands.run("true")
        assert Sandbox.create(**first.sdk).run_code("1").text == "1"
        assert eventually(lambda: not cgroups_of(first.process.pid))
    assert AuditLog(second.home / "audit.db").verify()


def test_a_second_signal_ends_the_drain_even_with_a_client_that_does_not_read(backend, tmp_path, framed):
    with serving(tmp_path, TEMPLATES, "--drain=600") as served, served.client() as api:
        sandbox = Sandbox.create(**served.sdk)
        api.headers.update({"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": sandbox._envd_access_token})
        flood = framed({"process": {"cmd": "head", "args": ["-c", "400M", "/dev/zero"]}})
        with api.stream("POST", "/process.Process/Start", **flood):
            served.process.send_signal(signal.SIGTERM)
            assert eventually(lambda: httpx.get(f"{served.url}/health", trust_env=False).status_code == 503)
            served.process.send_signal(signal.SIGINT)
            assert served.process.wait(60) == 0
    assert "Traceback" not in served.log.read_text()


def test_tls_and_a_damaged_key_file(tmp_path):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    with serving(tmp_path, TEMPLATES, f"--tls-cert={tmp_path}/cert.pem", f"--tls-key={tmp_path}/key.pem") as served:
        with served.client(verify=trust) as api:
            assert api.get("/v2/sandboxes").json() == []
            (served.home / "keys.json").write_text("damaged")
            refusal = api.get("/v2/sandboxes")
            assert refusal.status_code == 503
            assert str(served.home) not in refusal.text
            (served.home / "keys.json").unlink()
        with pytest.raises(httpx.TransportError):
            httpx.get(served.url.replace("https", "http") + "/health", trust_env=False)
        failed = served.stockade("serve", "--port=0", f"--tls-cert={tmp_path}/key.pem")
        assert (failed.returncode, failed.stdout) == (2, "")
        assert "Cannot use the certificate" in failed.stderr


def test_a_port_in_use_is_one_line(served):
    failed = served.stockade("serve", f"--port={urlsplit(served.url).port}")
    assert (failed.returncode, failed.stderr.count("\n")) == (2, 1)
    assert "Choose another --host or --port" in failed.stderr


def test_the_example_in_the_docs_runs(served):
    (example,) = re.findall(r"```python\n(.*?)```", DOCS, re.DOTALL)
    env = {"E2B_API_URL": served.url, "E2B_SANDBOX_URL": served.url, "E2B_API_KEY": served.key}
    done = subprocess.run([sys.executable, "-c", example], env=env, capture_output=True, text=True)
    assert done.stdout.split() == ["6", "3", "numbers.txt"], done.stderr


def test_the_configuration_in_the_docs_loads(tmp_path):
    settings = loaded(tmp_path, re.findall(r"```toml\n(.*?)```", DOCS, re.DOTALL)[0])
    assert settings.templates["big"].backend.namespace == "agents"
    assert (settings.quota.memory, settings.key_quota.sandboxes) == (48 << 30, 10)


def test_a_file_can_give_a_schedulers_ports(tmp_path):
    text = "[backends.slurm]\nports = [60000, 60001]\n[templates.a]\nbackend = 'slurm'"
    assert loaded(tmp_path, text).templates["a"].backend.ports == (60000, 60001)


def test_limits_are_strict_unless_the_operator_says_otherwise(tmp_path):
    assert [each.policy.strict_limits for each in config.load().templates.values()] == [True, True]
    (tmp_path / "lax.toml").write_text("strict_limits = false\ntimeout = 5")
    text = 'backend = "docker"\n[templates.a]\npolicy = "lax.toml"\n[templates.b]\nbackend = "gvisor"'
    a, b = loaded(tmp_path, text, "native").templates.values()
    assert (a.policy.strict_limits, a.policy.timeout, a.backend.name) == (False, 5, "native")
    assert (b.policy.strict_limits, b.backend.name) == (True, "gvisor")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[template.base]", "Did you mean `templates`"),
        ("[templates]\nmemory = '1g'", "each headed [templates.NAME]"),
        ("[templates.base]\nmemroy = '1g'", "templates.base: 'memroy' is not a key here. Did you mean `memory`"),
        ("[templates.base]\nmemory = 'lots'", "templates.base: memory: cannot use 'lots'"),
        ("[templates.base]\nbackend = 'native'\nimage = 'x'", "a backend that runs images"),
        ("[templates.'a b']", "is not a name"),
        ("templates = []", "each headed [templates.NAME]"),
        ("backend = 'dokcer'", "Did you mean `docker`"),
        ("[backends.mine]\ntype = 'native'\nspare = 1", "backends.mine: 'spare' is not a key here"),
        ("[backends.native]\nspares = -1", "spares must be"),
        ("[quota]\nsandboxes = 0", "quota: sandboxes: expected a whole number"),
        ("version = 2", "reads version 1"),
        ("quota = ", "not valid TOML"),
    ],
)
def test_a_bad_configuration_names_its_fault(tmp_path, text, cause):
    with pytest.raises(PolicyError, match=r"server\.toml: .*" + re.escape(cause)):
        loaded(tmp_path, text)


@pytest.mark.parametrize(
    ("line", "key"),
    [
        ('project = "shop"', "project"),
        ('policy = "p.toml"', "project"),
        ("keep_changes = true", "keep_changes"),
        ('workdir = "/tmp"', "workdir"),
        ('mounts = [{host = "shop", guest = "in", copy_on_write = true}]', "mounts"),
    ],
)
def test_a_template_has_no_project(tmp_path, line, key):
    (tmp_path / "p.toml").write_text('project = "shop"')
    with pytest.raises(PolicyError, match=f"templates.base: {key}: .*(cannot review changes|start at /home/user)"):
        loaded(tmp_path, f"[templates.base]\n{line}")
