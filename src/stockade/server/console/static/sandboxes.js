// The sandboxes that are running.

import { api, get, poll } from "./api.js";
import { h, keyedList, redraw, visible } from "./dom.js";
import { count, size, span } from "./format.js";
import { chip, dialog, empty, labels, meter, notice, sandboxLink, searchBox, toast } from "./parts.js";

const HEADINGS = ["Sandbox", "Key", "Policy", "Memory", "CPU", "Time left"];
const FIRST_PROGRAM = `from e2b_code_interpreter import Sandbox

with Sandbox.create() as box:
    print(box.run_code("1 + 1").text)`;

export function sandboxesView({ signal, refresh }) {
  const [summary, rows, below] = [h("p.muted", "\u00a0"), h("tbody"), h("div")];
  const headings = h(
    "tr",
    HEADINGS.map((name) => h("th", name)),
    h("th", h("span.unseen", "Actions")),
  );
  const table = h(".card.scrolls", { hidden: true }, h("table.sandboxes", h("thead", headings), rows));
  const search = searchBox({
    placeholder: "Filter by id, key or metadata",
    "aria-label": "Filter",
    oninput: () => reload(),
  });
  const show = keyedList(rows, (box) => row(box, () => [reload(), refresh()]));

  const reload = poll(
    signal,
    1000,
    async () => {
      const { sandboxes, total, matching, memory } = await get("sandboxes", { text: search.input.value.trim() });
      summary.textContent = total
        ? `${total.toLocaleString()} running, with limits of ${size(memory)} in all`
        : "None running";
      table.hidden = !sandboxes.length;
      show(sandboxes);
      redraw(below, [total, matching], () => remark(total, matching, sandboxes.length));
    },
    (error) => error.status && redraw(below, error.message, () => notice("bad", error.message)),
  );

  return [h("header.heading", h("div", h("h1", "Sandboxes"), summary), search.element), table, below];
}

function remark(total, matching, shown) {
  if (!total) {
    const advice = h(
      "p",
      "Set the three variables that the server printed, and start one. It will appear here at once.",
    );
    return empty("box", "No sandboxes are running", advice, h("pre.snippet", FIRST_PROGRAM));
  }
  if (!matching) return empty("search", "No sandbox matches", h("p", "Those that have ended are in the audit trail."));
  return (
    matching > shown && h("p.more.muted", `These are the newest ${shown} of ${matching}. Filter to find the others.`)
  );
}

function row(box, onKilled) {
  const link = sandboxLink(box.id);
  link.dataset.row = "";
  const [waiting, memory, cpu, left] = [h("span"), h("td"), h("td"), h("td.figure")];
  const element = h(
    "tr",
    h("td", h(".named", link, box.is_desktop && chip("plain", "Desktop"), waiting), labels(box.metadata, 2)),
    h("td", box.key),
    h("td", h("div", box.template, h("span.muted", ` on ${box.backend}`)), h(".muted.small", reach(box.policy))),
    memory,
    cpu,
    left,
    h("td.actions", killButton(box, onKilled)),
  );
  function update(now) {
    redraw(waiting, now.waiting, () => now.waiting > 0 && chip("warn", `${now.waiting} waiting`));
    redraw(memory, now.memory, () => memoryMeter(now));
    redraw(cpu, now.cpu, () => cpuMeter(now));
    left.textContent = span(now.seconds_left);
  }
  return { element, update };
}

function reach({ allowed_domains: domains, mounts }) {
  const network = domains.includes("*")
    ? "Any public host"
    : domains.length
      ? count(domains.length, "allowed domain")
      : "No network";
  return mounts.length ? `${network}, ${count(mounts.length, "mount")}` : network;
}

export const memoryMeter = ({ memory, policy }) =>
  meter(memory / policy.memory, memory == null ? "–" : size(memory), size(policy.memory));

export const cpuMeter = ({ cpu, policy }) =>
  meter(cpu / policy.cpus, cpu == null ? "–" : `${Math.round((cpu / policy.cpus) * 100)}%`, count(policy.cpus, "core"));

export function killButton(box, onKilled) {
  async function onclick() {
    const warning = h(
      "p",
      "Its processes end at once, and its files are lost. ",
      h("code", visible(box.id)),
      ` belongs to the key ${box.key}.`,
    );
    const buttons = [h("button.button", "Cancel"), h("button.button.destructive", { value: "kill" }, "Kill sandbox")];
    if ((await dialog("Kill this sandbox?", warning, buttons)) !== "kill") return;
    await api("DELETE", `sandboxes/${encodeURIComponent(box.id)}`).then(
      () => toast(`Killed ${box.id}.`),
      (error) => toast(error.message, "bad"),
    );
    onKilled();
  }
  return h("button.button.danger", { onclick, "aria-label": `Kill ${box.id}` }, "Kill");
}
