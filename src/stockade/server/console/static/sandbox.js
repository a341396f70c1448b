// One sandbox, running or ended: its timeline beside its policy.

import { get, poll } from "./api.js";
import { desktopPanel } from "./desktop.js";
import { fill, h, icon, keyedList, redraw, visible } from "./dom.js";
import { details, kindName, outcome, verdict, wasRefused } from "./entry.js";
import { clock, count, moment, size, span } from "./format.js";
import { chip, empty, facts, labels, notice, toast } from "./parts.js";
import { cpuMeter, killButton, memoryMeter } from "./sandboxes.js";

const REVIEWS = {
  ask: "Asks when flagged",
  always: "Asks about everything",
  block: "Blocks what is flagged",
  log: "Only logs",
};

export function sandboxView({ id, signal, overview, refresh }) {
  const [heading, screen, usage, policy, trouble] = [h("header.heading"), h("div"), h("div"), h("div"), h("div")];
  const [earlier, list, end] = [h(".more"), h("ol.timeline", { "aria-label": "Timeline" }), h("div")];
  const page = h(
    "div",
    heading,
    trouble,
    h(".sandbox", h("div", screen, earlier, list, end), h("aside", usage, policy)),
  );
  const entries = new Map();
  const stop = new AbortController();
  let box, oldest;
  const show = keyedList(list, () => entry(() => Boolean(box.live), overview));

  async function load(before) {
    const found = await get("audit", { sandbox: box.sandbox, first: box.first, before });
    for (const row of found.rows) entries.set(row.id, row);
    show([...entries.values()].filter((row) => row.kind !== "sandbox").sort((a, b) => a.seq - b.seq));
    return found;
  }

  function offerEarlier(before) {
    const onclick = () =>
      load(before).then(
        (found) => offerEarlier(found.before),
        (error) => toast(error.message, "bad"),
      );
    oldest = before;
    fill(earlier, before && h("button.button", { onclick }, "Show earlier"));
  }

  async function update() {
    box = await get(`sandboxes/${id}`);
    const { live } = box;
    fill(trouble);
    redraw(heading, Boolean(live), () => title(box, () => [reload(), refresh()]));
    redraw(screen, Boolean(live), () => live?.is_desktop && desktopPanel(live.id));
    redraw(usage, live, () => live && now(live));
    redraw(policy, Boolean(live), () => rules(box));
    const known = new Set(entries.keys());
    const found = await load();
    // A burst of more than a page leaves a gap, which going back from here fills.
    if (oldest === undefined || !found.rows.some((row) => known.has(row.id))) offerEarlier(found.before);
    redraw(end, [box.ending, Boolean(live), list.children.length > 0], () => ending(box, list.children.length));
    if (box.ending) stop.abort();
  }

  const reload = poll(AbortSignal.any([signal, stop.signal]), 1500, update, (error) => {
    if (error.status === 404) {
      stop.abort();
      fill(page, empty("search", "No such sandbox", h("p", error.message)));
    } else if (error.status) {
      fill(trouble, notice("bad", error.message));
    }
  });
  return page;
}

function title(box, onKilled) {
  const state = box.live ? chip("good", "Running") : chip("plain", "Ended");
  const name = h(".named", h("h1.id", visible(box.sandbox_id)), state);
  return [
    h("div", h("a.muted.small", { href: "#/sandboxes" }, "Sandboxes /"), name),
    box.live && killButton(box.live, onKilled),
  ];
}

const panel = (name, pairs) => h("section.card.panel", h("h2", name), facts(pairs));

const now = (live) =>
  panel("Now", [
    ["Memory", memoryMeter(live)],
    ["CPU", cpuMeter(live)],
    ["Time left", h("span.figure", span(live.seconds_left))],
  ]);

function rules({ live, started_at: started, policy, backend, metadata }) {
  const items = (names, none) =>
    names &&
    (names.length
      ? h(
          ".labels",
          names.map((name) => h("span.label", visible(name))),
        )
      : none);
  const mounts = policy?.mounts.map((mount) => `${mount.guest}${mount.writable ? " (writable)" : ""}`);
  const { api_key: key, template, ...own } = metadata;
  const auto = policy?.mounts.some((mount) => mount.writable) ? "ask" : live && "log";
  const limits = ({ memory, cpus, disk, processes }) => [
    `${size(memory)} of memory`,
    count(cpus, "core"),
    `${size(disk)} of disk`,
    count(processes, "process", "processes"),
  ];
  return [
    panel("Origin", [
      ["Started", started && moment(started)],
      ["Key", key && visible(key)],
      ["Template", template && visible(template)],
      ["Backend", live?.backend ?? backend],
      ["Metadata", Object.keys(own).length && labels(own)],
    ]),
    policy &&
      panel("Policy", [
        ["Review", REVIEWS[policy.review === "auto" ? auto : policy.review] ?? policy.review],
        ["Allowed domains", items(policy.allowed_domains, "None")],
        ["Mounts", items(mounts, "None")],
        ["Paths", items(policy.paths, "None")],
        ["Modules", items(policy.modules, "None")],
        ["Commands", items(policy.commands, "None")],
        ["Packages", items(policy.extra_packages?.length ? [...(policy.packages ?? []), ...policy.extra_packages] : policy.packages, "None")],
        ["Limits", limits(policy).map((limit) => h("div", limit))],
      ]),
  ];
}

function ending({ live, ending }, actions) {
  if (live)
    return (
      !actions &&
      empty("code", "Nothing has run yet", h("p", "Its code, output and figures will appear here as they happen."))
    );
  if (!ending)
    return h("p.ending.muted", "No end is recorded. It belongs to another process, or that process was killed.");
  const why = { closed: "Closed", lifetime: "Its lifetime ran out" }[ending.reason] ?? `Ended (${ending.reason})`;
  return h("p.ending.muted", `${why} on ${moment(ending.time)}. `, visible(ending.detail ?? ""));
}

function entry(isLive, overview) {
  const [element, marker, head, full] = [
    h("li", { tabindex: -1, "data-row": true }),
    h(".marker"),
    h("header"),
    details(),
  ];
  fill(element, marker, h(".card", head, full));
  function update(row) {
    const isWaiting = overview().approvals.some((each) => each.id === row.id);
    element.classList.toggle("refused", wasRefused(row));
    redraw(marker, row.kind, () => icon(row.kind));
    redraw(head, [row, isWaiting, isLive()], () => [
      h("strong", kindName(row.kind)),
      isWaiting ? h("a", { href: `#/approvals/${row.id}` }, verdict(row, true)) : verdict(row, false),
      outcome(row, isLive()),
      h("time.muted.figure", { datetime: row.time, title: row.time }, clock(row.time)),
    ]);
    full.load(row);
  }
  return { element, update };
}
