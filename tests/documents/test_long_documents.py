"""Finding a document's pages by their words, and asking about one that does not fit the context."""

import json
import random

import pytest

import llamavision as lv
from llamavision._media.documents.word_search import rank_texts
from tests.cli.conftest import command  # noqa: F401
from tests.documents.samples import drawn, noisy_tiff, numbered
from tests.pictures import SMOLVLM, noise

TOWNS = ["Aberdeen", "Bilbao", "Cork", "Dresden", "Evora", "Faro", "Ghent", "Haarlem", "Izmir", "Jena"]
GOODS = ["timber", "copper", "wool", "salt", "glass", "paper", "grain", "leather", "tea", "marble"]


def depots():
    """A PDF of 100 pages that share nearly all of their words, and the access code that is on each."""
    codes = random.Random(0).sample(range(1000, 10_000), 100)

    def page(index):
        def paint(canvas):
            text = canvas.beginText(60, 760)
            text.setFont("Helvetica", 16, 30)
            text.textLine(f"The {GOODS[index % 10]} depot in {TOWNS[index // 10]}")
            text.textLine(f"The access code of this depot is {codes[index]}.")
            text.textLine(f"Drivers should rest before they go on to {TOWNS[index * 7 % 10]}.")
            text.textLine(f"Page {index + 1} of 100")
            canvas.drawText(text)

        return paint

    return drawn(*map(page, range(100))), codes


@pytest.mark.parametrize(
    ("query", "best", "others"),
    [
        ("What is the warranty?", "Warranties last a year", ["What is it? What is the use?"]),
        ("cafe MÜLLER", "Café Müller", ["Mill"]),
        ("final configuration", "the \ufb01nal con-\nfiguration", ["con figuration"]),
        ("long-term", "a long-\nterm plan", ["a plan"]),
        ("room 47", "Room 47 is locked", ["Room 12 holds 47 chairs", "47 is the page of this room"]),
        ("保修期是多久", "本产品的保修期为两年。", ["期间请多保重"]),
        ("किताब", "यह किताब है", ["कुतुब"]),
        ('NEAR("a" OR b*) NOT -c: ^', "near b c", ["d"]),
        ("ΚΑΦΕΣ елка كتاب", "καφές, ёлка, كِتَاب", ["καφες елка"]),
    ],
)
def test_the_page_with_the_words_comes_first(query, best, others):
    assert next(iter(rank_texts([*others, best, "one", "two", "three", "four"], query))) == len(others)


def test_search_gives_pages_best_first_within_the_selection():
    data, _ = depots()
    document = lv.Document(data)
    assert document.search("the salt depot in Ghent")[0] == document[63]
    assert [len(document.search("salt", limit=limit)) for limit in (1, 3, 50)] == [1, 3, 10]
    assert [page.number for page in lv.Document(data, pages="50-60").search("salt")] == [54]
    assert document.search("zebra") == document.search("?!") == document.search("what is the") == []
    with pytest.warns(UserWarning, match="any text to search"):
        assert lv.Document(noisy_tiff(2)).search("salt") == []
    for query, limit in ("", 1), (None, 1), ("salt", 0):
        with pytest.raises(lv.PromptError):
            document.search(query, limit=limit)


def test_the_error_advises_search_and_never_a_lower_detail_for_pages(load_tiny):
    model = load_tiny(context_size=64)
    for images, advice in [
        (lv.Document(numbered(40)), "Document.search finds, or raise"),
        (lv.Document(numbered(1)), "Shorten it, or raise"),
        ([noise(0)] * 40, "Shorten it, lower detail, or raise"),
    ]:
        with pytest.raises(lv.ContextOverflowError, match=advice):
            model.generate("Which?" * 10, images, detail="high")


def test_ask_shows_the_best_pages_and_says_which(command, tmp_path, tiny):  # noqa: F811
    (path := tmp_path / "depots.pdf").write_bytes(depots()[0])
    question, flags = "What is the access code of the salt depot in Ghent?", ["--max-tokens", 4]
    result = command("ask", path, question, *flags, "--context-size", 1024)
    assert (
        result.out.strip() == tiny.generate(question, lv.Document(path, pages=64), max_tokens=4).text.strip()
    )
    assert "does not fit the context. The model sees only page 64," in result.err

    def pages(question, *others):
        return (
            json.loads(command("ask", path, question, *others, "--json").out).get("pages", {}).get(str(path))
        )

    one_page = tiny.prepare("Salt?", lv.Document(path, pages=1)).n_tokens
    assert pages("Salt?", *flags, "--context-size", 1024) == [4, 14, 24]
    assert pages("Salt?", *flags, "--context-size", one_page + 8) == [4]
    assert pages(question, "--option", "a", "--option", "b", "--context-size", 1024) == [64]
    assert pages(question, *flags, "--pages", "1-2") is None
    assert pages("Which salt is on page 12?", *flags, "--context-size", 1024) == [12]

    result = command("ask", path, "What is this document about?", "--context-size", 1024)
    assert (result.status, result.out, "--pages" in result.err, "detail" in result.err) == (
        1,
        "",
        True,
        False,
    )


def test_ask_keeps_a_short_document_whole_and_says_when_it_leaves_one_out(command, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    files = {
        "a.pdf": depots()[0],
        "b.pdf": numbered(100),
        "short.tif": noisy_tiff(2),
        "long.tif": noisy_tiff(99),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)

    def ask(*names):
        return command("ask", *names, "Salt in Ghent?", "--max-tokens", 1, "--context-size", 512, "--json")

    result = ask("short.tif", "b.pdf", "a.pdf")
    assert json.loads(result.out)["pages"] == {"b.pdf": [], "a.pdf": [64]}
    assert "b.pdf does not fit the context. The model sees none of it" in result.err
    assert "is a scan" in ask("long.tif", "a.pdf").err


@pytest.mark.real
def test_a_real_model_answers_from_the_one_page_of_a_hundred(command, tmp_path):  # noqa: F811
    data, codes = depots()
    (path := tmp_path / "depots.pdf").write_bytes(data)
    question = "What is the access code of the wool depot in Haarlem?"
    result = command("ask", path, question, "-m", SMOLVLM, "--max-tokens", 30)
    assert (str(codes[72]) in result.out, "only page 73," in result.err) == (True, True)
