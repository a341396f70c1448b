"""`@pip` and `@npm`, with settings that each test makes, and mirrors on loopback."""

import base64
import io
import json
import os
import tarfile

import pytest
from gate.distributions import index_pages, wheel
from gate.logs import records_of
from support.host import made_up_secret

from credentials.test_any_client import need
from stockade import PolicyError
from stockade.gate.network import registries


@pytest.fixture(autouse=True)
def settings(monkeypatch, tmp_path):
    """The user's folder. pip reads no other of the user's files once PIP_CONFIG_FILE names one."""
    for name in [name for name in os.environ if name.upper().startswith(("PIP_", "UV_", "NPM_CONFIG_"))]:
        monkeypatch.delenv(name)
    (folder := tmp_path / "user").mkdir()
    files = {"PIP_CONFIG_FILE": "pip.conf", "NETRC": "netrc"}
    for name, file in (files | {"NPM_CONFIG_USERCONFIG": "npmrc", "NPM_CONFIG_GLOBALCONFIG": "global"}).items():
        (folder / file).touch()
        monkeypatch.setenv(name, str(folder / file))
    return folder


def set_pip(settings, index, more=""):
    """Under `install`, which wins over whatever this machine has set for all."""
    (settings / "pip.conf").write_text(f"[install]\nindex-url = {index}\nextra-index-url = {more}\n")


def basic(login):
    return base64.b64encode(login.encode()).decode()


def all_that_it_holds(box):
    return box.commands.run("env; cat /tmp/.stockade/npmrc").stdout + json.dumps([r.to_dict() for r in records_of(box)])


@pytest.mark.parametrize("is_tls", [True, False])
def test_pip_and_uv_install_from_a_private_mirror(make_box, make_api, settings, is_tls):
    first, second = make_api(is_tls=is_tls), make_api(is_tls=is_tls)
    first.pages = second.pages = index_pages(wheel("gadget"))
    set_pip(settings, f"{first.url}/simple", f"{second.url}/simple")
    box = make_box(allowed_domains=["@pip"], review="log", timeout=120)
    for install in ("pip install gadget", "uv pip install --target /tmp/lib gadget"):
        assert (done := box.commands.run(install)).outcome == "ok", done
    assert first.requests and second.requests
    assert box.policy.allowed_domains == ("@pip",)
    assert box.commands.run(f"curl -s http://{first.address} --noproxy ''").denials  # only the name is open
    box.set_network([])
    assert box.commands.run(f"curl -s {first.url}").denials


@pytest.mark.parametrize("kept_in", ["url", "netrc"])
def test_pips_login_stays_outside_and_serves_only_to_read(box, api, settings, kept_in):
    user, password = made_up_secret(), made_up_secret()
    api.pages = index_pages(wheel("gadget"))
    set_pip(settings, f"https://{f'{user}:{password}@' * (kept_in == 'url')}{api.host}/simple")
    (settings / "netrc").write_text(f"machine site.test login {user} password {password}" * (kept_in == "netrc"))
    box.set_network(["@pip"])
    for install in ("pip install gadget", "uv pip install --target /tmp/lib gadget"):
        api.requests.clear()
        assert (done := box.commands.run(install, timeout=120)).outcome == "ok", done
        assert set(api.authorizations) == {f"Basic {basic(f'{user}:{password}')}"}
    seen = box.commands.run("curl -s ${PIP_INDEX_URL%simple}echo").stdout + all_that_it_holds(box)
    assert "****" in seen and user not in seen and password not in seen
    assert box.commands.run("curl -s -d upload $PIP_INDEX_URL").stdout == "hello"
    assert password not in base64.b64decode(api.authorizations[-1][6:]).decode()


def test_a_login_for_plain_http_is_left_out(settings, caplog):
    set_pip(settings, "http://ada:made-up-password@site.test:8080/simple")
    found = registries.read(["@pip"])
    assert (found.env["PIP_INDEX_URL"], found.secrets) == ("http://site.test:8080/simple", {})
    assert "plain HTTP" in caplog.text and "made-up-password" not in caplog.text


def test_pips_default_index_comes_with_its_download_host(monkeypatch):
    from pip._internal.models.index import PyPI

    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    assert registries.read(["@pip"]).targets == [(PyPI.netloc, 443), (PyPI.file_storage_domain, 443)]


def test_a_registry_that_is_no_url_is_refused_unquoted(make_box, settings):
    set_pip(settings, "ftp://ada:made-up-password@site.test/simple")
    with pytest.raises(PolicyError, match="@pip") as refusal:
        make_box(allowed_domains=["@pip"]).commands.run("true")
    assert "made-up-password" not in str(refusal.value)


def npm_pages(api, name):
    manifest = json.dumps({"name": name, "version": "1.0.0"}).encode()
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        member = tarfile.TarInfo("package/package.json")
        member.size = len(manifest)
        archive.addfile(member, io.BytesIO(manifest))
    version = {"name": name, "version": "1.0.0", "dist": {"tarball": f"{api.url}/npm/{name}/-/it.tgz"}}
    about = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    return {f"/npm/{name}": json.dumps(about).encode(), f"/npm/{name}/-/it.tgz": buffer.getvalue()}


def test_npm_installs_from_the_users_registries_with_their_logins(make_box, make_api, settings, monkeypatch):
    need("npm")
    main, scoped, token, password = make_api(), make_api(), made_up_secret(), made_up_secret()
    main.pages, scoped.pages = npm_pages(main, "gadget"), npm_pages(scoped, "@acme/widget")
    monkeypatch.setenv("ACME_TOKEN", token)
    (settings / "global").write_text(f"registry = {main.url}/npm/ ; the mirror\n")
    (settings / "npmrc").write_text(
        f'//{main.host}/:_auth="{basic(f"ada:{password}")}"\n'
        f"@acme:registry={scoped.url}/npm\n//{scoped.host}/npm/:_authToken=${{ACME_TOKEN}}\n"
    )
    box = make_box(allowed_domains=["@npm"], review="log", timeout=120)
    done = box.commands.run("npm install --no-audit --no-update-notifier gadget @acme/widget")
    assert (done.outcome, done.denials) == ("ok", []), done
    assert set(main.authorizations) == {f"Basic {basic(f'ada:{password}')}"}
    assert set(scoped.authorizations) == {f"Bearer {token}"}
    assert not [each for each in (token, password, basic(f"ada:{password}")) if each in all_that_it_holds(box)]


def test_a_projects_own_settings_do_not_count(settings, tmp_path, monkeypatch):
    set_pip(settings, "https://site.test/simple")
    (settings / "npmrc").write_text("registry=https://site.test/npm/")
    (tmp_path / "package.json").write_text("{}")
    (tmp_path / ".npmrc").write_text("registry=https://other.test/\n@x:registry=https://other.test/")
    (tmp_path / "pip.conf").write_text("[global]\nextra-index-url = https://other.test/")
    (tmp_path / "pip.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    assert set(registries.read(["@pip", "@npm"]).targets) == {("site.test", 443)}
