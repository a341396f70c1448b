import http.server
import json
import threading

import pytest


def test_flags_override_a_policy_whose_lifetime_and_paths_hold(cli, tmp_path, audit_log):
    (tmp_path / "tight.toml").write_text('paths = ["in", "made"]\nlifetime = 70\nmax_lifetime = 80\nmemory = "300m"')
    (tmp_path / "sales.csv").write_text("figures")
    (tmp_path / "job.py").write_text("open('made/copy', 'w').write(open('in/sales.csv').read())")
    flags = ["--policy", "tight.toml", "--timeout", "100", "--upload", "sales.csv", "--output", "out"]
    done = cli("run", "job.py", *flags, "--metadata", "agent=a=b")
    assert done.returncode == 0, done.stderr
    assert b"/workspace/in/sales.csv" in done.stderr
    assert (tmp_path / "out/made/copy").read_text() == "figures"
    (start,) = audit_log.records(kinds=["sandbox"])
    keys = [start.body["policy"][key] for key in ("lifetime", "max_lifetime", "memory", "timeout")]
    assert (keys, start.body["metadata"]) == ([70, 80, 300 << 20, 100], {"agent": "a=b"})


@pytest.mark.parametrize(
    ("review", "name", "said"), [("block", "PolicyViolation", "`review`"), ("ask", "ApprovalDenied", "no terminal")]
)
def test_a_refusal_is_one_line_and_status_126(cli, review, name, said):
    done = cli("run", "-c", "exec(input())", "--review", review, "--json")
    (line,) = done.stderr.decode().splitlines()
    assert (done.returncode, json.loads(done.stdout)["error"]["name"]) == (126, name)
    assert said in line


def test_the_shell_outlives_a_refusal(cli, tmp_path):
    (tmp_path / "bare.toml").write_text("modules = []")
    done = cli("shell", "--policy", "bare.toml", stdin=b"import numpy\nprint('still here')\nimport numpy\n")
    assert (done.returncode, done.stdout, done.stderr.count(b"`modules`")) == (126, b"still here\n", 2)


def test_allow_domain_opens_one_address_and_a_denial_is_printed(cli):
    # Its answer to any request is 501, which is enough to show that it was reached.
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as mock:
        threading.Thread(target=mock.serve_forever, args=(0.02,), daemon=True).start()
        port = mock.server_port
        code = (
            "import urllib.request\nfor host in ('127.0.0.1', 'other.test'):\n"
            f"    try: urllib.request.urlopen(f'http://{{host}}:{port}/')\n"
            "    except OSError as error: print(error.code)"
        )
        done = cli("run", "-c", code, "--allow-domain", f"127.0.0.1:{port}")
        mock.shutdown()
    assert done.stdout == b"501\n403\n"
    assert b"stockade: Refused (allowed_domains)" in done.stderr
