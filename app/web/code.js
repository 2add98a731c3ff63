// A block of code, with its language, a copy button and a little colour.

import { copyButton } from "./clipboard.js";
import { element } from "./dom.js";

// One list serves all languages: a stray colour costs less than a grammar for each.
const KEYWORDS = `and as async await break case catch class const continue def do done elif else enum except export
  extends false False fi finally fn for from func function if impl import in interface is lambda let match mut new nil
  None not null or package pass private pub public raise return static struct switch then throw true True try use var
  void while with yield`.split(/\s+/);

const HASH = syntax(/(?<!\S)#.*/, /"""[^]*?(?:"""|$)|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'/);
const SLASH = syntax(/\/\/.*|\/\*[^]*?(?:\*\/|$)/, /"(?:\\.|[^"\\\n])*"|(?<![&<])'(?:\\.|[^'\\\n])*'|`[^`]*`/);
const SYNTAXES = new Map([
  ..."bash py python rb ruby sh shell toml yaml yml zsh".split(" ").map((name) => [name, HASH]),
  ..."c c++ cpp cs csharp cuda go java javascript js json jsx kotlin php rs rust swift ts tsx typescript"
    .split(" ")
    .map((name) => [name, SLASH]),
]);

function syntax(comment, string) {
  const words = `(?<number>\\b\\d[\\w.]*)|(?<keyword>\\b(?:${KEYWORDS.join("|")})\\b)`;
  return new RegExp(`(?<comment>${comment.source})|(?<string>${string.source})|${words}`, "g");
}

export function codeBlock(code, language) {
  const copy = copyButton("Copy the code", () => code);
  return element("div", { class: "code" }, [
    element("div", { class: "code-bar hint" }, [element("span", {}, language), copy]),
    element("pre", {}, element("code", {}, highlight(code, SYNTAXES.get(language.toLowerCase())))),
  ]);
}

function highlight(code, tokens) {
  const nodes = [];
  let position = 0;
  for (const match of tokens ? code.matchAll(tokens) : []) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name]);
    nodes.push(code.slice(position, match.index), element("span", { class: kind }, match[0]));
    position = match.index + match[0].length;
  }
  return [...nodes, code.slice(position)];
}
