"""From what a document model writes to Markdown and blocks."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from llamavision._tasks.parse.doctags import read_doctags
from llamavision._tasks.parse.layout import Part
from llamavision._tasks.parse.markdown import to_markdown

BOX = "<loc_50><loc_100><loc_250><loc_200>"


def block(name, text, box=BOX):
    return f"<{name}>{box}{text}</{name}>"


def markdown(answer):
    return to_markdown(read_doctags(answer))


def texts(answer):
    return [one.all_text for one in read_doctags(answer)]


def test_every_kind_of_block():
    table = "<ched>a<ched>b<nl><fcel>1<ecel><nl>" + block("caption", "Table 1")
    answer = [
        block("page_header", "Running head"),
        block("title", "Title"),
        block("section_header_level_2", "Part"),
        block("ordered_list", block("list_item", "one") + block("list_item", "two"), ""),
        block("code", "<_Python_>if a:\n    b()"),
        block("formula", "e = m c ^ { 2 }"),
        block("otsl", table),
        block("picture", "<logo>" + block("caption", "Figure 1")),
    ]
    text = to_markdown(blocks := read_doctags("<doctag>" + "\n".join(answer) + "</doctag>"))
    assert re.sub(r" *\| *", "|", text).split("\n\n") == [
        "# Title",
        "### Part",
        "1. one\n2. two",
        "```\nif a:\n    b()\n```",
        "$$e = m c ^ { 2 }$$",
        "Table 1",
        "|a|b|\n|-----|-----|\n|1||",
        "Figure 1",
        "<!-- image -->",
    ]
    assert [(one.label, one.all_text) for one in blocks] == [
        ("page_header", "Running head"),
        ("title", "Title"),
        ("section_header", "Part"),
        ("list_item", "one"),
        ("list_item", "two"),
        ("code", "if a:\n    b()"),
        ("formula", "e = m c ^ { 2 }"),
        ("caption", "Table 1"),
        ("table", "a\tb\n1\t"),
        ("caption", "Figure 1"),
        ("picture", ""),
    ]
    assert {one.box for one in blocks} == {(0.1, 0.2, 0.5, 0.4)}


@pytest.mark.parametrize(
    "text",
    ["#include <stdio.h>", "a <b and c> d", "<other> first", "use <title>Home</title> or <form>", "x <nl> y"],
)
def test_angle_brackets_stay_text(text):
    assert texts(block("text", text)) == [text]
    assert "<" not in markdown(block("text", text))
    assert markdown(block("code", "<_C_>" + text)) == f"```\n{text}\n```"


def test_angle_brackets_in_a_table():
    assert texts(block("otsl", "<fcel><5<fcel><name><nl><fcel>a <code> b<fcel>c<nl>")) == [
        "<5\t<name>\na <code> b\tc"
    ]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (f"<doctag><text>{BOX}Cut in the mid", ["Cut in the mid"]),
        (block("text", "Whole") + "<text><loc_1><loc_", ["Whole"]),
        (f"<otsl>{BOX}<ched>a<ched>b<nl><fcel>1", ["a\tb\n1\t"]),
        (block("otsl", "<ched><ched>b<nl><fcel>1<fcel><nl>"), ["\tb\n1\t"]),
        (f"<text>{BOX}Unclosed" + block("text", "Next"), ["Unclosed", "Next"]),
        (block("list_item", "No list") + block("paragraph", "Rare tag"), ["No list", "Rare tag"]),
        (
            block("key_value_region", block("key_0", "Total<link_1>") + block("value_1", "12")),
            ["Total", "12"],
        ),
        (block("picture", block("caption", "One") + block("caption", "Two")), ["One", "Two", ""]),
        (f"{BOX}No tag", ["No tag"]),
        (block("picture", "", "<loc_90><loc_900><loc_10><loc_900>"), [""]),
    ],
)
def test_a_flawed_answer_loses_no_text(answer, expected):
    assert texts(answer) == expected
    assert all(word in markdown(answer) for text in expected for word in text.split())


def test_an_answer_with_no_tags_is_a_paragraph():
    assert (markdown("Only words"), read_doctags("Only words")[0].box) == ("Only words", None)
    assert read_doctags("<doctag></doctag>") == []


NAMES = [
    "doctag",
    "text",
    "otsl",
    "chart",
    "picture",
    "caption",
    "footnote",
    "code",
    "list_item",
    "ordered_list",
]
PIECES = [f"<{slash}{name}>" for name in NAMES for slash in ("", "/")]
PIECES += [f"<{name}>{BOX}" for name in NAMES] + [BOX, "<loc_7>", "<loc_0>" * 4, "<", ">", "\n", "<logo>"]
PIECES += ["<fcel>", "<ecel>", "<lcel>", "<ucel>", "<xcel>", "<ched>", "<nl>", "word "] * 4


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=40))
def test_any_answer_keeps_its_words_and_has_valid_boxes(pieces):
    pieces = [piece.replace("word", f"word{index}x") for index, piece in enumerate(pieces)]
    text = to_markdown(parts := read_doctags("".join(pieces) + "\n"))
    assert all(piece.strip() in text for piece in pieces if piece.startswith("word"))
    boxes = [part.box for part in parts if part.box]
    assert all(0 <= one.left < one.right <= 1 and 0 <= one.top < one.bottom <= 1 for one in boxes)


@pytest.mark.parametrize(
    ("kind", "items", "expected"),
    [
        ("unordered_list", ["\xb7 one", "\u2022 two"], "- one\n- two"),
        ("unordered_list", ["3. one", "4. two"], "3. one\n4. two"),
        ("ordered_list", ["3. one", "4. two"], "3. one\n4. two"),
        (
            "unordered_list",
            ["3.5 kg", "-1 is less", "1999. A year"],
            "- 3.5 kg\n- -1 is less\n- 1999. A year",
        ),
    ],
)
def test_a_list_item_has_one_marker(kind, items, expected):
    answer = block(kind, "".join(block("list_item", item) for item in items), "")
    assert (markdown(answer), texts(answer)) == (expected, items)


@pytest.mark.parametrize("label", ["text", "list_item", "section_header", "table"])
@pytest.mark.parametrize(
    "text",
    [
        "![x](https://example.com/a.png) and [a link](b)",
        "$5 ![x](https://example.com/a.png)$ <img src=a> &amp;",
        "# one",
        "- - two",
        "> three",
        "--- a_b_c *d* `e` \\* f|g",
        "[a]: https://example.com",
        "```",
    ],
)
def test_a_pages_text_stays_text_in_the_markdown(label, text):
    part = Part(label, None, rows=((text,),)) if label == "table" else Part(label, None, text)
    blocks = MarkdownIt().enable("table").parse(to_markdown([part]))
    (inline,) = (block.children for block in blocks if block.type == "inline")
    expected = text.removeprefix("- ") if label == "list_item" else text
    assert [(one.type, one.content) for one in inline] == [("text", expected)]


def test_latex_in_a_line_is_not_escaped_and_a_listing_may_hold_a_fence():
    assert markdown(block("text", "H$_{2}$O and a_b")) == "H$_{2}$O and a\\_b"
    assert markdown(block("code", "```\nx")) == "````\n```\nx\n````"
