"""A dev server that reloads its page over a WebSocket, in real Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support import backends
from support.host import TIMEOUT
from support.ports import PORT, start

# Chromium's own background requests find no host.
OFFLINE = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"]
DEV_SERVER = """
import asyncio, pathlib, sys
from websockets.asyncio.server import serve

PAGE = '''<h1>%s</h1><p></p><script>
const socket = new WebSocket(`ws://${location.host}/live`);
socket.onopen = () => socket.send("hello");
socket.onmessage = ({data}) => data == "reload" ? location.reload() : document.querySelector("p").textContent = data;
</script>'''
title = pathlib.Path("title").read_text

def page(connection, request):
    if request.path != "/live":
        response = connection.respond(200, PAGE % title())
        del response.headers["Content-Type"]
        response.headers["Content-Type"] = "text/html"
        return response

async def live(connection):
    shown = title()
    await connection.send((await connection.recv()).upper())
    while title() == shown:
        await asyncio.sleep(0.02)
    await connection.send("reload")

async def main():
    async with serve(live, sys.argv[1], int(sys.argv[2]), process_request=page) as server:
        print("ready", flush=True)
        await server.serve_forever()

asyncio.run(main())
"""


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost"])
def test_an_edit_in_the_sandbox_reloads_the_page(box, name):
    if not (program := shutil.which("chromium")):
        backends.skip_unless_it_must_work("Chromium is not installed")
    box.files.write("title", "one")
    start(box, DEV_SERVER)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=OFFLINE) as browser:
        page = browser.new_page()
        page.goto(box.expose(PORT).url.replace("127.0.0.1", name))
        expect(page.locator("p")).to_have_text("HELLO", timeout=TIMEOUT * 1000)
        box.files.write("title", "two")
        expect(page.locator("h1")).to_have_text("two", timeout=TIMEOUT * 1000)
