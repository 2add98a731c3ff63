// The Markdown inside a paragraph: emphasis, code and links. HTML tags are just text.

import { element } from "./dom.js";

const TOKEN = new RegExp(
  [
    /(?<formula>\\\([^]{1,2000}?\\\)|\\\[[^]{1,2000}?\\\])/,
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`+)/,
    /(?<marks>\*+|_+|~+)/,
    /(?<opening>!?\[)/,
    /\]\((?<target>(?:[^\s()]|\([^\s()]*\)){1,2000})(?: +"[^"\n]*")?\)/,
    /(?<closing>\])/,
    /<(?<angled>(?:https?:\/\/|mailto:)[^\s<>]+)>/,
    /\b(?<bare>https?:\/\/[\w\u00c0-\u024f.~:/?#@!$&+,;=%()-]+)/,
    /(?<newline>\n)/,
  ]
    .map((part) => part.source)
    .join("|"),
  "g",
);
const PROTOCOLS = ["http:", "https:", "mailto:"];
const MOST_OPEN = 32; // a model that loops must not nest the page to death

/** Strings and elements. */
export function renderInline(text) {
  const run = new Run();
  const tokens = new RegExp(TOKEN);
  let position = 0;
  for (let match; (match = tokens.exec(text)); tokens.lastIndex = position) {
    run.nodes.push(text.slice(position, match.index));
    position = match.index + run.take(match, text);
  }
  return [...run.nodes, text.slice(position)].filter(Boolean);
}

/** An opening mark goes in as text. When its partner comes, what lies between them is wrapped in an element. */
class Run {
  nodes = [];
  #open = []; // indices in `nodes`

  /** Add a token, and return the number of characters that it used. */
  take(match, text) {
    const { formula, escaped, ticks, marks, opening, target, closing, angled, bare } = match.groups;
    const end = match.index + match[0].length;
    if (ticks) return this.#code(ticks, text, end);
    if (target || closing) return this.#closeLink(target) ? match[0].length : 1;
    if (bare) return this.#bareLink(bare);
    if (marks) this.#emphasis(marks, text[match.index - 1] ?? " ", text[end] ?? " ");
    else if (opening) this.#opens(opening);
    else if (angled) this.nodes.push(link(angled, [angled]) ?? match[0]);
    else this.nodes.push(formula ?? escaped ?? element("br"));
    return match[0].length;
  }

  #opens(mark) {
    if (this.#open.length < MOST_OPEN) this.#open.push(this.nodes.length);
    this.nodes.push(mark);
  }

  #code(ticks, text, start) {
    const runs = /`+/g;
    runs.lastIndex = start;
    for (let run; (run = runs.exec(text)); ) {
      if (run[0] !== ticks) continue;
      const code = text.slice(start, run.index).replaceAll("\n", " ");
      this.nodes.push(element("code", {}, code.replace(/^ (.+) $/, "$1")));
      return ticks.length + runs.lastIndex - start;
    }
    this.nodes.push(ticks);
    return ticks.length;
  }

  #emphasis(marks, before, after) {
    const mark = marks[0];
    const valid = mark === "~" ? marks.length === 2 : marks.length <= 3;
    const inWord = mark === "_" && isWordy(before) && isWordy(after);
    if (valid && !inWord && hugs(before, after)) marks = this.#closeEmphasis(marks);
    if (marks && valid && !inWord && hugs(after, before)) this.#opens(marks);
    else this.nodes.push(marks);
  }

  /** Returns the marks that found no partner. */
  #closeEmphasis(marks) {
    while (marks) {
      const depth = this.#open.findLastIndex((index) => this.nodes[index][0] === marks[0]);
      if (depth < 0) break;
      const index = this.#open[depth];
      const used = Math.min(marks.length, this.nodes[index].length, 2);
      const tag = marks[0] === "~" ? "del" : used === 2 ? "strong" : "em";
      this.nodes.push(element(tag, {}, this.nodes.splice(index + 1)));
      this.nodes[index] = this.nodes[index].slice(used);
      this.#open.length = this.nodes[index] ? depth + 1 : depth;
      marks = marks.slice(used);
    }
    return marks;
  }

  /** A picture becomes a link too: loading it would tell another host what the model wrote. */
  #closeLink(target) {
    const depth = this.#open.findLastIndex((index) => this.nodes[index].endsWith("["));
    const anchor = depth >= 0 && target && link(target, []);
    if (!anchor) {
      if (depth >= 0) this.#open.splice(depth, 1);
      this.nodes.push("]");
      return false;
    }
    const label = this.nodes.splice(this.#open[depth]).slice(1).filter(Boolean);
    for (const node of label.length ? label : [target]) anchor.append(node);
    for (const inner of anchor.querySelectorAll("a")) inner.replaceWith(inner.textContent);
    this.nodes.push(anchor);
    this.#open.length = depth;
    return true;
  }

  #bareLink(found) {
    let unmatched = found.split(")").length - found.split("(").length;
    let end = found.length;
    while (".,:;!?_~".includes(found[end - 1]) || (found[end - 1] === ")" && unmatched-- > 0)) end--;
    const address = found.slice(0, end);
    this.nodes.push(link(address, [address]) ?? address);
    return end;
  }
}

const isWordy = (character) => /[\p{L}\p{N}]/u.test(character);

/** Whether a mark clings to the `inner` character. Chinese and Japanese have no spaces to put on its outer side. */
function hugs(inner, outer) {
  return !/\s/.test(inner) && (isWordy(inner) || !/[A-Za-z0-9]/.test(outer));
}

function link(address, label) {
  const url = URL.canParse(address) ? new URL(address) : null;
  if (!PROTOCOLS.includes(url?.protocol)) return null;
  return element("a", { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" }, label);
}
