// One sandbox, running or ended: what it did, beside its policy and its family.

import { get, poll } from "./api.js";
import { table } from "./audit.js";
import { changesPanel } from "./changes.js";
import { controlChip, desktopPanel } from "./desktop.js";
import { fill, h, redraw, visible } from "./dom.js";
import { feed } from "./feed.js";
import { count, moment, size } from "./format.js";
import { chip, empty, facts, notice, sandboxLink, whose } from "./parts.js";
import { controls, cpuMeter, memoryMeter, stateChip, timeLeft } from "./sandboxes.js";
import { timeline } from "./timeline.js";

const ENDED_MS = 30_000;
const REVIEWS = {
  ask: "Asks when flagged",
  always: "Asks about everything",
  block: "Blocks what is flagged",
  log: "Only logs",
};

export function sandboxView({ id, query, signal, memory, refresh, setQuery }) {
  const [heading, screen, usage, policy, trouble] = [h("header.heading"), h("div"), h("div"), h("div"), h(".more")];
  const [tabs, gap, content, end, around] = [
    h("nav.tabs", { "aria-label": "Parts" }),
    h(".more"),
    h("div"),
    h("div"),
    h("div"),
  ];
  const side = h("section", { "aria-label": "About it" }, around, policy);
  const page = h("div", heading, trouble, h(".sandbox", usage, h(".story", screen, tabs, gap, content, end), side));
  const part = query.get("show") ?? "";
  const stop = new AbortController();
  const running = AbortSignal.any([signal, stop.signal]);

  function draw(box) {
    const { live } = box;
    memory.box = box;
    redraw(heading, [live?.state, live ? null : box.state], () => title(box, () => [reload(), refresh()]));
    const hasScreen = live?.is_desktop && live.state === "running";
    redraw(screen, hasScreen, () => hasScreen && desktopPanel(live.id, signal));
    redraw(usage, live, () => live && now(live));
    redraw(policy, [box.backend, live?.policy], () => rules(box));
    redraw(gap, box.started_at ?? null, () => !box.started_at && missingStart(box));
    redraw(end, [box.state, Boolean(live)], () => !live && ending(box));
    redraw(tabs, true, () => parts(id, part, box));
    redraw(content, true, () => (part === "changes" ? changesPanel(id) : actions(box)));
  }

  function actions({ sandbox, first, may_change: mayChange }) {
    const isTable = part === "connections";
    memory.look ??= isTable ? table(noConnections) : timeline(mayChange);
    memory.feed ??= feed(memory.look, { sandbox, first, ...(isTable && { kind: "connection" }) }, query);
    memory.feed.run(running, (given) => setQuery({ ...(part && { show: part }), ...given }));
    return memory.feed.element;
  }

  function complain(error) {
    if (error.status === 404) {
      stop.abort();
      fill(page, h("h1.unseen", "Sandbox"), empty("search", "No such sandbox", h("p", error.message)));
    } else {
      redraw(trouble, error.message, () => notice("bad", "This page may be out of date. ", error.message));
    }
  }

  // One that has ended seldom changes, and lies far back in the log.
  function watch(path, pause, show) {
    let lastAt = -Infinity;
    async function work() {
      if (!memory.box?.live && !memory.box?.may_change && Date.now() - lastAt < ENDED_MS) return;
      show(await get(path));
      lastAt = Date.now();
      redraw(trouble, null, () => null);
    }
    return poll(running, pause, work, complain);
  }

  const reload = watch(`sandboxes/${id}`, 1000, (box) => {
    const hasEnded = memory.box?.may_change && !box.may_change;
    if (running.aborted) return;
    draw(box);
    if (hasEnded) get(`sandboxes/${id}/surroundings`).then(showAround, complain);
  });
  const showAround = (found) => redraw(around, found, () => surroundings(found));
  watch(`sandboxes/${id}/surroundings`, 3000, showAround);
  if (memory.box) draw(memory.box);
  return Object.assign([page], { shown: () => memory.look?.restore?.() });
}

function title({ sandbox_id: name, live, state }, onChanged) {
  // While it runs, its viewer says who has control. A chip here would move the viewer's buttons.
  const mark = live
    ? [stateChip(live), live.state === "paused" && controlChip(live)]
    : state && chip(state.tone, visible(state.text));
  return [
    h("div", h("a.muted.small", { href: "#/sandboxes" }, "Sandboxes /"), h(".named", h("h1.id", visible(name)), mark)),
    live && controls(live, onChanged),
  ];
}

function parts(id, current, { policy }) {
  const hasChanges = policy?.project || policy?.mounts.some((mount) => mount.copy_on_write);
  const all = [["", "Timeline"], ["connections", "Connections"], hasChanges && ["changes", "Changes"]];
  const link = ([name, label]) =>
    h("a", { href: `#/sandboxes/${id}${name && `?show=${name}`}`, "aria-current": name === current && "page" }, label);
  return all.filter(Boolean).map(link);
}

const noConnections = () =>
  empty(
    "connection",
    "No connections",
    h("p", "Each is listed with the rule that decided it, and its secrets' names."),
  );

const missingStart = ({ is_pruned: isPruned }) =>
  notice(
    "warn",
    isPruned
      ? "Its start was pruned or rotated out of the log, so its earliest actions may be missing."
      : "The log has no start for it.",
  );

const panel = (name, pairs) => pairs.some((pair) => pair?.[1]) && h("section.card.panel", h("h2", name), facts(pairs));

const now = (live) =>
  panel("Now", [
    ["Memory", memoryMeter(live)],
    ["CPU", cpuMeter(live)],
    ["Time left", h("span.figure", timeLeft(live))],
  ]);

function surroundings({ parent, siblings, children, snapshots, ports, most }) {
  const lines = (all, draw) =>
    all.length > 0 && [
      all.map((each) => h("div", draw(each))),
      all.length >= most - 1 && h(".muted", "There may be older ones."),
    ];
  const member = ({ sandbox, sandbox_id: name }) => (sandbox ? sandboxLink(sandbox, name) : h("code", visible(name)));
  const snapshot = ({ name, time, size: bytes }) => [
    h("code", visible(name)),
    h(".muted.small", `${moment(time)}, ${size(bytes)}`),
  ];
  const address = ({ host, host_port: port }) => h("code", host ?? `127.0.0.1:${port}`);
  return [
    panel(
      "Open ports",
      ports.map((each) => [String(each.port), address(each)]),
    ),
    panel("Family", [
      ["Parent", parent && member(parent)],
      ["Siblings", lines(siblings, member)],
      ["Children", lines(children, member)],
      ["Snapshots", lines(snapshots, snapshot)],
    ]),
  ];
}

function rules({ live, started_at: started, policy: first, backend, metadata }) {
  const policy = first && { ...first, allowed_domains: (live?.policy ?? first).allowed_domains };
  const items = (names, none) =>
    names &&
    (names.length
      ? h(
          ".labels",
          names.map((name) => h("span.label", visible(name))),
        )
      : none);
  const mounts = policy?.mounts.map((mount) => `${mount.guest}${mount.writable ? " (writable)" : ""}`);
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
      ["Backend", live?.backend ?? backend],
      ...whose(metadata),
    ]),
    policy &&
      panel("Policy", [
        ["Review", REVIEWS[policy.review === "auto" ? auto : policy.review] ?? policy.review],
        ["Allowed domains", items(policy.allowed_domains, "None")],
        ["Secrets", items(policy.secrets && Object.keys(policy.secrets))],
        ["Project", policy.project && visible(policy.project)],
        ["Mounts", items(mounts, "None")],
        ["Paths", items(policy.paths, "None")],
        ["Modules", items(policy.modules, "None")],
        ["Commands", items(policy.commands, "None")],
        [
          "Packages",
          items(
            policy.extra_packages?.length ? [...(policy.packages ?? []), ...policy.extra_packages] : policy.packages,
            "None",
          ),
        ],
        ["Limits", limits(policy).map((limit) => h("div", limit))],
      ]),
  ];
}

function ending({ state, ending, may_change: mayChange }) {
  const said = (...words) => h("p.ending.muted", words);
  if (ending)
    return said(visible(state.text), ` on ${moment(ending.time)}. `, visible(ending.detail || ending.error || ""));
  if (state?.tone === "bad") return said("The process that made it is gone, and recorded no end.");
  return (
    mayChange &&
    state.tone === "plain" &&
    said("No end is recorded, and the process that made it cannot be seen from here.")
  );
}
