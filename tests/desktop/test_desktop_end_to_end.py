"""A scripted agent at work, on each backend that a desktop is meant for."""

import os

import pytest
from gate.logs import records_of
from gate.web import Site
from support.host import eventually, made_up_secret

from desktop import pages
from desktop.conftest import start_desktop
from desktop.pages import BLUE, BUTTON, FIELD, GREEN, MARGIN, PAD, picture
from stockade import BackendUnavailable
from stockade.backends import images

TEXT = "Crème brûlée, É ß ñ e\u0301 <&> 'q' \"Q\" \\ `$x`\n日本語のテキスト 中文 한국어 Привет שלום 𠮷😀👍🏽 -- end"


# Building and importing the desktop image takes minutes.
@pytest.fixture(scope="module", params=["native", pytest.param("docker", marks=pytest.mark.long)])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def agent(kind, request, site):
    if kind == "native":
        yield request.getfixturevalue("desktop")
        return
    with start_desktop(backend=kind, allowed_domains=[site.target], timeout=60) as desktop:
        yield desktop


def test_a_form_receives_exactly_what_was_typed(agent, site):
    assert "'Form'" in agent.open(f"{site.url}/form").text
    screen = picture(agent.act({"action": "screenshot"}).png)
    assert (screen.size, screen.getpixel(MARGIN), screen.getpixel(PAD)) == ((1280, 800), GREEN, BLUE)
    before = pages.submissions(site)
    agent.act({"action": "left_click", "coordinate": list(FIELD)})
    agent.act({"action": "type", "text": TEXT})
    agent.act({"action": "left_click", "coordinate": list(BUTTON)})
    assert eventually(lambda: pages.submissions(site) != before)
    assert pages.submissions(site) == [*before, TEXT]


def test_a_site_that_is_not_allowed_sees_no_connection(agent):
    with Site() as other:
        for url in (other.url, f"https://{other.target}", f"http://localhost:{other.port}"):
            seen = agent.open(url)
            # Chromium reloads the https error page after a second, which may be during the next open.
            own = url.partition("//")[2]
            assert [denial.rule for denial in seen.denials if denial.target == own] == ["allowed_domains"]
            assert {denial.target for denial in seen.denials} <= {own, other.target}
            assert {denial.rule for denial in seen.denials} == {"allowed_domains"}
            assert f":{other.port}" in str(seen)
        assert other.connections == 0
    refused = [each for each in records_of(agent, "connection") if each.body["target"] == other.target]
    assert refused and not any(each.body["decision"]["allow"] for each in refused)


def test_the_browser_makes_no_connections_of_its_own(agent, site):
    agent.open(f"{site.url}/blue")
    hosts = {each.body["target"].partition(":")[0] for each in records_of(agent, "connection")}
    assert hosts <= {"127.0.0.1", "localhost"}


def test_pages_are_not_told_that_they_are_offline(agent):
    agent.files.write("online.html", "<script>document.title = navigator.onLine</script>")
    assert "'true'" in agent.open("file:///workspace/online.html").text


def test_two_desktops_cannot_see_each_other(agent, kind, site, make_desktop):
    other, secret = make_desktop(backend=kind), made_up_secret()
    agent.open(f"{site.url}/form")
    agent.click(*FIELD)
    other.launch(["xterm", "-title", secret, "-e", "cat > typed"])
    other.type(f"{secret} é語\n")
    agent.type("mine")
    assert eventually(lambda: other.files.exists("typed") and other.files.read_text("typed")) == f"{secret} é語\n"
    assert pages.submitted(site, agent) == "mine"
    assert {GREEN, BLUE}.isdisjoint(colour for _, colour in picture(other.screenshot()).getcolors(1 << 20))

    def finds(desktop):
        windows = desktop.commands.run(["xdotool", "search", "--name", secret]).stdout
        return bool(windows), secret in desktop.commands.run("cat /proc/[0-9]*/cmdline").stdout

    assert (finds(other), finds(agent)) == ((True, True), (False, False))
    assert "chromium" not in other.commands.run("cat /proc/[0-9]*/comm").stdout


def test_the_browser_runs_inside_the_usual_walls(agent, site):
    agent.open(f"{site.url}/blue")
    status = agent.commands.run("cat /proc/$(pgrep -o -x chromium)/status").stdout
    assert "Seccomp:\t2" in status and "NoNewPrivs:\t1" in status and "CapEff:\t0000000000000000" in status
    assert "not permitted" in agent.commands.run("unshare --user true").stderr


def test_the_font_cache_is_used_as_it_is(agent):
    if agent.info().backend == "docker":  # a host's own may well be stale
        agent.commands.run("fc-match sans:lang=ja")
        assert agent.commands.run("grep -rls /noto ~/.cache/fontconfig").stdout == ""
    assert "CJK" in agent.commands.run("fc-list :lang=ja").stdout


def test_a_missing_image_is_named_with_the_build_command(monkeypatch, tmp_path):
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path))
    with pytest.raises(BackendUnavailable, match=r"Build it with: stockade image build --desktop$"):
        images.in_engine(None, "desktop", None)


def test_the_hosts_display_is_never_used(make_desktop, monkeypatch):
    monkeypatch.setenv("DISPLAY", ":4242")
    desktop = make_desktop(size=(400, 300), env={"DISPLAY": ":4242"})
    assert desktop.commands.run("echo $DISPLAY; xdotool getdisplaygeometry").stdout == ":0\n400 300\n"
    network = desktop.commands.run("readlink /proc/self/ns/net").stdout.strip()  # X has an abstract socket in it
    assert network.startswith("net:") and network != os.readlink("/proc/self/ns/net")
