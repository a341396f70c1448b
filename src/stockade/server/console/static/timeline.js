// A sandbox's actions in full, the newest last. It follows its end until the reader scrolls away from there.

import { fill, h, icon, redraw } from "./dom.js";
import { details, kindName, notes, result, verdict, wasRefused } from "./entry.js";
import { clock } from "./format.js";
import { empty } from "./parts.js";

const NEAR_END = 24; // pixels

export function timeline(follows) {
  const list = h("ol.timeline");
  const frame = h("section.scroller", { "aria-label": "Timeline", tabindex: 0, onscroll }, list);
  let place = 0;

  // Only a move upwards counts as leaving, since rows grow between a scroll and its event.
  function onscroll() {
    const isAtEnd = frame.scrollHeight - frame.scrollTop - frame.clientHeight < NEAR_END;
    follows = isAtEnd || (follows && frame.scrollTop >= place);
    place = frame.scrollTop;
    anchor();
  }

  // The browser's own anchoring can move it upwards too, so that is off while it follows.
  const anchor = () => (frame.style.overflowAnchor = follows ? "none" : "");
  anchor();

  const restore = () => (place = frame.scrollTop = follows ? frame.scrollHeight : place) && (place = frame.scrollTop);
  new ResizeObserver(() => follows && restore()).observe(list);
  const nearby = new IntersectionObserver(
    (changes) => changes.forEach(({ target, isIntersecting }) => target.onNearby(isIntersecting)),
    { root: frame, rootMargin: "1500px" },
  );
  const nothing = () => empty("code", "Nothing is recorded", h("p", "Its code, output and figures appear here."));
  return { list, frame, make: () => entry(nearby), nothing, restore, isAtEnd: () => follows };
}

function entry(nearby) {
  const [marker, head, full] = [h(".marker"), h("header"), details()];
  const element = fill(h("li", { tabindex: -1, "data-row": true }), marker, h(".card", head, full));
  let [latest, isNearby] = [null, false];
  element.onNearby = (now) => (isNearby = now) && full.load(latest);
  nearby.observe(element);

  function update(row) {
    if (!latest) full.sketch(row);
    if (isNearby) full.load(row);
    if (latest === row) return;
    latest = row;
    element.classList.toggle("refused", wasRefused(row));
    redraw(marker, row.kind, () => icon(row.kind));
    redraw(head, row, () => [
      h("strong", kindName(row.kind)),
      verdict(row),
      result(row),
      notes(row),
      h("time.muted.figure", { datetime: row.time, title: row.time }, clock(row.time)),
    ]);
  }
  return { element, update, remove: () => nearby.unobserve(element) };
}
