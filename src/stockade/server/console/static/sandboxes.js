// The server's sandboxes, running and paused.

import { api, get, poll } from "./api.js";
import { controlChip, handBackButton } from "./desktop.js";
import { h, keyedList, redraw, visible } from "./dom.js";
import { count, size, span } from "./format.js";
import { chip, dialog, empty, labels, meter, notice, sandboxLink, searchBox, toast } from "./parts.js";

const HEADINGS = ["Sandbox", "Key", "Policy", "Memory", "CPU", "Time left"];
const STATES = [
  ["", "Any state"],
  ["running", "Running"],
  ["paused", "Paused"],
];
const FIRST_PROGRAM = `from e2b_code_interpreter import Sandbox

with Sandbox.create() as box:
    print(box.run_code("1 + 1").text)`;

export function sandboxesView({ signal, refresh, query, setQuery }) {
  const [summary, rows, trouble, below] = [h("p.muted.unbroken", "\u00a0"), h("tbody"), h(".more"), h("div")];
  const headings = h(
    "tr",
    HEADINGS.map((name) => h("th", name)),
    h("th", h("span.unseen", "Actions")),
  );
  const table = h(".card", { hidden: true }, h("table.sandboxes", h("thead", headings), rows));
  const search = searchBox({ placeholder: "Filter by id, key or metadata", "aria-label": "Filter" });
  const state = h(
    "select",
    { "aria-label": "State" },
    STATES.map(([value, text]) => h("option", { value }, text)),
  );
  [search.input.value, state.value] = [query.get("text") ?? "", query.get("state") ?? ""];
  const wanted = () =>
    Object.entries({ text: search.input.value.trim(), state: state.value }).filter(([, each]) => each);
  const show = keyedList(rows, (box) => row(box, () => [reload(), refresh()]));
  let answered; // the filter that the rows are for

  const reload = poll(
    signal,
    1000,
    async () => {
      const asked = wanted();
      const { sandboxes, total, paused, matching, memory } = await get("sandboxes", Object.fromEntries(asked));
      const running = total ? `${total.toLocaleString()} running, with limits of ${size(memory)}` : "None running";
      summary.textContent = paused ? `${running}; ${paused.toLocaleString()} paused` : running;
      [answered, table.hidden] = [String(asked), !sandboxes.length];
      show(sandboxes);
      redraw(trouble, null, () => null);
      redraw(below, [total + paused, matching], () => remark(total + paused, matching, sandboxes.length));
    },
    (error) => {
      table.hidden ||= answered !== String(wanted());
      redraw(below, null, () => null);
      redraw(trouble, error.message, () => notice("bad", "This list may be out of date. ", error.message));
    },
  );

  const filters = h(".filters", { oninput: () => [setQuery(wanted()), reload()] }, search.element, state);
  return [h("header.heading", h("div", h("h1", "Sandboxes"), summary), filters), trouble, table, below];
}

function remark(total, matching, shown) {
  if (!total) {
    const advice = h("p", "Set the variables that the server printed, and start one. It will appear here at once.");
    return empty("box", "No sandboxes are running", advice, h("pre.snippet", FIRST_PROGRAM));
  }
  if (!matching) return empty("search", "No sandbox matches", h("p", "Those that have ended are in the audit trail."));
  return matching > shown && h("p.more.muted", `These are ${shown} of ${matching}. Filter to find the others.`);
}

function row(box, onChanged) {
  const link = sandboxLink(box.id);
  link.dataset.row = "";
  const cell = (name, style) => h(`td.${style}`, { "data-name": name });
  const [marks, policy, actions] = [h("span.labels"), cell("Policy", "policy"), h("td.actions")];
  const [memory, cpu, left] = [cell("Memory", "usage"), cell("CPU", "usage"), cell("Time left", "time")];
  const element = h(
    "tr",
    h("td.name", h(".named", link, marks), labels(box.metadata, 2)),
    h("td", { "data-name": "Key" }, box.key ?? "(revoked)"),
    [policy, memory, cpu, left, actions],
  );
  function update(now) {
    redraw(marks, [now.state, now.waiting, now.ports, now.control], () => [
      now.state !== "running" && stateChip(now),
      now.is_desktop && chip("plain", "Desktop"),
      now.parent && chip("plain", "Fork"),
      now.ports.length > 0 && chip("plain", count(now.ports.length, "port")),
      now.waiting > 0 && chip("warn", `${now.waiting} waiting`),
      controlChip(now),
      handBackButton(now, onChanged),
    ]);
    redraw(policy, [now.backend, now.policy], () => [
      h("div", now.template, now.backend && h("span.muted", ` on ${now.backend}`)),
      h(".muted.small", reach(now.policy)),
    ]);
    redraw(memory, [now.state, now.memory], () => memoryMeter(now));
    redraw(cpu, [now.state, now.cpu], () => cpuMeter(now));
    left.textContent = timeLeft(now);
    redraw(actions, now.state === "paused", () => controls(now, onChanged));
  }
  return { element, update };
}

export const stateChip = ({ state }) =>
  ({
    running: chip("good", "Running"),
    paused: chip("warn", "Paused"),
    saved: chip("plain", "On disk until its next call"),
  })[state];

export function timeLeft({ state, seconds_left: seconds }) {
  if (state !== "paused") return span(seconds);
  return seconds == null ? "Kept" : `Kept for ${span(seconds)}`;
}

function reach({ allowed_domains: domains, mounts }) {
  const network = domains.includes("*")
    ? "Any public host"
    : domains.length
      ? count(domains.length, "allowed domain")
      : "No network";
  return mounts.length ? `${network}, ${count(mounts.length, "mount")}` : network;
}

export function memoryMeter({ state, memory, policy, size: stored }) {
  if (state !== "running") return stored ? `${size(stored)} on disk` : "Frozen";
  return meter(memory / policy.memory, memory == null ? "–" : size(memory), size(policy.memory));
}

export function cpuMeter({ state, cpu, policy }) {
  if (state !== "running") return "–";
  return meter(
    cpu / policy.cpus,
    cpu == null ? "–" : `${Math.round((cpu / policy.cpus) * 100)}%`,
    count(policy.cpus, "core"),
  );
}

/** Each asks first, since rows move as sandboxes come and go, and a button's meaning changes with the state. */
export function controls(box, onChanged) {
  function button(verb, style, method, path, warning, done) {
    async function onclick() {
      const about = h("p", `${warning} `, h("code", visible(box.id)), ` belongs to the key ${box.key}.`);
      const sure = h(
        `button.button.${style === ".danger" ? "destructive" : "primary"}`,
        { value: "yes" },
        `${verb} sandbox`,
      );
      if ((await dialog(`${verb} this sandbox?`, about, [h("button.button", "Cancel"), sure])) !== "yes") return;
      await api(method, `sandboxes/${encodeURIComponent(box.id)}${path}`).then(
        () => toast(`${done} ${box.id}.`),
        (error) => toast(error.status ? error.message : `${error.message} It may still have happened.`, "bad"),
      );
      onChanged();
    }
    return h(`button.button${style}`, { onclick, "aria-label": `${verb} ${box.id}` }, verb);
  }
  return h(
    ".buttons",
    box.state === "paused"
      ? button("Resume", "", "POST", "/resume", "It goes on, with a new timeout.", "Resumed")
      : button("Pause", "", "POST", "/pause", "A cell is interrupted after 10 s. Its client can resume it.", "Paused"),
    button("Kill", ".danger", "DELETE", "", "Its processes end at once, and its files are lost.", "Killed"),
  );
}
