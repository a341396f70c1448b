// The approval queue. What is on show never changes by itself, so a press cannot land on a request that was not read.

import { h, icon, keyedList, redraw, visible } from "./dom.js";
import { kindName } from "./entry.js";
import { count, span } from "./format.js";
import { empty } from "./parts.js";
import { review, severity } from "./review.js";

let lastShown = null;

export function approvalsView({ id, cameFromHere, overview, isOutOfTouch, follow, refresh, setAddress, signal }) {
  const [summary, pane, nothing] = [h("p.muted.unbroken"), h(".pane"), h("div")];
  const list = h("ul.queue", { "aria-label": "Waiting requests", onstep: ({ detail }) => step(detail) });
  const layout = h(".approvals", pane, list);
  const showList = keyedList(list, (request) => item(request, () => current?.id, choose));
  let current = null;
  let earlier = new Set(); // the requests above the current one, as long as that was in the list

  function choose(chosen, isSwap = false) {
    if (chosen === current?.id) return;
    current = chosen ? review(chosen, { isSwap, refresh, onDone: moveOn }) : null;
    earlier = new Set();
    lastShown = chosen;
    setAddress(chosen ? `#/approvals/${chosen}` : "#/approvals");
    pane.replaceChildren(current?.element ?? "");
    draw();
    // The focus leaves the buttons, so that a second Enter answers nothing.
    const row = list.querySelector("[aria-current]");
    row?.focus({ preventScroll: true });
    if (row) list.scrollTop = row.offsetTop - (list.clientHeight - row.offsetHeight) / 2;
    scrollTo(0, 0);
  }

  function neighbours() {
    const others = overview().approvals.filter((each) => each.id !== current?.id);
    return [others.findLast((each) => earlier.has(each.id)), others.find((each) => !earlier.has(each.id))];
  }

  function step(direction) {
    const next = neighbours()[direction > 0 ? 1 : 0];
    if (next) choose(next.id);
  }

  function moveOn() {
    const [above, below] = neighbours();
    if (!signal.aborted) choose((below ?? above)?.id);
  }

  function draw() {
    const all = overview().approvals;
    if (!current && all.length) return choose(all[0].id);
    const place = all.findIndex((each) => each.id === current?.id);
    if (place >= 0) earlier = new Set(all.slice(0, place).map((each) => each.id));
    const waiting = all.length ? `${count(all.length, "request")} waiting, oldest first` : "None waiting";
    summary.textContent = isOutOfTouch() ? "Out of touch with the server" : waiting;
    layout.hidden = !current;
    redraw(nothing, [Boolean(current), isOutOfTouch()], () => !current && (isOutOfTouch() ? unknown() : none()));
    showList(all);
    current?.update(all[place], isOutOfTouch());
  }

  follow(draw);
  // After the view is in the page, since choosing moves the focus.
  const wanted = id || (cameFromHere && lastShown);
  const isSwap = Boolean(cameFromHere && lastShown && wanted !== lastShown);
  const shown = () => wanted && choose(wanted, isSwap);
  return Object.assign([h("header.heading", h("div", h("h1", "Approvals"), summary)), layout, nothing], { shown });
}

const none = () =>
  empty(
    "shield",
    "Nothing is waiting",
    h("p", "When an agent's code is flagged, it stops here until an operator approves or denies it."),
  );

const unknown = () => empty("warning", "Requests may be waiting", h("p", "The server does not say."));

function item(request, currentId, choose) {
  const age = h("span.muted.figure");
  const button = h(
    "button",
    // The second half of a double click was meant for what was there before.
    { onclick: ({ detail }) => detail < 2 && choose(request.id) },
    h("span.between", h("strong", icon(request.kind), kindName(request.kind)), age),
    h("code", request.line > 1 && h("span.muted", `${request.line}: `), visible(request.summary)),
    h("span.between", h("span.muted", visible(request.key ?? request.sandbox_id)), severity(request.severity)),
  );
  function update(now) {
    age.textContent = span(now.seconds_waited);
    button.ariaCurrent = request.id === currentId() ? "true" : null;
  }
  return { element: h("li", button), update };
}
