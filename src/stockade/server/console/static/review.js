// One request, and the buttons that answer it. Once drawn, nothing above or among the buttons changes its size.
// What became of it is only ever told from the server's log, never from which button was pressed.

import { api, get } from "./api.js";
import { fill, h, icon, prose, redraw, visible } from "./dom.js";
import { context } from "./entry.js";
import { count, span } from "./format.js";
import { listing } from "./listing.js";
import { chip, facts, labels, notice, sandboxLink, toast } from "./parts.js";

// Longer than a double click, whose second half would otherwise answer the next request.
const UNARMED_MS = 700;
// After a slower reply the person may be reaching for something, so the page does not move on by itself.
const PROMPT_MS = 3000;
const PATIENCE_MS = 10_000;
const SUBJECTS = {
  code: "Run this code?",
  command: "Run this command?",
  file: "Allow this file operation?",
  tool: "Allow this tool call?",
  connection: "Connect to this unlisted host?",
};

export const severity = (level) =>
  level
    ? chip(level === "high" ? "bad" : "warn", `${level[0].toUpperCase()}${level.slice(1)} risk`)
    : chip("plain", "Not flagged");

export function review(id, { isSwap, refresh, onDone }) {
  const [left, body] = [h("p.muted.unbroken.left", "\u00a0"), h("div", h("p.muted.loading", "Loading…"))];
  const status = h(".status", { role: "status" });
  const swap = isSwap && notice("warn", "This is not the request that you were looking at.");
  const element = h("article.card.review", { onwant: ({ detail }) => want(detail) }, swap, body, status);
  const state = { isLoaded: false, isArmed: false, isGone: false, sentAt: null, remark: null, ending: null };
  let [buttons, isFetching, wantedKey] = [[], false, null];

  const mayAnswer = () => state.isArmed && !state.sentAt && !state.isGone && !state.ending;

  function draw(change) {
    Object.assign(state, change);
    for (const each of buttons) each.ariaDisabled = mayAnswer() ? null : "true";
    const next = () => h("button.button", { onclick: onDone }, "Continue");
    const remark = state.sentAt ? "Sending your answer…" : state.isGone ? "No longer waiting." : state.remark;
    redraw(status, [state.ending, remark], () =>
      state.ending ? [h("p", "No longer waiting. ", prose(state.ending)), next()] : remark && h("p", visible(remark)),
    );
  }

  function want(key) {
    wantedKey = state.isLoaded ? null : key;
    element.querySelector(`[data-key=${key}]`)?.focus();
  }

  function show(request) {
    const reason = h("input", { placeholder: "Reason (optional); a denial passes it on", "aria-label": "Reason" });
    reason.maxLength = 2000;
    const button = (style, label, allow, scope, attributes) =>
      h(`button.button${style}`, { onclick: () => answer({ allow, scope }, reason.value), ...attributes }, label);
    const grant = request.grants.length > 0 && h("p.grant", { id: "grant" }, granted(request));
    buttons = [
      button(".danger", [icon("cross"), "Deny"], false, "once", { "data-key": "d" }),
      button(".primary", [icon("check"), "Approve once"], true, "once", { "data-key": "a" }),
      grant && button("", "Approve for this sandbox", true, "sandbox", { "aria-describedby": "grant" }),
    ].filter(Boolean);
    const controls = h(".decide", reason, h(".buttons", buttons.slice(0, 2)), grant && h(".wider", grant, buttons[2]));
    controls.addEventListener("keydown", (event) => event.repeat && event.target !== reason && event.preventDefault());
    fill(body, described(request, left), controls);
    draw({ isLoaded: true, remark: null });
    if (wantedKey) want(wantedKey);
    // A hidden tab gets no frame.
    requestAnimationFrame(() => setTimeout(() => draw({ isArmed: true }), UNARMED_MS));
  }

  async function answer(given, reason) {
    if (!state.isArmed) return draw({ remark: "Not sent: it had only just appeared. Read it, and press again." });
    if (!mayAnswer()) return;
    draw({ sentAt: Date.now(), remark: null });
    try {
      const { action } = await api("POST", `approvals/${id}`, { ...given, reason: reason.trim() || null }, PATIENCE_MS);
      await refresh();
      toast(`${action.verdict.text}.`, action.decision?.allow ? "good" : "bad");
      if (element.isConnected && !state.ending && Date.now() - state.sentAt < PROMPT_MS) return onDone();
      draw({ sentAt: null, isGone: true });
    } catch (error) {
      const remark = error.status ? error.message : "Your answer may not have arrived. The request stays here.";
      if (!element.isConnected) toast(remark, "bad");
      draw({ sentAt: null, remark, isGone: state.isGone || error.status === 404 });
    }
    catchUp();
  }

  /** Fetches what is missing: the request, or what became of it. Each update tries again. */
  async function catchUp() {
    const isBeingAnswered = state.sentAt && Date.now() - state.sentAt < PROMPT_MS;
    if (isFetching || state.ending || isBeingAnswered || (state.isLoaded && !state.isGone)) return;
    isFetching = true;
    try {
      if (state.isGone) {
        const { action } = await get(`approvals/${id}/decision`, {}, PATIENCE_MS);
        if (!state.isLoaded) fill(body, action && listing(action.first_line, action.kind));
        if (action?.may_change && !action.decision) draw({ isGone: false });
        else draw({ ending: told(action) });
      } else {
        show(await get(`approvals/${id}`, {}, PATIENCE_MS));
      }
    } catch (error) {
      draw(error.status === 404 ? { isGone: true } : { remark: error.message });
    }
    isFetching = false;
  }

  function update(now, isOutOfTouch) {
    const isTimed = !isOutOfTouch && now?.seconds_left != null;
    left.textContent = isTimed ? `Denied in ${span(now.seconds_left)} if nobody answers` : "\u00a0";
    if (!now && !isOutOfTouch) draw({ isGone: true });
    catchUp();
  }

  return { id, element, update };
}

function described(request, left) {
  const code = listing(request.code, request.kind, request.findings);
  const isLong = code.querySelector("button.gap");
  return [
    h("header", h(".named", h("h2", SUBJECTS[request.kind]), severity(request.severity)), left),
    facts([
      ["Sandbox", sandboxLink(request.sandbox_id)],
      ["Key", request.key],
      ["Template", request.template],
      ["Metadata", Object.keys(request.metadata).length && labels(request.metadata)],
    ]),
    isLong && notice("warn", `It has ${count(request.lines, "line")}, and not all are shown yet.`),
    code,
    context(request.details),
  ];
}

function granted({ kind, grants, rules }) {
  const names = grants.map((name, index) => [index ? ", " : "", h("code", visible(name))]);
  const what = rules.length ? ["whatever is flagged only as ", names] : `every unflagged request of the kind “${kind}”`;
  return [
    "Or also approve, in this sandbox, ",
    kind === "connection" ? "this host and port" : what,
    ", waiting or later.",
  ];
}

function told(action) {
  if (!action) return "The audit log has no such request.";
  const more = action.decision ? action.decision.reason : action.result?.text;
  return `${action.verdict.text}${more ? `: ${more}` : ""}.`;
}
