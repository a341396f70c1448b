// What a sandbox did to a project, as a diff. All of it came from the sandbox.

import { get } from "./api.js";
import { fill, h, visible } from "./dom.js";
import { clock, count } from "./format.js";
import { chip, empty, notice } from "./parts.js";

const OPEN_LINES = 3000;
const TONES = { created: "good", modified: "plain", deleted: "bad" };

export function changesPanel(id) {
  const content = h("div", h("p.muted", "Comparing…"));
  const taken = h("span.muted", { role: "status" });
  async function load() {
    try {
      const { folders } = await get(`sandboxes/${id}/changes`);
      taken.textContent = `As they were at ${clock(Date.now())}`;
      fill(content, folders.length ? folders.map(folder) : none());
    } catch (error) {
      taken.textContent = "";
      fill(content, notice("bad", visible(error.message)));
    }
  }
  load();
  return h("div", h(".filters.between", taken, h("button.button", { onclick: load }, "Refresh")), content);
}

const none = () =>
  empty("file", "No changes are kept", h("p", "A sandbox discards them as it closes, unless keep_changes is set."));

function folder({ id, project, is_applied: isApplied, total, files, patch, commits, left_out: leftOut }) {
  const [lines, command] = [patch.split("\n").slice(0, -1), (verb) => h("code", `stockade changes ${verb} ${id}`)];
  const isCut = total > files.length || files.some((each) => !each.is_in_patch);
  const advice = isApplied ? "They were applied." : ["Nothing reaches the project until ", command("apply"), "."];
  return h(
    "section.card.changes",
    h("header", h("h2", visible(project)), h("p.muted", `${count(total, "file")} to apply. `, advice)),
    isCut && notice("warn", "It is too large to show whole. See ", command("show"), "."),
    h(
      "ul",
      files.map(file),
      commits.map((each) => h("li.named", chip("plain", "commit"), h("code", visible(each)))),
      leftOut.map(([path, why]) => h("li.named", chip("warn", "left out"), h("code", visible(path)), visible(why))),
    ),
    sections(lines).map((each) => diff(each, lines.length <= OPEN_LINES)),
  );
}

const file = ({ path, kind, mark, conflict, is_in_patch: isInPatch }) =>
  h(
    "li.named",
    chip(TONES[kind], kind),
    h("code", visible(path)),
    mark && chip("warn", "Marked: ", visible(mark)),
    conflict && chip("bad", "The host changed it too"),
    !isInPatch && chip("warn", "Not shown"),
  );

/** A file's own lines each have a sign in front, so none can pass for a heading. */
function sections(lines) {
  const found = [];
  for (const line of lines) {
    if (line.startsWith("diff --git ")) found.push([]);
    found.at(-1)?.push(line);
  }
  return found;
}

function diff([heading, ...rest], isOpen) {
  const body = h(".listing.described");
  const element = h("details", { open: isOpen }, h("summary", h("code", visible(heading.slice(11)))), body);
  function draw() {
    const [binary, start] = [rest.indexOf("GIT binary patch"), rest.findIndex((text) => text.startsWith("@@"))];
    const about = rest.slice(0, Math.max(binary, start) < 0 ? undefined : Math.max(binary, start));
    const line = (text, style) => h(`.line.${style}`, h("code", visible(text)));
    fill(
      body,
      about.filter((text) => !/^(index|---|\+\+\+) /.test(text)).map((text) => line(text, "muted")),
      binary >= 0 && line("A binary file", "muted"),
      start >= 0 &&
        rest.slice(start).map((text) => line(text, { "+": "added", "-": "removed", " ": "same" }[text[0]] ?? "muted")),
    );
  }
  if (isOpen) draw();
  else element.addEventListener("toggle", draw, { once: true });
  return element;
}
