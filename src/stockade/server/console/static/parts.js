// Small pieces that several views share.

import { h, icon, visible } from "./dom.js";

export const chip = (tone, ...content) => h(`span.chip.${tone}`, content);

export const sandboxLink = (id, label = id) =>
  h("a.id", { href: `#/sandboxes/${encodeURIComponent(id)}` }, visible(label));

export const empty = (symbol, title, ...rest) => h(".empty", h(".emblem", icon(symbol)), h("h2", title), rest);

export const notice = (tone, ...content) => h(`.notice.${tone}`, icon("warning"), h("div", content));

export const plain = (value) => (typeof value === "string" ? value : JSON.stringify(value));

export function labels(metadata, most = Infinity) {
  const all = Object.entries(metadata ?? {});
  const label = ([key, value]) => h("span.label", h("span.muted", visible(key), " "), visible(plain(value)));
  return h(".labels", all.slice(0, most).map(label), all.length > most && h("span.label", `+${all.length - most}`));
}

/** For facts(). The log has the name of a served sandbox's key as `api_key`. */
export const whose = ({ api_key: key, template, ...own }) => [
  ["Key", key && visible(plain(key))],
  ["Template", template && visible(plain(template))],
  ["Metadata", Object.keys(own).length && labels(own)],
];

/** Pairs of a term and its content; those with no content are left out. */
export function facts(pairs) {
  const given = pairs.filter((pair) => pair?.[1]);
  return h(
    "dl.facts",
    given.map(([term, content]) => h("div", h("dt", term), h("dd", content))),
  );
}

export function meter(fraction, text, limit) {
  const bar = h(`.bar.${fraction > 0.9 ? "bad" : "good"}`);
  bar.style.setProperty("--filled", `${Math.min(fraction || 0, 1) * 100}%`);
  return h(".meter", h("div", text, h("span.muted", ` of ${limit}`)), bar);
}

export function searchBox(attributes) {
  const input = h("input", { type: "search", autocomplete: "off", spellcheck: "false", maxlength: 200, ...attributes });
  return { input, element: h("label.search", icon("search"), input, h("kbd", { "aria-hidden": "true" }, "/")) };
}

export function toast(message, tone = "good") {
  const element = h(`.toast.${tone}`, icon(tone === "good" ? "check" : "warning"), h("span", visible(message)));
  document.getElementById("toasts").append(element);
  setTimeout(() => element.remove(), 5000);
}

/** Resolves with the value of the button that closed it. */
export function dialog(title, content, buttons) {
  const form = h("form", { method: "dialog" }, h("h2", title), content, h(".buttons", buttons));
  const element = document.body.appendChild(h("dialog", { "aria-label": title }, form));
  element.showModal();
  return new Promise((resolve) => {
    element.addEventListener("close", () => {
      element.remove();
      resolve(element.returnValue);
    });
  });
}
