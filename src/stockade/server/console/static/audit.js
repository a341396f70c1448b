// The audit trail of all sandboxes, with its search.

import { get } from "./api.js";
import { fill, h, icon, visible } from "./dom.js";
import { details, kindName, kinds, outcome, verdict } from "./entry.js";
import { count, moment } from "./format.js";
import { empty, notice, sandboxLink, searchBox } from "./parts.js";

const HEADINGS = ["Time", "Sandbox", "Kind", "What", "Decision", "Outcome"];
const DECISIONS = [
  ["", "Any decision"],
  ["refused", "Refused"],
  ["by_a_person", "Decided by a person"],
];
const TYPING_MS = 250;

export function auditView({ query, signal, overview }) {
  const [summary, rows, below] = [h("p.muted", { role: "status" }, "\u00a0"), h("div"), h(".more")];
  const table = h(
    ".card.scrolls",
    { hidden: true },
    h(
      ".trail",
      h(
        ".columns",
        HEADINGS.map((name) => h("span", name)),
      ),
      rows,
    ),
  );
  const search = searchBox({
    name: "text",
    placeholder: "Search code, output, metadata and names",
    "aria-label": "Search",
  });
  const form = h(
    "form.filters",
    { role: "search", oninput: restartSoon, onsubmit: (event) => [event.preventDefault(), restart()] },
    search.element,
    select("kind", "Kind", [["", "Any kind"], ...kinds]),
    select("decision", "Decision", DECISIONS),
    h("input", { type: "date", name: "day", "aria-label": "Day", max: "9999-12-30" }),
    h("button.button", "Refresh"),
  );
  for (const field of form.elements) if (query.has(field.name)) field.value = query.get(field.name);
  let timer, seen;

  function restartSoon() {
    clearTimeout(timer);
    timer = setTimeout(restart, TYPING_MS);
  }

  function restart() {
    clearTimeout(timer);
    if (signal.aborted) return;
    const given = [...new FormData(form)].filter(([, value]) => value);
    history.replaceState(null, "", `#/audit${given.length ? "?" : ""}${new URLSearchParams(given)}`);
    seen = new Set();
    load(Object.fromEntries(given), null, seen);
  }

  async function load(given, before, ours) {
    const page = await get("audit", { ...parameters(given), before }).catch((error) => ({ error }));
    if (ours !== seen) return;
    if (page.error) return fill(below, notice("bad", page.error.message));
    if (!before) fill(rows);
    const waiting = new Set(overview().approvals.map((each) => each.id));
    for (const each of page.rows)
      if (!seen.has(each.id) && seen.add(each.id)) rows.append(row(each, waiting.has(each.id)));
    table.hidden = !seen.size;
    summary.textContent = seen.size
      ? `${count(seen.size, "entry", "entries")}${page.before ? " so far" : ""}, newest first`
      : "No entries";
    const more = h("button.button", { onclick: () => load(given, page.before, ours) }, "Look further back");
    fill(below, page.before ? more : !seen.size && nothing(Object.keys(given).length));
  }

  restart();
  return [h("header.heading", h("div", h("h1", "Audit trail"), summary)), form, table, below];
}

function parameters({ text, kind, decision, day }) {
  const start = day && new Date(`${day}T00:00`);
  const since = start?.toISOString();
  start?.setDate(start.getDate() + 1);
  return { text: text?.trim(), kind, since, until: start?.toISOString(), ...(decision && { [decision]: true }) };
}

const select = (name, label, options) =>
  h(
    "select",
    { name, "aria-label": label },
    options.map(([value, text]) => h("option", { value }, text)),
  );

const nothing = (isFiltered) =>
  isFiltered
    ? empty(
        "search",
        "Nothing matches",
        h("p", "The search looks for exactly that text. Try less of it, or fewer filters."),
      )
    : empty(
        "list",
        "Nothing is recorded yet",
        h("p", "Every cell, command, file operation and connection is recorded here before it runs."),
      );

function row(entry, isWaiting) {
  const full = details();
  const summary = h(
    "summary.columns",
    { "data-row": true },
    h("time.muted.figure", { datetime: entry.time, title: entry.time }, moment(entry.time)),
    h("span", entry.sandbox && sandboxLink(entry.sandbox, entry.sandbox_id)),
    h("span.kind", icon(entry.kind), kindName(entry.kind)),
    h(
      "span.what",
      h("code", visible(entry.first_line)),
      entry.lines > 1 && h("span.muted.small", `+${entry.lines - 1}`),
    ),
    h("span", verdict(entry, isWaiting) ?? (entry.decision && h("span.muted", "Allowed"))),
    h("span", outcome(entry, entry.is_live)),
  );
  return h("details", { ontoggle: () => full.load(entry) }, summary, full);
}
