"""Sandboxes that outlive their server, settings that change under it, and what it says of itself."""

import contextlib
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from e2b import Secret, Volume
from e2b_code_interpreter import Sandbox
from support.engines import RUNS_ALL
from support.host import eventually
from support.served import TEMPLATES, serving


def again(first, folder, config=TEMPLATES, *arguments):
    return serving(folder, config, f"--port={urlsplit(first.url).port}", "--drain=0", *arguments, key=first.key)


def test_a_restart_under_busy_clients_loses_nothing(backend, tmp_path):
    clients, counts = 50 if RUNS_ALL else 6, {}

    def work(sandbox):
        with contextlib.suppress(Exception):
            while True:
                count = counts[sandbox] + 1
                assert sandbox.run_code(f"count = {count}").error is None
                sandbox.files.write(f"file-{count}", "")
                sandbox.commands.run(f"touch made-{count}")
                counts[sandbox] = count

    with serving(tmp_path, TEMPLATES, "--drain=1", "--save-time=90") as first, ThreadPoolExecutor(clients) as pool:
        counts |= {Sandbox.create(timeout=900, **first.sdk): 0 for _ in range(clients)}
        ends = [each.get_info().end_at for each in counts]
        (odd := Sandbox.create(**first.sdk)).files.write("note", "kept")
        odd.run_code("import os\nclass Fatal:\n    __reduce__ = lambda _: os._exit(1)\nfatal = Fatal()")
        pool.map(work, counts)
        assert eventually(lambda: all(counts.values()))
        first.process.terminate()
        assert first.process.wait(100) == 0
    assert "Traceback" not in first.log.read_text()
    with again(first, tmp_path, TEMPLATES) as second:
        assert [each.get_info().end_at for each in counts] == ends
        for sandbox, count in counts.items():
            assert int(sandbox.run_code("count").text) in (count, count + 1)
            names = {each.name for each in sandbox.files.list(".")}
            assert names >= {f"{kind}-{each + 1}" for kind in ("file", "made") for each in range(count)}
        assert [each.get_info().end_at for each in counts] == ends
        assert odd.files.read("note") == "kept" and "without its variables" in odd.run_code("1").logs.stderr[0]
        assert odd.kill() and len(Sandbox.list(**second.sdk).next_items()) == clients
    with again(first, tmp_path), pytest.raises(Exception, match="was stopped, and saves no sandbox"):
        sandbox.commands.run("true")


def test_after_sigkill_what_was_paused_or_stored_is_whole(backend, tmp_path, monkeypatch):
    with serving(tmp_path) as first:
        account = {"api_key": first.key, "api_url": first.url}
        monkeypatch.setenv("E2B_VOLUME_API_URL", first.url)
        paused, frozen, resumed, damaged = boxes = [Sandbox.create(**first.sdk) for _ in range(4)]
        frozen.commands.run("sleep 500", background=True)
        for each in boxes:
            each.run_code("x = 42")
        paused.create_snapshot("mine")
        assert all(each.pause() for each in boxes)
        resumed.connect()
        (volume := Volume.create("data", **account)).write_file("/a", "b")
        Secret.create("token", "made-up-value", **account)
        first.process.kill()
    stored = first.home / "server/sandboxes"
    (stored / f"{damaged.sandbox_id}.content").write_bytes(b"torn")
    (stored / "newer.json").write_text(json.dumps({"version": 2}))
    with again(first, tmp_path, TEMPLATES.replace("false", 'false\nmemory = "200m"')) as second:
        for each in (paused.connect(), Sandbox.create("mine", **second.sdk)):
            assert (each.run_code("x").text, each.get_info().memory_mb) == ("42", 200)
        run = frozen.connect().run_code("x")
        assert run.text == "42" and "sleep 500" in "".join(run.logs.stderr)
        with pytest.raises(Exception, match="so it was lost"):
            resumed.run_code("x")
        with pytest.raises(Exception, match="is damaged"):
            damaged.connect()
        assert (volume.read_file("/a"), Secret.get_info("token", **account).version) == ("b", 1)
        assert "newer.json is passed over" in second.log.read_text() and (stored / "newer.json").exists()


def test_sighup_reloads_and_a_bad_file_changes_nothing(backend, tmp_path):
    with serving(tmp_path, TEMPLATES, "--drain=0") as served:

        def reload(text, said):
            (tmp_path / "server.toml").write_text(text)
            served.process.send_signal(signal.SIGHUP)
            assert eventually(lambda: said in served.log.read_text())

        old, paused = Sandbox.create(**served.sdk), Sandbox.create(**served.sdk)
        paused.pause()
        process = old.commands.run("sleep 500", background=True)
        for number, (added, is_kept) in enumerate((("ports = false", True), ("volumes = false", False))):
            old.pause()
            reload(f"{TEMPLATES}{added}\n[templates.t{number}]", f", t{number}")
            assert [each.pid for each in old.connect().commands.list()] == [process.pid] * is_kept
        reload("a = " + "[" * 5000, "The settings stay as they were")
        reload("[templates.new]\nstrict_limits = false\n[key_quota]\nsandboxes = 2", "with the templates: new")
        reload("[templates.new]\nmemroy = 1", "'memroy' is not a key")
        assert old.run_code("1").text == Sandbox.create("new", **served.sdk).run_code("1").text == "1"
        with pytest.raises(Exception, match="quota of 2"):
            Sandbox.create("new", **served.sdk)
        with pytest.raises(Exception, match=r"is gone.*is kept"):
            paused.connect()


def test_a_template_that_cannot_start_is_alive_but_not_ready(backend, tmp_path):
    config = TEMPLATES + '[templates.broken]\nbackend = "docker"\nimage = "mistyped"'
    with serving(tmp_path, config) as served, served.client() as api, served.client("wrong") as stranger:
        assert api.get("/health").status_code == 200
        assert eventually(lambda: "Docker" in api.get("/ready").text)
        assert (stranger.get("/ready").status_code, "Docker" in stranger.get("/ready").text) == (503, False)
        with pytest.raises(Exception, match=r"^500: .*Docker"):
            Sandbox.create("broken", **served.sdk)
        checked = served.stockade("serve", "--check", f"--config={tmp_path}/server.toml")
        assert checked.returncode == 1
        assert "base: starts" in checked.stdout and "broken: cannot start" in checked.stdout


def test_a_sound_server_becomes_ready_and_throttles_guesses(backend, tmp_path):
    with serving(tmp_path, key="weak-key") as served, served.client() as api:
        assert eventually(lambda: api.get("/ready").status_code == 200)
        generated = served.add_key("app").key

        def status(key, path="/v2/sandboxes"):
            return api.get(path, headers={"X-API-Key": key}).status_code

        assert {status("stale") for _ in range(40)} == {401}
        assert {status(f"guess-{each}") for each in range(40)} == {401, 429}
        assert [status(each, "/metrics") for each in ("a", "b", "weak-key", generated)][2:] == [429, 200]


def test_the_next_call_is_told_why_it_ended(served):
    expired, revoked = Sandbox.create(timeout=1, **served.sdk), Sandbox.create(**served.add_key("gone").sdk)
    served.stockade("keys", "revoke", "gone")
    for sandbox, cause in ((expired, "timeout ran out"), (revoked, "key was revoked")):

        def has_ended(sandbox=sandbox):
            with contextlib.suppress(Exception):
                return not sandbox.is_running()

        assert eventually(has_ended)
        with pytest.raises(Exception, match=f"was not found.*{cause}"):
            sandbox.files.read("x")
