// The approval queue. What is on show never changes by itself, so a click cannot land on a request that was not read.

import { api, get } from "./api.js";
import { fill, h, icon, keyedList, redraw, visible } from "./dom.js";
import { context, kindName } from "./entry.js";
import { count, span } from "./format.js";
import { listing } from "./listing.js";
import { chip, empty, facts, labels, notice, sandboxLink, toast } from "./parts.js";

// Longer than a double click, whose second half would otherwise answer the next request.
const UNARMED_MS = 700;
const SUBJECTS = {
  code: "Run this code?",
  command: "Run this command?",
  file: "Allow this file operation?",
  tool: "Allow this tool call?",
  connection: "Connect to this unlisted host?",
};

export function approvalsView({ id, overview, follow, refresh }) {
  const [summary, list, pane] = [h("p.muted"), h("ul.queue", { "aria-label": "Waiting requests" }), h(".pane")];
  const layout = h(".approvals", list, pane);
  const nothing = empty(
    "shield",
    "Nothing is waiting",
    h("p", "When an agent's code is flagged, it stops here until an operator approves or denies it."),
  );
  const answered = new Set();
  const waiting = () => overview().approvals.filter((each) => !answered.has(each.id));
  const showList = keyedList(list, (request) => item(request, () => current?.id, choose));
  let current = null;

  function choose(chosen) {
    current = chosen ? review(chosen, () => [answered.add(chosen), refresh(), choose(waiting()[0]?.id)]) : null;
    fill(pane, current?.element);
    draw();
  }

  function draw() {
    const all = waiting();
    if (!current && all.length) return choose(all[0].id);
    summary.textContent = all.length ? `${count(all.length, "request")} waiting, oldest first` : "None waiting";
    layout.hidden = !current;
    nothing.hidden = Boolean(current);
    showList(all);
    current?.update(all.find((each) => each.id === current.id));
  }

  follow(draw);
  if (id) choose(id);
  return [h("header.heading", h("div", h("h1", "Approvals"), summary)), layout, nothing];
}

function item(request, currentId, choose) {
  const age = h("span.muted.figure");
  const button = h(
    "button",
    { onclick: () => choose(request.id), "data-row": true },
    h(".between", h("strong", icon(request.kind), kindName(request.kind)), age),
    h("code", visible(request.summary)),
    h(".between", h("span.muted", request.key ?? request.sandbox_id), severity(request.severity)),
  );
  function update(now) {
    age.textContent = span(now.seconds_waited);
    button.ariaCurrent = request.id === currentId() ? "true" : null;
  }
  return { element: h("li", button), update };
}

const severity = (level) =>
  level
    ? chip(level === "high" ? "bad" : "warn", `${level[0].toUpperCase()}${level.slice(1)} risk`)
    : chip("plain", "Not flagged");

function review(id, onDone) {
  const element = h("article.card.review");
  const [left, controls] = [h("span.muted.figure"), h(".decide")];
  let form = null;

  const gone = (message) => [
    h("p", { role: "status" }, message),
    h("button.button", { onclick: onDone, "data-key": "a" }, "Continue"),
  ];

  async function decide(allow, scope, reason) {
    try {
      await api("POST", `approvals/${id}`, { allow, scope, reason: reason.trim() || null });
      toast(allow ? "Approved." : "Denied.");
      if (element.isConnected) onDone();
    } catch (error) {
      toast(error.message, "bad");
    }
  }

  get(`approvals/${id}`).then(
    (request) => {
      const code = listing(request.code, request.kind, request.findings);
      const origin = facts([
        ["Sandbox", sandboxLink(request.sandbox_id)],
        ["Key", request.key],
        ["Template", request.template],
        ["Metadata", Object.keys(request.metadata).length && labels(request.metadata)],
      ]);
      const isLong = code.querySelector("button.gap");
      form = buttons(request, decide);
      redraw(controls, true, () => form);
      const heading = h(
        "header.between",
        h(".named", h("h2", SUBJECTS[request.kind]), severity(request.severity)),
        left,
      );
      fill(
        element,
        heading,
        origin,
        isLong && notice("warn", `It has ${count(request.lines, "line")}, and not all are shown yet.`),
        code,
        context(request.details),
        controls,
      );
    },
    (error) => fill(element, fill(controls, gone(error.message))),
  );

  function update(now) {
    left.textContent = now?.seconds_left == null ? "" : `Denied in ${span(now.seconds_left)} if nobody answers`;
    if (form)
      redraw(controls, Boolean(now), () =>
        now ? form : gone("No longer waiting: it was answered elsewhere, withdrawn or timed out."),
      );
  }

  return { id, element, update };
}

function buttons(request, decide) {
  const reason = h("input", {
    placeholder: "Reason (optional); the agent sees it if you deny",
    "aria-label": "Reason",
    maxlength: 2000,
  });
  const button = (style, label, allow, scope, attributes) =>
    h(
      `button.button${style}`,
      { disabled: true, onclick: () => decide(allow, scope, reason.value), ...attributes },
      label,
    );
  const unflagged = request.kind === "connection" ? "this host and port" : `unflagged ${request.kind}`;
  const rules = request.rules.join(", ") || unflagged;
  const all = [
    button(".danger", [icon("cross"), "Deny"], false, "once", { "data-key": "d" }),
    button("", "Approve for this sandbox", true, "sandbox", {
      title: `Also approves, in this sandbox from now on: ${rules}`,
    }),
    button(".primary", [icon("check"), "Approve once"], true, "once", { "data-key": "a" }),
  ];
  setTimeout(() => all.forEach((each) => (each.disabled = false)), UNARMED_MS);
  return [reason, h(".buttons", all)];
}
