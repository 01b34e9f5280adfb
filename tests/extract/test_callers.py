"""`extract` from the commands, and from the Ray callable."""

import csv
import json

import pytest
from PIL import Image

import llamavision as lv
from llamavision._cli import main
from llamavision.ray import Generate
from tests.media.videos import counting_video
from tests.pictures import noise

SCHEMA = {"properties": {"wet": {"type": "boolean"}, "sky": {"properties": {"colour": {"enum": ["a", "b"]}}}}}
EXTRACT = "--extract", json.dumps(SCHEMA)


@pytest.fixture
def run(tiny_files, capfd):
    def run(*words):
        code = main([*map(str, words), "-m", str(tiny_files().model), "--threads", "1"])
        return code, *capfd.readouterr()

    return run


def as_json(extraction):
    return {"parsed": extraction.data, "confidence": pytest.approx(extraction.confidence, abs=0.01)}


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
    assert {key: line[key] for key in ("parsed", "confidence")} == as_json(seen.extraction)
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


def test_batch_stops_for_a_bad_schema_and_goes_on_after_a_field_that_does_not_end(run, fill, tmp_path):
    def batch(field):
        schema = json.dumps({"properties": {"a": field}})
        return run(
            "batch", fill("a.png"), "--extract", schema, "--max-tokens", 2, "-o", tmp_path / "out.jsonl"
        )

    assert batch({"not": {"const": 1}})[0] == 1
    assert batch({"type": "array", "items": {"type": "object"}, "minItems": 9})[0] == 1
    assert "did not end" in json.loads((tmp_path / "out.jsonl").read_text())["error"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["ask", "a.png", "Why?", *EXTRACT], "'Why?' is no picture"),
        (["ask"], "no question"),
        (["ask", "Why?", "--start", 5], "part of a --video"),
        (["ask", *EXTRACT], "needs an image"),
        (["ask", *EXTRACT, "--seed", 1], "--seed cannot go"),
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
    row = {"parsed": json.loads(columns["answer"][0]), "confidence": json.loads(columns["confidence"][0])}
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
