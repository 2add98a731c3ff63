"""Choices, regular expressions and grammars as `response_format`."""

import json
import random
import re

import pytest
from grammar_walks import allows, random_text

from rwkv7 import RequestError, SamplingParams
from rwkv7.chat.options import ReplyOptions
from rwkv7.chat.reply_plan import plan_reply, raw_sampling
from rwkv7.chat.template import TEMPLATES

LISTS = r"""
# Lists of numbers and strings.
root ::= "[" space ( item ("," space item)* )? "]"
item ::= root
       | [0-9]+  # a number
       | "\"" [^"\\\x00-\x1F]* "\""
space ::= | " " space
"""


def raw(kind, value):
    return raw_sampling(SamplingParams(), {"type": kind, kind: value}, None).grammar


@pytest.mark.parametrize(
    ("kind", "value", "good", "bad"),
    [
        ("choice", ["a", "ab", ' "🦜"\\\n', "", "\x7f/"], ["a", "ab", ' "🦜"\\\n', "", "\x7f/"], ["b", " a", "aa"]),
        ("regex", r"^\d{2}/\w+$", ["12/é_"], ["12/", " 12/a", "١٢/a"]),
        ("regex", "(?i)yes|no\n", ["YES", "no\n"], ["yesno", "no"]),
        ("regex", r"[a-z]*?s\/", ["ss/"], ["s"]),
        ("grammar", 'root ::= word "s"\r\nword ::= [a-z]+', ["cats", "ss"], ["cat", "s"]),
        ("grammar", 'root ::= word "s" root?\nword ::= [a-z]+', ["cats", "ss"], ["cat", "s"]),
        (
            "grammar",
            r'root ::= "\u00e9\U0001F99C\x41" . [-\]/^&&] "ab"{1, 2}',
            ["é🦜A\n]abab", "é🦜Ab-ab"],
            ["é🦜Ab-a"],
        ),
        ("grammar", 'root ::= a-b a_b start\na-b ::= "1"\na_b ::= "#" |\nstart ::= ("2" | "")', ["1#2", "1"], ["11"]),
        ("grammar", LISTS, ['[  1, ["a b"],[]]'], ["[1,]", "1"]),
        ("grammar", 'start: NUMBER ("+" NUMBER)*\nNUMBER: /[0-9]+/\n%ignore " "', ["1 + 23"], ["1+", "a"]),
        ("grammar", '?start: "a::=" n\nn: %json {"type": "integer"}', ["a::=1"], ["a::=a"]),
        ("grammar", "%import common.INT\nstart: INT", ["12"], ["a"]),
    ],
)
def test_what_a_format_allows(kind, value, good, bad):
    assert [text for text in good + bad if allows(raw(kind, value), text)] == good
    for template, preamble in (("g1", ">\n"), ("world", " ")):
        options = ReplyOptions(response_format={"type": kind, kind: value})
        grammar = plan_reply(TEMPLATES[template], options, (), SamplingParams()).text.grammar
        assert [text for text in good + bad if allows(grammar, preamble + text)] == good


def test_random_text_fits_the_regular_expression_or_the_grammar():
    rng, regex = random.Random(0), r"[A-Z][a-z]{1,5}( \d+)?[.!]"
    for _ in range(20):
        assert re.fullmatch(regex, random_text(raw("regex", regex), rng))
        assert isinstance(json.loads(random_text(raw("grammar", LISTS.replace("[0-9]+", "[1-9]")), rng)), list)


@pytest.mark.parametrize(
    ("kind", "value"),
    [("regex", "((a{1000}){1000}){1000}"), ("grammar", 'start: x{1000000000}\nx: "a"'), ("regex", "(a|b)*a(a|b){99}")],
)
def test_the_first_mask_takes_no_work_for_the_length_of_the_text(kind, value):
    assert random_text(raw(kind, value), random.Random(0), longest=5) is None


WIDE = json.dumps({"properties": {f"p{index}": {} for index in range(10_000)}})


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        ("choice", [], "from 1"),
        ("choice", "a", "list of strings"),
        ("choice", ["a", 1], "list of strings"),
        ("choice", ["a"] * 20_000, "16,384"),
        ("regex", "(a", "unclosed"),
        ("regex", "a)(b", "unopened"),
        ("regex", "(?=a)", "look-ahead"),
        ("regex", "a" * 100_000, "longer than"),
        ("regex", "a?" * 30_000, "within a second"),
        ("regex", 1, "string"),
        ("grammar", 'a ::= "a"', "root"),
        ("grammar", "root ::= missing", "missing"),
        ("grammar", 'root ::= "a"\nb ::= "b', "line 2"),
        ("grammar", "root ::= root", "no text fits"),
        ("grammar", "start: missing", "missing"),
        ("grammar", "Say yes or no", "grammar"),
        ("grammar", '{"grammars": []}', "grammar"),
        ("grammar", "root ::= " + "(" * 50_000 + '"a"' + ")" * 50_000, "too deeply nested"),
        ("grammar", "start: a0\n" + "".join(f"a{at}: a{at + 1}\n" for at in range(9000)), "too deeply nested"),
        ("grammar", f"start: %json {WIDE}", "within a second"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_or_huge_format_is_refused_with_its_cause(kind, value, cause):
    with pytest.raises(RequestError, match=cause) as caught:
        raw(kind, value)
    assert caught.value.param == "response_format" and len(str(caught.value)) < 400
