// One action of the audit log: its verdict and outcome in brief, and its code, output and figures in full.

import { get } from "./api.js";
import { h, prose, redraw, visible } from "./dom.js";
import { count, duration, size } from "./format.js";
import { listing } from "./listing.js";
import { chip, facts, notice, plain, whose } from "./parts.js";

const KINDS = {
  code: "Code",
  command: "Command",
  input: "Input",
  file: "File",
  control: "Control",
  tool: "Tool",
  desktop: "Desktop",
  connection: "Connection",
  sandbox: "Sandbox",
  checkpoint: "Checkpoint",
};
// Raster images only, which can hold no script.
const FIGURE_TYPES = ["image/png", "image/jpeg"];

export const kinds = Object.entries(KINDS);
export const kindName = (kind) => KINDS[kind] ?? kind;
export const wasRefused = (row) => Boolean(row.decision && !row.decision.allow);

export function verdict({ id, verdict: words, decision, is_live: isLive }) {
  if (!words) return null;
  const said = words.tone === "plain" ? h("span.muted", words.text) : chip(words.tone, visible(words.text));
  return isLive && !decision && document.body.dataset.hasServer ? h("a", { href: `#/approvals/${id}` }, said) : said;
}

export const result = ({ result: words }) => words && h(`span.outcome.${words.tone}`, visible(words.text));

export const notes = (row) =>
  row.notes.length > 0 &&
  h(
    "span.labels",
    row.notes.map((note) => h("span.label", visible(note))),
  );

/** An element that shows a row in full. Its `load(row)` fetches the records again only if there is a new one. */
export function details() {
  const element = h(".details");
  let wanted;
  element.sketch = (row) => redraw(element, null, () => listing(row.first_line, row.kind));
  element.load = async (row) => {
    const seqs = [row.seq, row.ending_seq].filter(Boolean);
    if (wanted === String(seqs)) return;
    wanted = String(seqs);
    try {
      const records = await Promise.all(seqs.map((seq) => get(`audit/${seq}`)));
      const bodies = records.map((each) => ({ ...each.body, ...each.shown }));
      if (wanted === String(seqs)) redraw(element, seqs, () => inFull(row, ...bodies));
    } catch (error) {
      wanted = null;
      redraw(element, error.message, () => notice("bad", error.message));
    }
  };
  return element;
}

function inFull(row, action, ending = {}) {
  const reason = action.decision?.reason;
  const isRefused = wasRefused(row);
  return [
    row.kind === "sandbox"
      ? facts([
          ["Backend", visible(row.backend)],
          ...whose(action.metadata),
          ["From a snapshot of", action.origin && visible(action.origin.sandbox_id)],
          ["Why it ended", ending.detail && visible(ending.detail)],
        ])
      : listing(action.code ?? row.first_line, row.kind, action.findings),
    context(action),
    (reason || isRefused) && notice(isRefused ? "bad" : "plain", prose(reason ?? "No reason was given.")),
    ["stdout", "stderr", "results", "error"].map((name) => output(name, ending)),
    ending.figures?.filter((each) => FIGURE_TYPES.includes(each.mime)).map(figure),
    ending.figures_dropped && notice("warn", `The log did not keep ${count(ending.figures_dropped, "figure")} of it.`),
    ending.denials?.map((each) => notice("bad", prose(each.message))),
    footer(ending),
  ];
}

/** What else decides what the code does. */
export function context(action) {
  const given = ["cwd", "args", "path", "env", "addresses"].filter((name) => action[name] != null);
  return given.length > 0 && facts(given.map((name) => [name, h("code", visible(plain(action[name])))]));
}

function output(name, ending) {
  const text = ending[name]?.replaceAll("\r\n", "\n").trimEnd();
  if (!text || (name === "error" && ending.stderr?.includes(text))) return null;
  return h(
    `.output.${name}`,
    h("span.stream", name === "results" ? "result" : name),
    h("pre", { tabindex: 0 }, visible(text)),
  );
}

const figure = ({ mime, data }) =>
  h("figure", h("img", { src: `data:${mime};base64,${data}`, alt: "A figure that the code displayed" }));

function footer(ending) {
  const files = ending.changed_files ?? [];
  const parts = [
    ending.duration != null && duration(ending.duration),
    ending.peak_memory > 0 && `${size(ending.peak_memory)} at peak`,
    ending.size != null && size(ending.size),
    ending.sent != null && `${size(ending.sent)} sent, ${size(ending.received)} received`,
    ...files.slice(0, 8).map((each) => [`${each.kind} `, h("code", visible(each.path))]),
    files.length > 8 && "more files changed",
  ].filter(Boolean);
  return (
    parts.length > 0 &&
    h(
      "footer",
      parts.map((part) => h("span", part)),
    )
  );
}
