import json
import re
import socket
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.console import PASSWORD

from stockade import InvalidArgument
from stockade.cli.app import app
from stockade.server.credentials import KeyStore, OperatorStore, StateFileError


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("STOCKADE_API_KEY", raising=False)
    return tmp_path / "home"


@pytest.fixture
def call(capfd):
    def call(*arguments):
        with pytest.raises(SystemExit) as ending:
            app(list(arguments), prog_name="stockade")
        return ending.value.code, *capfd.readouterr()

    return call


def test_a_key_is_stored_privately_and_only_as_a_hash(home):
    key, secret = KeyStore().add("ci", max_sandboxes=2, max_memory="1.5g")
    assert re.fullmatch("e2b_[0-9a-f]{40}", secret)
    assert (key.max_sandboxes, key.max_memory) == (2, 3 << 29)
    assert KeyStore().authenticate(secret) == key
    assert secret[4:] not in (home / "keys.json").read_text()
    assert json.loads((home / "keys.json").read_text())["version"] == 1
    assert [stat.S_IMODE(each.stat().st_mode) for each in (home, home / "keys.json")] == [0o700, 0o600]
    for wrong in (None, "", secret[:-1], secret.upper(), key.sha256, "\udcff"):
        assert KeyStore().authenticate(wrong) is None


def test_a_revocation_reaches_an_open_store_and_the_name_inherits_nothing():
    running = KeyStore()
    old, secret = KeyStore().add("ci")
    assert running.authenticate(secret)
    KeyStore().revoke("ci")
    new, _ = KeyStore().add("ci")
    assert (running.authenticate(secret), running.get(old.id), running.get(new.id)) == (None, None, new)


def test_writers_at_once_lose_nothing_and_make_one_first_key():
    with ThreadPoolExecutor(8) as pool:
        first = [secret for secret in pool.map(lambda _: KeyStore().ensure_one(), range(8)) if secret]
        added = list(pool.map(lambda number: KeyStore().add(f"key-{number}")[1], range(24)))
    assert len(first) == 1
    assert all(map(KeyStore().authenticate, first + added))


def test_the_variable_is_a_key_that_is_never_stored(home, monkeypatch):
    monkeypatch.setenv("STOCKADE_API_KEY", "made-up-key\n")
    assert KeyStore().ensure_one() is None
    assert KeyStore().authenticate("made-up-key").name == "environment"
    assert not (home / "keys.json").exists()
    monkeypatch.setenv("STOCKADE_API_KEY", " ")
    assert KeyStore().authenticate("") is KeyStore().authenticate(" ") is None


@pytest.mark.parametrize(
    ("content", "mode", "cause"),
    [(b"{", 0o600, "damaged"), (b"", 0o600, "damaged"), (b'{"version": 2}', 0o600, "format 2"), (None, 0o666, "chmod")],
)
def test_a_file_that_cannot_be_trusted_admits_nobody_and_is_not_overwritten(home, content, mode, cause):
    store, file = KeyStore(), home / "keys.json"
    _, secret = store.add("ci")
    content = file.read_bytes() if content is None else content
    file.write_bytes(content)
    file.chmod(mode)
    for attempt in (lambda: store.authenticate(secret), store.ensure_one, lambda: store.add("other")):
        with pytest.raises(StateFileError, match=cause):
            attempt()
    assert file.read_bytes() == content


def test_the_keys_command(call):
    status, secret, _ = call("keys", "add", "ci", "--max-memory", "2 GiB")
    assert status == 0 and KeyStore().authenticate(secret.strip())
    assert call("keys", "quota", "ci", "--sandboxes", "0")[0] == 0
    assert call("keys", "list")[1].splitlines()[1].split()[-3:] == ["0", "2", "GiB"]
    assert set(json.loads(call("keys", "list", "--json")[1])[0]) == {
        "id",
        "name",
        "created",
        "max_sandboxes",
        "max_memory",
        "sandboxes",
        "memory",
    }
    assert call("keys", "revoke", secret.strip())[2] == "stockade: Revoked the key ci.\n"
    status, _, complaint = call("keys", "revoke", secret.strip())
    assert status == 2 and secret[4:20] not in complaint


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["add", "CI"], "already"),
        (["add", "a\x1b[2Jb"], "cannot name a key"),
        (["add", "environment"], "STOCKADE_API_KEY"),
        (["add", "x", "--max-memory", "512"], "no unit is bytes"),
        (["add", "x", "--max-sandboxes", "-1"], "whole number"),
        (["quota", "ci"], "--sandboxes"),
        (["revoke", "nobody"], "no key named"),
    ],
)
def test_bad_arguments_change_nothing(call, arguments, cause):
    key, _ = KeyStore().add("ci")
    status, printed, complaint = call("keys", *arguments)
    assert (status, printed, KeyStore().all()) == (2, "", (key,))
    assert cause in complaint and "\x1b" not in complaint


def test_a_password_is_salted_and_matches_however_its_accents_were_typed(home):
    store = OperatorStore()
    ada, bob = (store.add(name, f"caf\u00e9 {PASSWORD}") for name in ("ada", "bob"))
    assert ada.hash != bob.hash and PASSWORD not in (home / "operators.json").read_text()
    assert store.authenticate("Ada", f"cafe\u0301 {PASSWORD}") == ada
    assert store.authenticate("ada", PASSWORD) is None


@pytest.mark.parametrize(
    ("name", "password"), [("Policy", PASSWORD), ("server", PASSWORD), ("", PASSWORD), ("ada", "short")]
)
def test_an_operator_needs_a_name_of_their_own_and_a_long_password(name, password):
    with pytest.raises(InvalidArgument):
        OperatorStore().add(name, password)
    assert OperatorStore().all() == ()


def test_the_approvals_command_says_when_there_is_no_server(call):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        status, _, complaint = call("approvals", "list", "--url", f"http://127.0.0.1:{silent.getsockname()[1]}")
    assert status == 125 and "stockade serve" in complaint
    assert call("approvals", "list", "--url", "localhost")[0] == 2
