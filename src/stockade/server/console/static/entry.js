// One action of the audit log: its verdict and outcome in brief, and its code, output and figures in full.

import { get } from "./api.js";
import { h, prose, redraw, visible } from "./dom.js";
import { duration, size } from "./format.js";
import { listing } from "./listing.js";
import { chip, facts, labels, notice, plain } from "./parts.js";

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
const needsDecision = (row) => !["sandbox", "checkpoint"].includes(row.kind);

export function verdict(row, isWaiting) {
  const by = row.decided_by;
  if (!needsDecision(row)) return by ? h("span.muted", "By ", visible(by)) : null;
  if (!row.decision) return isWaiting ? chip("warn", "Waiting for approval") : chip("plain", "Not answered");
  if (wasRefused(row)) return chip("bad", by === "policy" ? "Refused by policy" : ["Denied by ", visible(by)]);
  if (by === "policy" || !by) return null;
  // On a desktop, the name is that of whoever acted or whoever approved: the record does not say which.
  return chip("good", { control: "By ", desktop: "" }[row.kind] ?? "Approved by ", visible(by));
}

export function outcome(row, isLive) {
  if (needsDecision(row) && (!row.decision || wasRefused(row)))
    return h("span.muted", isLive && !row.decision ? "" : "Did not run");
  if (!row.outcome) return h("span.muted", isLive ? "Running" : "No end recorded");
  if (row.kind === "sandbox") return h("span.muted", row.outcome === "closed" ? "Closed" : `Ended: ${row.outcome}`);
  const name = row.outcome === "ok" ? "OK" : row.outcome[0].toUpperCase() + row.outcome.slice(1);
  return h(
    `span.outcome.${row.outcome === "ok" ? "good" : "bad"}`,
    name,
    row.exit_code ? `, exit ${row.exit_code}` : "",
  );
}

/** An element that shows a row in full. Its `load(row)` fetches the records again only if there is a new one. */
export function details() {
  const element = h(".details");
  let wanted;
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
      redraw(element, null, () => notice("bad", error.message));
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
          ["Backend", action.backend],
          ["Metadata", labels(action.metadata)],
          ["Ended", visible(ending.detail || ending.reason || "not yet")],
        ])
      : listing(action.code ?? row.first_line, row.kind, action.findings),
    context(action),
    (reason || isRefused) && notice(isRefused ? "bad" : "plain", prose(reason ?? "No reason was given.")),
    ["stdout", "stderr", "results", "error"].map((name) => output(name, ending)),
    ending.figures?.filter((each) => FIGURE_TYPES.includes(each.mime)).map(figure),
    ending.denials?.map((each) => notice("bad", prose(each.message))),
    footer(ending),
  ];
}

/** What else decides what the code does. */
export function context(action) {
  const given = ["cwd", "args", "path", "env"].filter((name) => action[name] != null);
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
