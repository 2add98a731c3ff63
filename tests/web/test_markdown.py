"""The page's Markdown, against markdown-it-py where the two should agree, and on text that must stay text."""

import random

import pytest
from markdown_it import MarkdownIt

pytestmark = pytest.mark.browser

# A tree as nested lists, less what is only the page's dress: wrappers, colours, and paragraphs inside list items.
SHAPE = """(root) => {
  const shape = (node) => {
    if (node.nodeType === Node.TEXT_NODE) return [node.data];
    const tag = { s: "del" }[node.localName] ?? node.localName;
    if (node.matches(".code-bar")) return [];
    if (tag === "pre") return [[tag, null, [node.textContent.replace(/\\n$/, "")]]];
    const inner = [...node.childNodes].flatMap(shape);
    if (tag === "div" || node.matches("li > p")) return inner;
    const side = node.className || node.getAttribute("style")?.replace(/text-align:(left)?/, "");
    return [[tag, node.getAttribute("href") ?? node.getAttribute("start") ?? (side || null), inner]];
  };
  root.normalize();
  return shape(root);
}"""
OURS = f"""async (text) => {{
  const root = document.createElement("div");
  root.append(...(await import("./web/markdown.js")).renderMarkdown(text));
  return ({SHAPE})(root);
}}"""

AGREED = [
    "One\ntwo\n\nThree",
    "# Title\n### C# and F# ##\n#hashtag\n\n---\n* * *",
    "**bold**, *italic*, _also_, __too__, ***both***, ~~gone~~ and ~5 km",
    "**a *b* c** *a **b** c* ***a** b* **a *b***",
    "snake_case_name, 2 * 3 * 4, a * b, **open, \\*escaped\\*, C:\\new",
    "`a*b*c`, ``a ` b``, `` `x` ``, `open and **bold**",
    '[one](https://example.com/a_(b)) [**two**](http://example.com/ "title") <https://example.com/x> [1] a[0][1]',
    "[mail](mailto:a@example.com), [a [b] c](https://example.com/) and ](alone)",
    "```python\ndef f(x):\n\n    return '# **not** bold'  # <b>\n```\nAfter",
    "````\n```js\nx\n```\n````\n~~~\ntilde\n~~~",
    "Cut short:\n```c\nint main() {\n  /* open",
    "- a\n- b\n  - c\n  - d\n    - e\n- f\n\nAfter",
    "3. a\n4. b\n   - c\n\n5. d\n\n   more\n- other",
    "1. Install:\n   ```sh\n   pip install x\n     indented\n   ```\n2. Run\nlazily",
    "- a\n\t- b\n\t\t- c\n- d\n\n1. Run:\n\t```go\n\tif x {\n\t\ty()\n\t}\n\t```",
    "Steps:\n1) a\n2) b\n\n+ c\n+ d",
    "> quoted\n> - list\n>\n> > inner\n\nAfter",
    "Before\n| a | b | c |\n|:--|:-:|--:|\n| `x` | **y** | a \\| b |\n| 1 | | 3 |\n\nAfter",
    "a | b\n--- | ---\n1 | 2",
    "a | b is no table\nc | d",
    "<b>tags</b> <script>alert(1)</script> <!-- and --> 1 < 2 > 0",
    "中文**加粗**文字，和 *émphase*.",
    "Windows\r\nlines\r\n\r\n- a\r\n- b",
]


@pytest.fixture
def page(new_page, http):
    page = new_page(http)
    page.goto("/")
    return page


def tidy(nodes):
    """Without the white space that only lays out HTML."""
    kept = [node for node in nodes if not isinstance(node, str) or node.strip()]
    return [n.strip() if isinstance(n, str) else [*n[:2], n[2] if n[0] == "pre" else tidy(n[2])] for n in kept]


def elements(nodes):
    for node in nodes:
        if not isinstance(node, str):
            yield node
            yield from elements(node[2])


def text_of(nodes):
    return "".join(node if isinstance(node, str) else text_of(node[2]) for node in nodes)


def test_it_agrees_with_markdown_it(page, new_page, http):
    theirs = MarkdownIt("commonmark", {"html": False, "breaks": True}).enable(["table", "strikethrough"])
    blank = new_page(http)
    for text in AGREED:
        blank.set_content(f"<div>{theirs.render(text)}</div>")
        assert tidy(page.evaluate(OURS, text)) == tidy(blank.locator("body > div").evaluate(SHAPE)), text


def test_only_web_and_mail_addresses_become_links(page):
    for address in ("javascript:alert(1)", "JaVaScRiPt:x", "data:text/html,x", "file:///x", "//x.test", "/v1/models"):
        text = f"[a]({address}) ![b]({address}) <{address}>"
        assert page.evaluate(OURS, text) == [["p", None, [text]]]
    found = page.evaluate(OURS, "![cat](https://x.test/c.png) (see https://x.test/a_b_(c)). **https://x.test/d**")
    assert [(tag, address) for tag, address, _ in elements(found)] == [
        ("p", None),
        ("a", "https://x.test/c.png"),
        ("a", "https://x.test/a_b_(c)"),
        ("strong", None),
        ("a", "https://x.test/d"),
    ]


def test_no_mixture_of_marks_loses_or_reorders_a_word(page):
    marks = ["*", "**", "_", "~~", "`", "[", "]", "![", "\n", "\n\n", "\n- ", "\n  - ", "\n> ", "\n# ", "|", "\\", " "]
    marks += ["\n```\n", "\n|-|-|\n", "\n---\n", "<", ">", "(", ")", "\t", "\u2028"]
    draw = random.Random(0)
    texts = []
    for _ in range(500):
        letters = iter("ABCDEFGHIJKLMNOPQRSTUVWXYZ")
        texts.append("".join(draw.choice(marks) if draw.random() < 0.7 else next(letters) for _ in range(26)))
    results = page.evaluate(f"(texts) => Promise.all(texts.map({OURS}))", texts)
    for text, nodes in zip(texts, results, strict=True):
        assert [c for c in text_of(nodes) if c.isalpha()] == [c for c in text if c.isalpha()], text


def test_a_model_that_loops_cannot_nest_without_end(page):
    depth = """async (text) => {
      const depth = (node) => 1 + [...node.children].reduce((most, child) => Math.max(most, depth(child)), 0);
      return Math.max(...(await import("./web/markdown.js")).renderMarkdown(text).map(depth));
    }"""
    for text in ("> " * 5000, "1. " * 5000, "*a _b " * 2000 + "b_ a* " * 2000, "[" * 5000 + "](http://x.test)" * 500):
        assert page.evaluate(depth, text) < 100


def test_formulas_and_accented_addresses_stay_whole(page):
    formulas = r"\(a_1 * b_2\) and \[x\,y\]"
    assert tidy(page.evaluate(OURS, formulas)) == [["p", None, [formulas]]]
    [[_, _, [link]]] = tidy(page.evaluate(OURS, "https://example.com/Café_(x)"))
    assert link[1] == "https://example.com/Caf%C3%A9_(x)"
