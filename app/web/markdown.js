// Markdown's blocks, as models write them. Any prefix of a text renders, because replies arrive piece by piece.

import { codeBlock } from "./code.js";
import { element } from "./dom.js";
import { renderInline } from "./inline.js";

const FENCE = /^( *)(`{3,}(?!.*`)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/s;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)])(?: {1,4}|$)/;
const ALIGNMENT = /^:?-+:?$/;
const DEEPEST = 12;

export function renderMarkdown(text) {
  return blocks(text.split(/\r\n?|\n/), 0);
}

/** Each reader takes the lines and a position, and gives a node and the next position, or null if it does not apply. */
function blocks(lines, depth) {
  const readers = depth < DEEPEST ? [fence, heading, rule, quote, list, table, paragraph] : [paragraph];
  const nodes = [];
  for (let at = 0; at < lines.length; ) {
    if (isBlank(lines[at])) {
      at++;
      continue;
    }
    let found = null;
    for (const read of readers) found ??= read(lines, at, depth);
    nodes.push(found[0]);
    at = found[1];
  }
  return nodes;
}

const isBlank = (line) => !line.trim();
const indentOf = (line) => line.search(/[^ ]|$/);
const outdent = (line, most) => line.slice(Math.min(indentOf(line), most));
const startsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((pattern) => pattern.test(line));

/** The first position from `at` whose line fails `test`. */
function skip(lines, at, test) {
  while (at < lines.length && test(lines[at], at)) at++;
  return at;
}

function fence(lines, at) {
  const [, indent, marks, language] = FENCE.exec(lines[at]) ?? [];
  if (!marks) return null;
  const closing = new RegExp(`^ {0,${indent.length + 3}}${marks}+\\s*$`);
  const end = skip(lines, at + 1, (line) => !closing.test(line));
  const code = lines.slice(at + 1, end).map((line) => outdent(line, indent.length));
  return [codeBlock(code.join("\n"), language), end + 1];
}

function heading(lines, at) {
  const [, level, text] = HEADING.exec(lines[at]) ?? [];
  if (!level) return null;
  return [element(`h${level.length}`, { dir: "auto" }, renderInline(text.trim().replace(/ #+$/, ""))), at + 1];
}

function rule(lines, at) {
  return RULE.test(lines[at]) ? [element("hr"), at + 1] : null;
}

function quote(lines, at, depth) {
  const end = skip(lines, at, (line) => QUOTE.test(line));
  if (end === at) return null;
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [element("blockquote", {}, blocks(inner, depth + 1)), end];
}

function list(lines, at, depth) {
  const first = ITEM.exec(lines[at]);
  if (!first) return null;
  const ordered = Boolean(first[2]);
  const items = [];
  while (at < lines.length && !RULE.test(lines[at])) {
    const match = ITEM.exec(lines[at]);
    if (!match || Boolean(match[2]) !== ordered) break;
    // Models indent by two spaces whatever the marker's width, so that much is enough to belong to the item.
    const least = match[1].length + 2;
    const spaced = (line) => (indentOf(line) < least ? line.replace(/^( *)\t/, "$1    ") : line);
    const belongs = (line, index) =>
      isBlank(line) || indentOf(spaced(line)) >= least || !(isBlank(lines[index - 1]) || startsBlock(line));
    const end = skip(lines, at + 1, belongs);
    const rest = lines.slice(at + 1, end).map((line) => outdent(spaced(line), match[0].length));
    items.push(element("li", {}, blocks([lines[at].slice(match[0].length), ...rest], depth + 1)));
    at = end;
  }
  const start = ordered && Number(first[2]) !== 1 ? Number(first[2]) : null;
  return [element(ordered ? "ol" : "ul", { start }, items), at];
}

function cells(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function startsTable(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return false;
  const rules = cells(lines[at + 1]);
  return rules.length === cells(lines[at]).length && rules.every((cell) => ALIGNMENT.test(cell));
}

function table(lines, at) {
  if (!startsTable(lines, at)) return null;
  const sides = cells(lines[at + 1]).map((cell) => (!cell.endsWith(":") ? null : cell[0] === ":" ? "center" : "right"));
  const row = (tag, line) =>
    element("tr", {}, cells(line).map((text, column) => element(tag, { class: sides[column] }, renderInline(text))));
  const end = skip(lines, at + 2, (line) => line.includes("|"));
  const head = element("thead", {}, row("th", lines[at]));
  const body = element("tbody", {}, lines.slice(at + 2, end).map((line) => row("td", line)));
  return [element("div", { class: "table" }, element("table", {}, [head, body])), end];
}

function paragraph(lines, at) {
  const end = skip(lines, at + 1, (line, index) => !(isBlank(line) || startsBlock(line) || startsTable(lines, index)));
  const text = lines.slice(at, end).map((line) => line.trim());
  return [element("p", { dir: "auto" }, renderInline(text.join("\n"))), end];
}
