// Lays code out for a person to judge, so that neither padding nor a long line can push any of it out of sight.

import { h, icon, prose, visible } from "./dom.js";
import { count } from "./format.js";

const FIRST_ROWS = 200;
const MORE_ROWS = 1000;
const CONTEXT = 2;
const LONGEST_COLOURED = 2000;
const PADDING = /([ \t]{41,})/;

const words = (text) => String.raw`\b(?:${text.replaceAll(" ", "|")})\b`;
const grammar = (comment, keywords) =>
  new RegExp(String.raw`(${comment})|("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|(${words(keywords)})|(\b\d[\d_.]*)`, "g");
const TOKENS = ["comment", "string", "keyword", "number"];
const PYTHON = grammar(
  String.raw`#[^\r]*`,
  "and as assert async await break class continue def del elif else except False finally for from global if import " +
    "in is lambda None nonlocal not or pass raise return True try while with yield",
);
const SHELL = grammar(
  String.raw`(?<!\S)#.*`,
  "case do done elif else esac export fi for function if in then until while",
);

/** Long code opens with its start and with every flagged line. Each gap is announced, and opens on a click. */
export function listing(code, kind, findings = []) {
  // Only at \n, where the analysis counts its lines.
  const lines = code.replace(/\r?\n$/, "").split(/\r?\n/);
  const byLine = Map.groupBy(findings, (finding) => Math.min(Math.max(finding.line, 1), lines.length) - 1);
  const language = { code: PYTHON, command: SHELL, input: SHELL }[kind];
  const isBlank = (index) => !byLine.has(index) && /^[ \t]*$/.test(lines[index]);
  const near = new Set();
  for (const index of byLine.keys()) for (let step = -CONTEXT; step <= CONTEXT; step++) near.add(index + step);

  function rows(start, stop, room) {
    const made = [];
    for (let index = start, next; index < stop; index = next) {
      for (next = index; next < stop && isBlank(next);) next++;
      if (next - index > 2) {
        made.push(h(".gap", count(next - index, "blank line")));
      } else if (made.length < room || near.has(index)) {
        made.push(line(index, lines[index], language, byLine.get(index) ?? []));
        next = index + 1;
      } else {
        for (next = index; next < stop && !near.has(next);) next++;
        made.push(gap(index, next));
      }
    }
    return made;
  }

  function gap(start, stop) {
    const open = () => button.replaceWith(...rows(start, stop, MORE_ROWS));
    const button = h("button.gap", { type: "button", onclick: open }, `Show lines ${start + 1} to ${stop}`);
    return button;
  }

  const element = h(".listing", rows(0, lines.length, FIRST_ROWS));
  element.classList.toggle("described", !language && lines.length === 1);
  element.style.setProperty("--digits", String(lines.length).length);
  return element;
}

function line(index, text, language, findings) {
  const isFlagged = findings.some((finding) => finding.severity !== "low");
  const padded = (part, place) =>
    place % 2 ? h("span.escape", count(part.length, "space")) : coloured(part, language);
  const content = h("code", text.split(PADDING).map(padded));
  return h(isFlagged ? ".line.flagged" : ".line", { "data-number": index + 1 }, content, findings.map(remark));
}

function remark({ severity, message, rule }) {
  const words = h("span", prose(message), " ", h("span.rule", `${rule} · ${severity}`));
  return h(".finding", { "data-severity": severity }, icon("warning"), words);
}

function coloured(text, language) {
  if (!language || text.length > LONGEST_COLOURED) return visible(text);
  const parts = [];
  let end = 0;
  for (const match of text.matchAll(language)) {
    const token = TOKENS[match.slice(1).findIndex(Boolean)];
    parts.push(visible(text.slice(end, match.index)), h(`span.${token}`, visible(match[0])));
    end = match.index + match[0].length;
  }
  return [parts, visible(text.slice(end))];
}
