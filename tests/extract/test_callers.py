"""`extract` from the commands, and from the Ray callable."""

import csv
import json

import pytest
from PIL import Image

import llamavision as lv
from llamavision._cli import main
from llamavision._runs.journal import Entry
from llamavision._runs.spreadsheet import _values
from llamavision.ray import Generate
from tests.media.videos import counting_video
from tests.pictures import noise
from tests.scripted import END, write_scripted

SCHEMA = {"properties": {"wet": {"type": "boolean"}, "sky": {"properties": {"colour": {"enum": ["a", "b"]}}}}}
EXTRACT = "--extract", json.dumps(SCHEMA)


@pytest.fixture
def run(tiny_files, capfd):
    def run(*words):
        code = main([*map(str, words), "-m", str(tiny_files().model), "--threads", "1"])
        return code, *capfd.readouterr()

    return run


def as_json(extraction):
    confidence = pytest.approx(extraction.confidence, abs=0.01)
    return {"parsed": extraction.data, "confidence": confidence, "said": extraction.text}


def test_ask(run, tiny, fill):
    picture = fill("a.png") / "a.png"
    expected = tiny.extract(picture, schema=SCHEMA)
    assert json.loads(run("ask", picture, *EXTRACT, "--json")[1]) == as_json(expected)
    lines = [line.split() for line in run("ask", *EXTRACT, picture)[1].splitlines()]
    assert [line[1:] for line in lines] == [
        ["wet:", json.dumps(expected.value["wet"])],
        ["sky.colour:", json.dumps(expected.value["sky"]["colour"])],
    ]
    assert float(lines[0][0]) == pytest.approx(expected.confidence["wet"], abs=0.01)


def test_ask_about_a_part_of_a_video(run, tiny, tmp_path):
    video = counting_video(tmp_path / "a.mp4", 30)
    out = run("ask", "--video", video, "--start", 1, "--end", 1.2, *EXTRACT, "--json")[1]
    assert json.loads(out) == as_json(tiny.extract(lv.Clip(video, start=1, end=1.2), schema=SCHEMA))


def test_watch_with_a_region(run, tiny, tmp_path):
    video = counting_video(tmp_path / "a.mp4", 3)
    (seen,) = tiny.watch(video, extract=SCHEMA, region=(0, 2, 20, 12))
    line = json.loads(run("watch", video, *EXTRACT, "--region", "0, 2, 20, 12", "--json")[1])
    assert {key: line[key] for key in ("parsed", "confidence", "said")} == as_json(seen.extraction)
    assert "sky.colour" in run("watch", video, *EXTRACT)[1]


def test_batch_writes_goes_on_and_exports(run, tiny, fill, tmp_path):
    folder, output = fill("a.png", "b.png"), tmp_path / "out.jsonl"
    (folder / "c.png").write_bytes(b"no picture")
    assert run("batch", folder, *EXTRACT, "-o", output)[0] == 1
    Image.fromarray(noise(9)).save(folder / "d.png")
    code, _, err = run("batch", folder, *EXTRACT, "-o", output, "--csv", tmp_path / "out.csv")
    assert (code, "1 answered, 0 failed, 2 done before, 1 failed before" in err) == (1, True)

    lines = {line["image"]: line for line in map(json.loads, output.read_text().splitlines())}
    expected = as_json(tiny.extract(folder / "b.png", schema=SCHEMA))
    assert {key: lines["b.png"][key] for key in expected} == expected
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))
    assert rows[1]["parsed.sky.colour"] == expected["parsed"]["sky"]["colour"]
    assert float(rows[1]["confidence.wet"]) == lines["b.png"]["confidence"]["wet"]

    other = json.dumps({"properties": {"dry": {"type": "boolean"}}})
    assert "other settings" in run("batch", folder, "--extract", other, "-o", output)[2]


def test_batch_stops_for_a_bad_schema(run, fill, tmp_path):
    schema = json.dumps({"properties": {"a": {"not": {"const": 1}}}})
    code, _, err = run("batch", fill("a.png"), "--extract", schema, "-o", tmp_path / "out.jsonl")
    assert (code, "cannot be enforced" in err) == (1, True)


DATED = {"properties": {"day": {"type": "string", "format": "date"}, "note": {"type": "string"}}}


@pytest.fixture
def dater(tmp_path):
    """A model that answers every question with an ambiguous date."""
    return write_scripted(tmp_path / "dater", ["03/04", "/2025", END], template=None)


@pytest.fixture
def run_dater(dater, capfd):
    def run(*words):
        code = main(
            [*map(str, words), "--extract", json.dumps(DATED), "-m", str(dater.model), "--threads", "1"]
        )
        return code, *capfd.readouterr()

    return run


def test_batch_leaves_an_unread_field_empty_keeps_its_text_and_counts_it(run_dater, fill, tmp_path):
    batch = "batch", fill("a.png", "b.png"), "-q", "-o", tmp_path / "out.jsonl", "--csv", tmp_path / "out.csv"
    for _ in range(2):  # the second run finds all done
        code, _, err = run_dater(*batch)
        assert (code, "2 fields are unread" in err) == (0, True)
    row = next(csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))
    assert [row[name] for name in ("parsed.day", "said.day", "parsed.note")] == ["", *["03/04/2025"] * 2]
    assert row["unread"].startswith("day: '03/04/2025' could be 3 April or 4 March. Pass --locale")

    assert "other settings" in run_dater(*batch, "--locale", "en-GB")[2]
    for spelling in "en-GB", "en_gb":
        assert run_dater(*batch[:4], output := tmp_path / "gb.jsonl", "--locale", spelling) == (0, "", "")
    assert json.loads(output.read_text().splitlines()[0])["parsed"]["day"] == "2025-04-03"


def test_ask_fails_for_an_unread_field_after_printing_the_others(run_dater, fill):
    code, out, err = run_dater("ask", picture := fill("a.png") / "a.png")
    assert (code, "day: unread" in out, "note" in out, "Pass --locale" in err) == (1, True, True, True)
    assert (
        json.loads(run_dater("ask", picture, "--locale", "en-US", "--json")[1])["parsed"]["day"]
        == "2025-03-04"
    )


def test_every_caller_takes_a_locale(run_dater, dater, tmp_path):
    settings = {"extract": DATED, "locale": "en-GB"}
    with lv.load(dater, threads=1) as model:
        [seen], [(_, result)] = (
            model.watch([noise(0)], **settings),
            model.generate_each([noise(0)], **settings),
        )
    line = run_dater("watch", counting_video(tmp_path / "a.mp4", 3), "--locale", "en-GB", "--json")[1]
    row = Generate(model=dater, load={"threads": 1}, **settings)({"image": [noise(0)]})
    results = seen.extraction.data, result.data, json.loads(line)["parsed"], json.loads(row["answer"][0])
    assert [data["day"] for data in results] == ["2025-04-03"] * 4


def test_ray_leaves_an_unread_field_empty_and_keeps_its_text(dater):
    row = Generate(model=dater, load={"threads": 1}, extract=DATED)({"image": [noise(0)]})
    answer, said, unread = (json.loads(row[name][0]) for name in ("answer", "said", "unread"))
    assert (answer["day"], said["day"], list(unread), row["error"][0]) == (None, "03/04/2025", ["day"], "")


def test_a_table_has_no_columns_for_the_items_of_a_list():
    names = ["lines", "lines.0", "lines.0.price", "tags", "tags.1"]
    record = {"parsed": {"lines": [{"price": 2}], "tags": [1]}, "confidence": dict.fromkeys(names, 1)}
    columns = _values(Entry(b"a.png", json.dumps(record).encode()), split_parsed=True)
    assert [column[1] for column in columns if column[0] == "confidence"] == ["lines", "tags", "tags.1"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["ask", "a.png", "Why?", *EXTRACT], "'Why?' is no picture"),
        (["ask"], "no question"),
        (["ask", "Why?", "--start", 5], "part of a --video"),
        (["ask", *EXTRACT], "needs an image"),
        (["ask", *EXTRACT, "--seed", 1], "--seed cannot go"),
        (["ask", "Why?", "--locale", "de"], "--locale says how --extract reads"),
        (["ask", *EXTRACT, "--locale", "xx"], "no locale 'xx'"),
        (["watch", "a.mp4"], "either a question"),
        (["batch", ".", "Why?", *EXTRACT, "-o", "out.jsonl"], "either a question"),
    ],
)
def test_mistakes_are_named(run, words, message):
    code, _, err = run(*words)
    assert (code, message in err) == (1, True)


def test_the_ray_callable(tiny, tiny_files):
    def make(**options):
        return Generate(model=tiny_files(), load={"threads": 1}, **options)

    columns = make(extract=SCHEMA)({"image": [noise(0), b"no picture"]})
    names = {"parsed": "answer", "confidence": "confidence", "said": "said"}
    row = {key: json.loads(columns[name][0]) for key, name in names.items()}
    assert row == as_json(tiny.extract(noise(0), schema=SCHEMA))
    assert [bool(error) for error in columns["error"]] == [False, True]
    make(
        extract={
            "properties": {"tags": {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True}}
        }
    )
    for bad in [{"type": "integer"}, {"properties": {"a": {"not": {"const": 1}}}}]:
        with pytest.raises(lv.PromptError):
            make(extract=bad)
