// Builds the page. Strings only ever become text nodes, and the page's policy forbids parsing any as HTML.

/** h("a.button", {href, onclick}, ...children). Children that are null or false are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) {
      if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
      else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
    }
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  const content = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) if (child != null && child !== false) content.append(child);
  element.replaceChildren(content);
  return element;
}

const shown = new WeakMap();

/** Draws again only when `state` has changed, which keeps the reader's focus and selection. */
export function redraw(element, state, draw) {
  const signature = JSON.stringify(state);
  if (shown.get(element) !== signature) fill(element, draw());
  shown.set(element, signature);
}

/** Keeps a list's elements across updates. `make(item)` gives {element, update(item)}, and may give remove(). */
export function keyedList(container, make) {
  const rows = new Map();
  return (items) => {
    const ids = new Set(items.map((item) => item.id));
    for (const [id, row] of rows) {
      if (!ids.has(id)) {
        row.element.remove();
        row.remove?.();
        rows.delete(id);
      }
    }
    let next = container.firstElementChild;
    for (const item of items) {
      if (!rows.has(item.id)) rows.set(item.id, make(item));
      const row = rows.get(item.id);
      row.update(item);
      if (next === row.element) next = next.nextElementSibling;
      else container.insertBefore(row.element, next);
    }
  };
}

// Controls, direction marks, unusual spaces and glyphs that draw nothing: each can make text read as something else.
const HIDDEN = /((?:(?![\t\n ])[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800])+)/u;

/** Text from an agent or a sandbox, with what cannot be seen spelled out. */
export function visible(text) {
  const spelled = (run) => h("span.escape", Array.from(run, escape).join(""));
  return String(text)
    .split(HIDDEN)
    .map((part, index) => (index % 2 ? spelled(part) : part));
}

/** A message of Stockade's own, which has names in backticks and may quote a sandbox. */
export const prose = (text) =>
  text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", visible(part)) : visible(part)));

function escape(character) {
  const hex = character.codePointAt(0).toString(16);
  if (character === "\r") return "\\r";
  return hex.length <= 2 ? `\\x${hex.padStart(2, "0")}` : `\\u{${hex}}`;
}

const ICONS = {
  box: "M12 3l8 4.5v9L12 21l-8-4.5v-9zM4 7.5l8 4.5 8-4.5M12 12v9",
  check: "M5 12.5l4.5 4.5L19 7.5",
  cross: "M6 6l12 12M18 6L6 18",
  shield: "M12 3l7 3v5.5c0 4.3-2.8 7.7-7 9.5-4.2-1.8-7-5.2-7-9.5V6zM9 12l2.2 2.2L15.2 10",
  list: "M9 6h11M9 12h11M9 18h11M4.5 6h.01M4.5 12h.01M4.5 18h.01",
  search: "M11 4.5a6.5 6.5 0 100 13 6.5 6.5 0 000-13zM20 20l-4.4-4.4",
  code: "M8.5 7.5L4 12l4.5 4.5M15.5 7.5L20 12l-4.5 4.5",
  command: "M5 7l5 5-5 5M13 17h6",
  file: "M7 3.5h7l4.5 4.5v12.5H7zM13.5 3.5v5h5",
  connection: "M12 3.5a8.5 8.5 0 100 17 8.5 8.5 0 000-17zM3.5 12h17M12 3.5c-4.5 5-4.5 12 0 17 4.5-5 4.5-12 0-17z",
  control: "M4 8h16M4 16h16M9 5.5v5M15 13.5v5",
  desktop: "M3.5 5h17v11h-17zM9 20h6M12 16v4",
  warning: "M12 4l9 15.5H3zM12 10v4.5M12 17h.01",
  theme: "M12 4a8 8 0 100 16 8 8 0 000-16zM12 4v16M12 9l4-3M12 14l7-5M12 19l8-6",
  keyboard: "M3 6.5h18v11H3zM7 10.5h.01M12 10.5h.01M17 10.5h.01M8 14h8",
};

export function icon(name) {
  const make = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
  const [svg, path] = [make("svg"), make("path")];
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("class", "icon");
  svg.setAttribute("aria-hidden", "true");
  path.setAttribute("d", ICONS[name] ?? ICONS.box);
  svg.append(path);
  return svg;
}
