// A filtered list of the log's actions. Between its ends nothing is missing, and each end says if the log goes on.

import { get, poll } from "./api.js";
import { h, keyedList, redraw, visible } from "./dom.js";
import { kinds } from "./entry.js";
import { count } from "./format.js";
import { empty, notice, searchBox } from "./parts.js";

const DECISIONS = [
  ["", "Any decision"],
  ["refused", "Refused"],
  ["by_a_person", "Decided by a person"],
];
const TYPING_MS = 250;
const MOST_FOLLOWED = 1000;
const IDS_AT_ONCE = 100;

/**
 * `look` has `list`, the rows' parent, in `frame`; `make(row)`, as for keyedList; and `nothing()`. With its
 * `isAtEnd()` the newest is last, and new rows join by themselves. `fixed` are filters that the form does not offer.
 * It outlives its view, so that Back finds it as it was: `run` gives it to the next.
 */
export function feed(look, fixed, query) {
  const [summary, above, below] = [h("p.muted", { role: "status" }), h(".more"), h(".more")];
  const form = filters(fixed, query);
  const show = keyedList(look.list, look.make);
  let [state, timer, wake, onFilter] = [];

  function restart() {
    clearTimeout(timer);
    const given = Object.fromEntries([...new FormData(form)].filter(([, value]) => value));
    state = { given, rows: new Map(), before: null, through: null, wantsEarlier: true, hasNewer: false, error: null };
    onFilter?.(given);
    draw();
    wake?.();
  }

  async function update() {
    const ours = state;
    const ask = (more) => get("audit", { ...parameters(ours.given), ...fixed, ...more });
    try {
      await (ours.wantsEarlier ? goBack(ours, ask) : catchUp(ours, ask));
      ours.error = null;
    } catch (error) {
      ours.error = error.message;
    }
    draw();
  }

  async function goBack(ours, ask) {
    const [page, had] = [await ask({ before: ours.before }), ours.rows.size];
    for (const row of page.rows) ours.rows.set(row.id, row);
    ours.through ??= page.through;
    ours.before = page.before;
    ours.wantsEarlier = Boolean(page.before) && ours.rows.size === had;
    if (ours.wantsEarlier) wake();
  }

  async function catchUp(ours, ask) {
    let isBehind = false;
    if (!ours.hasNewer) {
      const page = await ask({ after: String(ours.through) });
      const fresh = page.rows.filter((row) => !ours.rows.has(row.id) && row.seq >= (ours.before ?? 0));
      const hasRoom = !ours.rows.size || (look.isAtEnd && (look.isAtEnd() || ours.rows.size < MOST_FOLLOWED));
      for (const row of page.rows) if (ours.rows.has(row.id)) ours.rows.set(row.id, row);
      if (hasRoom) for (const row of fresh) ours.rows.set(row.id, row);
      if (fresh.length && look.isAtEnd?.()) dropEarliest(ours);
      ours.hasNewer = fresh.length > 0 && !hasRoom;
      [ours.through, isBehind] = [page.through, page.is_behind && !ours.hasNewer];
    }
    if (isBehind) return void wake();
    // These can also change with no new record, as when their caller dies.
    const open = oldestFirst(ours).filter((row) => row.may_change);
    for (let start = 0; start < open.length; start += IDS_AT_ONCE) {
      const some = open.slice(start, start + IDS_AT_ONCE);
      const page = await get("audit", { ids: some.map((row) => row.id).join(), first: some[0].seq });
      for (const row of page.rows) ours.rows.set(row.id, row);
    }
  }

  function draw() {
    const { before, error, hasNewer, wantsEarlier, given } = state;
    const rows = look.isAtEnd ? oldestFirst(state) : oldestFirst(state).reverse();
    show(rows);
    look.frame.hidden = !rows.length;
    const size = rows.length ? `${count(rows.length, "entry", "entries")}${before ? " so far" : ""}` : null;
    const remark = error && (state.through == null ? "The search failed." : "This list may be out of date.");
    const newer = hasNewer && h("button.link", { onclick: restart }, "Show newer entries");
    redraw(summary, [size, wantsEarlier, remark, hasNewer], () => [
      size
        ? `${size}, ${look.isAtEnd ? "oldest" : "newest"} first. `
        : !error && (wantsEarlier ? "Searching…" : "No entries"),
      newer,
    ]);
    const onclick = () => [(state.wantsEarlier = true), draw(), wake()];
    const further = () =>
      h(
        "button.button",
        { onclick },
        wantsEarlier ? "Searching…" : look.isAtEnd ? "Show earlier" : "Look further back",
      );
    const [hasFurther, isEmpty] = [Boolean(before && rows.length), !rows.length && !wantsEarlier && !error];
    redraw(above, [remark, error, hasFurther, wantsEarlier], () => [
      error && h("div", { role: "alert" }, notice("bad", `${remark} `, visible(error), " Trying again.")),
      look.isAtEnd && hasFurther && further(),
    ]);
    redraw(below, [hasFurther, wantsEarlier, isEmpty, given], () =>
      isEmpty ? (Object.keys(given).length ? noMatch() : look.nothing()) : !look.isAtEnd && hasFurther && further(),
    );
  }

  form.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(restart, TYPING_MS);
  };
  form.onsubmit = (event) => [event.preventDefault(), restart()];
  restart();

  function run(signal, setQuery) {
    onFilter = (given) => signal.aborted || setQuery(given);
    wake = poll(signal, 1000, update);
  }
  return { element: h("div", form, summary, above, look.frame, below), run };
}

const oldestFirst = ({ rows }) => [...rows.values()].sort((a, b) => a.seq - b.seq);

function dropEarliest(state) {
  const all = oldestFirst(state);
  for (const row of all.slice(0, -MOST_FOLLOWED)) state.rows.delete(row.id);
  if (all.length > MOST_FOLLOWED) state.before = all.at(-MOST_FOLLOWED).seq;
}

function filters(fixed, query) {
  const search = searchBox({ name: "text", placeholder: "Search code, output and names", "aria-label": "Search" });
  const form = h(
    "form.filters",
    { role: "search" },
    search.element,
    !fixed.kind && select("kind", "Kind", [["", "Any kind"], ...kinds]),
    fixed.kind !== "sandbox" && select("decision", "Decision", DECISIONS),
    !fixed.sandbox && h("input", { type: "date", name: "day", "aria-label": "Day", max: "9999-12-30" }),
    !fixed.sandbox && h("button.button", "Refresh"),
  );
  for (const field of form.elements) if (query.has(field.name)) field.value = query.get(field.name);
  return form;
}

function parameters({ text, kind, decision, day }) {
  const start = day ? new Date(`${day}T00:00`) : null;
  const since = start?.toISOString();
  start?.setDate(start.getDate() + 1);
  const zone = text && Intl.DateTimeFormat().resolvedOptions().timeZone;
  return { text: text?.trim(), zone, kind, since, until: start?.toISOString(), ...(decision && { [decision]: true }) };
}

const select = (name, label, options) =>
  h(
    "select",
    { name, "aria-label": label },
    options.map(([value, text]) => h("option", { value }, text)),
  );

const noMatch = () =>
  empty(
    "search",
    "Nothing matches",
    h("p", "The search looks for exactly that text. Try less of it, or fewer filters."),
  );
