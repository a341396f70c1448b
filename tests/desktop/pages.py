"""Pages for the desktop's browser, which report what happens to them, and ways to look at a screenshot."""

import io
import json
from urllib.parse import parse_qs

from gate.web import Site
from PIL import Image
from support.host import eventually

GREEN, BLUE = (0, 200, 80), (0, 60, 220)
# Places on a screen of 1280x800, well inside their elements whatever the height of the browser's toolbar.
FIELD, BUTTON, PAD, MARGIN = (300, 250), (300, 500), (900, 400), (300, 720)

_FORM = f"""<!doctype html><meta charset="utf-8"><title>Form</title><link rel="icon" href="data:,">
<style>body {{ background: rgb{GREEN} }} form *, div {{ position: fixed; left: 0; width: 600px; margin: 0 }}</style>
<form method="post" action="/submit">
  <textarea name="text" style="top: 0; height: 300px; font-size: 24px"></textarea>
  <button style="top: 320px; height: 200px">Send</button>
</form>
<div style="left: 640px; top: 0; height: 700px; background: rgb{BLUE}"></div>
<script>
let count = 0;
const kinds = ["mousedown", "mouseup", "dblclick", "contextmenu", "wheel", "keydown", "keyup"];
for (const kind of location.search ? kinds : []) addEventListener(kind, (event) => {{
  event.preventDefault();
  const held = ["ctrl", "shift", "alt", "meta"].filter((name) => event[name + "Key"]).join("+");
  const {{ screenX: x, screenY: y, button, detail: clicks, key, deltaX, deltaY, timeStamp: time }} = event;
  const body = JSON.stringify({{ number: count++, kind, x, y, button, clicks, key, held, deltaX, deltaY, time }});
  fetch("/event", {{ method: "POST", body }});
}}, {{ passive: false }});
</script>""".encode()


def form_site():
    """`/form` can be filled in and sent. `/form?events` only reports each event."""
    return Site(pages={"/form": _FORM, "/blue": f'<body style="background: rgb{BLUE}">'.encode()})


def submissions(site):
    forms = [parse_qs(each.body.decode()) for each in site.requests if each.path == "/submit"]
    return [form.get("text", [""])[0].replace("\r\n", "\n") for form in forms]


def submitted(site, desktop):
    before = len(submissions(site))
    desktop.click(*BUTTON)
    assert eventually(lambda: len(submissions(site)) > before)
    return submissions(site)[-1]


class Events:
    def __init__(self, site, desktop):
        self._site, self._desktop, self._read = site, desktop, 0
        site.requests.clear()
        desktop.open(f"{site.url}/form?events")

    def since_last(self, *kinds):
        """F9 marks the end, so that none can still be on its way. Keys can overtake the mouse, so it has a mark too."""
        self._desktop.commands.run("xdotool click 9")
        assert eventually(lambda: any(_is_mouse_mark(each) and each["kind"] == "mouseup" for each in self._unread()))
        self._desktop.press("F9")
        events = eventually(self._up_to_the_mark)
        assert events
        self._read += len(events)
        return [
            each for each in events if each["kind"] in kinds and each.get("key") != "F9" and not _is_mouse_mark(each)
        ]

    def _unread(self):
        events = [json.loads(each.body) for each in list(self._site.requests) if each.path == "/event"]
        return sorted((each for each in events if each["number"] >= self._read), key=lambda each: each["number"])

    def _up_to_the_mark(self):
        events = self._unread()
        for index, event in enumerate(events):
            if event["number"] == self._read + index and (event["kind"], event.get("key")) == ("keyup", "F9"):
                return events[: index + 1]
        return None


def _is_mouse_mark(event):
    return event.get("button") == 4  # X's ninth


def picture(png):
    image = Image.open(io.BytesIO(png), formats=["PNG"])
    return image.convert("RGB")
