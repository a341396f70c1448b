// The audit trail of all sandboxes, as a table.

import { h, icon, redraw, visible } from "./dom.js";
import { details, kindName, notes, result, verdict } from "./entry.js";
import { feed } from "./feed.js";
import { moment } from "./format.js";
import { empty, sandboxLink } from "./parts.js";

const HEADINGS = ["Time", "Sandbox", "Kind", "What", "Decision", "Outcome"];

export const auditView = listView("Audit trail", {}, () =>
  empty(
    "list",
    "Nothing is recorded yet",
    h("p", "Every cell, command, file operation and connection is recorded here before it runs."),
  ),
);

/** Where there is no server to ask, the log says which sandboxes there are. */
export const loggedSandboxesView = listView("Sandboxes", { kind: "sandbox" }, () =>
  empty("box", "No sandbox is recorded yet", h("p", "Those of the library and the command line will appear here.")),
);

function listView(title, fixed, nothing) {
  return ({ query, signal, memory, setQuery }) => {
    memory.feed ??= feed(table(nothing), fixed, query);
    memory.feed.run(signal, setQuery);
    return [h("header.heading", h("h1", title)), memory.feed.element];
  };
}

export function table(nothing) {
  const list = h("div");
  const headings = HEADINGS.map((name) => h("span", name));
  return { list, frame: h(".card.trail", h(".columns", { "aria-hidden": "true" }, headings), list), make, nothing };
}

function make() {
  const [line, full] = [h(".columns"), details()];
  let entry;
  // The whole line is a target for the mouse; the button is there for the keyboard.
  const opener = h("button.opener", { "data-row": true, "aria-expanded": "false" });
  full.hidden = true;
  line.onclick = (event) => {
    if (event.target.closest("a")) return;
    full.hidden = !full.hidden;
    opener.ariaExpanded = String(!full.hidden);
    if (!full.hidden) full.load(entry);
  };
  const cells = ["span", "span", "span.kind", "span", "span"].map((name) => h(name));
  const what = h("span.what");
  line.append(...cells.slice(0, 3), what, ...cells.slice(3));

  function update(row) {
    if (entry === row) return;
    entry = row;
    const contents = [
      () => h("time.muted.figure", { datetime: row.time }, moment(row.time)),
      () => row.sandbox && sandboxLink(row.sandbox, row.sandbox_id),
      () => [icon(row.kind), kindName(row.kind)],
      () => verdict(row),
      () => result(row),
    ];
    const states = [row.time, row.sandbox, row.kind, row.verdict, row.result];
    cells.forEach((cell, index) => redraw(cell, states[index], contents[index]));
    redraw(opener, row.first_line, () => [
      h("code", row.first_line ? visible(row.first_line) : h("span.muted", "(empty)")),
      row.lines > 1 && h("span.muted.small", `+${row.lines - 1}`),
    ]);
    redraw(what, row.notes, () => [opener, notes(row)]);
    if (!full.hidden) full.load(row);
  }
  return { element: h(".entry", line, full), update };
}
