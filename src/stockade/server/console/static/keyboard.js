// Shortcuts. None of them decides or destroys anything: at most, one moves the focus to the button that does.

import { h } from "./dom.js";
import { dialog } from "./parts.js";

const KEYS = [
  [["1", "2", "3"], "The views, from left to right"],
  [["j", "k"], "Next and previous row or request"],
  [["Enter"], "Open the row, or press the button"],
  [["a", "d"], "Move to Approve or Deny"],
  [["c"], "Move to a desktop's Take control or Hand back. Inside its screen, press Ctrl+Alt+Enter"],
  [["/"], "Search"],
  [["?"], "This list"],
];

export function showKeys() {
  const rows = KEYS.map(([keys, meaning]) =>
    h(
      "div",
      h(
        "dt",
        keys.map((key) => h("kbd", key)),
      ),
      h("dd", meaning),
    ),
  );
  dialog("Keyboard shortcuts", h("dl.keys", rows), h("button.button", "Close"));
}

export function listenToKeys(signal, tabs) {
  const focus = (selector) => () => document.querySelector(selector)?.focus();
  const shortcuts = {
    ...Object.fromEntries(tabs.map((tab, index) => [index + 1, () => tab.click()])),
    j: () => step(1),
    k: () => step(-1),
    a: () => tell(".review", "want", "a"),
    d: () => tell(".review", "want", "d"),
    c: () => tell(".screen", "want"),
    "/": focus("input[type=search]"),
    "?": showKeys,
  };
  function onKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.target.closest("input, select, dialog, .screen")) {
      if (event.key === "Escape" && event.target.matches("input")) event.target.blur();
    } else if (shortcuts[event.key]) {
      event.preventDefault();
      shortcuts[event.key]();
    }
  }
  addEventListener("keydown", onKey, { signal });
}

/** Gives nothing where the view has no such part. */
const tell = (selector, name, detail) =>
  document.querySelector(selector)?.dispatchEvent(new CustomEvent(name, { detail }));

function step(direction) {
  if (tell(".queue", "step", direction)) return;
  const rows = [...document.querySelectorAll("[data-row]")];
  const at = rows.indexOf(document.activeElement);
  rows[at < 0 ? 0 : at + direction]?.focus();
}
