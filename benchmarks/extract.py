"""How often `extract` is right, how well its confidence tells, and what further fields cost.

`accuracy` needs scikit-image, scikit-learn and matplotlib, for their sample photos. `receipts` needs a folder
of scans from ICDAR 2019's SROIE task. Beside each NAME.jpg is NAME.json, with its company, date, address and
total, as in github.com/zzzDavid/ICDAR-2019-SROIE.
"""

import base64
import io
import json
import random
import re
import sys
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial
from itertools import count, pairwise
from pathlib import Path
from statistics import mean, median

import dateutil.parser
import numpy as np
from starlette.testclient import TestClient

import llamavision as lv
from benchmarks.support import known_fields
from benchmarks.support.harness import Sample, load_uncached, row, seconds, table
from benchmarks.support.known_fields import boolean, one_of, text
from llamavision.server import create_app
from tests.pictures import COFFEE

MODEL = "smolvlm-500m"
BANDS = [0, 0.5, 0.9, 1.001]
TRUSTED = 0.9
# Each is asked for by its name alone. The scans are Malaysian.
RECEIPT = {
    "company": {"type": "string"},
    "date": {"type": "string", "format": "date"},
    "address": {"type": "string"},
    "total": {"type": "number"},
}
LOCALE = "en-MY"


def add_arguments(parser):
    parser.add_argument("--detail", choices=["low", "auto", "high"], default="auto")
    parser.add_argument("--receipts", type=Path, help="the folder of scans")


def cases(run):
    """No wording was tuned on these photos, or on this seed."""
    photos = [] if run.quick else known_fields.photos()
    return [*photos, *known_fields.drawings(seed=1, each=run.size(10, quick=1))]


def is_right(value, truth):
    return value.strip().lower() == truth.lower() if isinstance(value, str) and truth else value == truth


def kind_of(field):
    return "enum" if "enum" in field else "optional" if isinstance(field["type"], list) else field["type"]


def by_name(schema):
    fields = schema["properties"].items()
    bare = {name: {key: field[key] for key in field if key != "description"} for name, field in fields}
    return schema | {"properties": bare}


def one_answer(model, case, prompt, settings):
    """An answer that is cut short has no values."""
    with suppress(lv.IncompleteError):
        return model.generate(prompt, case.image, schema=case.schema, **settings).parsed
    return {}


def from_server(client, case, prompt, settings):
    """A request that is refused for one unread field has no values."""
    case.image.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    shown = {"type": "image_url", "image_url": {"url": url, "detail": settings["detail"]}}
    request = {
        "messages": [{"role": "user", "content": [shown, {"type": "text", "text": prompt}]}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "fields", "schema": case.schema}},
        "max_tokens": settings["max_tokens"],
    }
    response = client.post("/v1/chat/completions", json=request)
    if response.status_code == 422:
        return {}
    [choice] = response.raise_for_status().json()["choices"]
    return json.loads(choice["message"]["content"]) if choice["finish_reason"] == "stop" else {}


def accuracy(run):
    model = lv.load(run.model)
    errors, totals, marks = defaultdict(Counter), Counter(), []
    client = TestClient(create_app(model), base_url="http://localhost")
    settings = {"detail": run.detail, "max_tokens": run.size(300, quick=4)}
    for case in cases(run):
        fields = case.schema["properties"]
        named = f"Describe the picture as JSON, with {', '.join(map(json.dumps, fields))}."
        shown = f"Describe the picture. Answer with JSON that fits this schema:\n{json.dumps(case.schema)}"
        described = model.extract(case.image, schema=case.schema, **settings)
        values = {
            "schema=, names": one_answer(model, case, named, settings),
            "schema=, the schema shown": one_answer(model, case, shown, settings),
            "The server, names": from_server(client, case, named, settings),
            "The server, the schema shown": from_server(client, case, shown, settings),
            "extract, names": model.extract(case.image, schema=by_name(case.schema), **settings).data,
            "extract, descriptions": described.data,
        }
        for name, truth in case.truth.items():
            totals[kind := kind_of(fields[name])] += 1
            for way, value in values.items():
                errors[way][kind] += not (name in value and is_right(value[name], truth))
            marks.append((described.confidence[name], is_right(described.data[name], truth)))
    table("Errors", f"In {totals.total()} fields", *(f"{total} {kind}" for kind, total in totals.items()))
    for way, counts in errors.items():
        row(way, counts.total(), *(counts[kind] for kind in totals))
    print_calibration(marks)


def print_calibration(marks):
    gap = 0
    table("Confidence from", "Fields", "Claimed", "Right")
    for low, high in pairwise(BANDS):
        if band := [mark for mark in marks if low <= mark[0] < high]:
            claimed, right = map(mean, zip(*band, strict=True))
            gap += abs(claimed - right) * len(band) / len(marks)
            row(low, len(band), f"{claimed:.0%}", f"{right:.0%}")
    print(f"\nThe expected calibration error is {gap:.3f}.")


def scans(run):
    """Each scan's path and labels. A quick run has one drawing in their place."""
    if run.quick:
        known_fields.receipt(random.Random(0)).image.save(path := run.scratch / "receipt.jpg")
        return [(path, {"company": "A", "date": "01/02/23", "address": "B", "total": "1.00"})]
    if not run.receipts:
        sys.exit("Name the folder of scans with --receipts. --help says what it must hold.")
    paths = sorted(run.receipts.glob("*.jpg"))
    return [(path, json.loads(path.with_suffix(".json").read_text("utf-8"))) for path in paths]


def is_as_labelled(name, value, label):
    """Text is compared without case, spaces or punctuation. A label's date has its day or its year first."""
    if value is None:
        return False
    if name == "total":
        return value == float(re.sub(r"[^\d.]", "", label))
    if name == "date":
        day = dateutil.parser.parse(label, dayfirst=not re.match(r"\d{4}", label))
        return value == day.date().isoformat()
    return re.sub(r"\W", "", value).upper() == re.sub(r"\W", "", label).upper()


def receipts(run):
    model, marks, n_unread = lv.load(run.model), defaultdict(list), Counter()
    settings = {"locale": LOCALE, "detail": run.detail, "max_tokens": run.size(None, quick=4)}
    for path, labels in scans(run):
        result = model.extract(path, schema={"properties": RECEIPT}, **settings)
        for name, value in result.data.items():
            for key in name, "All":
                marks[key].append((result.confidence[name], is_as_labelled(name, value, labels[name])))
                n_unread[key] += name in result.unread
    table("Field", "Fields", "Right", "Unread", f"Confidence of {TRUSTED} or more", "Of those, right")
    trusted = {name: [is_so for chance, is_so in marks[name] if chance >= TRUSTED] for name in marks}
    right = {name: [is_so for _, is_so in marks[name]] for name in marks}
    for name in *RECEIPT, "All":
        row(name, len(right[name]), sum(right[name]), n_unread[name], len(trusted[name]), sum(trusted[name]))
    print_calibration(marks["All"])
    run.expect(mean(right["date"]) >= 0.85, "85% of dates are right")
    run.expect(mean(right["total"]) >= 2 / 3, "two thirds of totals are right")
    run.expect(mean(trusted["All"] or [0]) >= 0.93, "93% of the trusted fields are right")
    run.expect(len(trusted["All"]) >= 0.4 * len(right["All"]), "40% of the fields are trusted")


def receipt_speed(run):
    model, ratios = load_uncached(run.model), []
    settings = {"detail": run.detail, "max_tokens": run.size(None, quick=4)}
    five = {"properties": RECEIPT | {"tax": {"type": "number"}}}
    asks = {
        "one": partial(model.generate, "What is the total?\nAnswer briefly.", **settings),
        "five": partial(model.extract, schema=five, locale=LOCALE, **settings),
    }
    for index, (path, _) in enumerate(scans(run)):
        timed = {name: partial(seconds, partial(ask, path)) for name, ask in asks.items()}
        times = run.interleave(timed, rounds=1, warm_up=int(not index))
        ratios.append((times["one"].median, times["five"].median))
    ratio = Sample([five / one for one, five in ratios])
    table("Seconds for one short question", "For five fields", "Times as long")
    row(*(f"{median(column):.1f}" for column in zip(*ratios, strict=True)), f"{ratio:.2f}")
    run.expect(ratio.median <= 1.4, "five fields take at most 1.4 times as long as one question")


def speed(run):
    model = lv.load(run.model)
    first = {"has_person": boolean("Is there a person?")}
    scored = first | {
        "has_cup": boolean("Is there a cup?"),
        "is_indoors": boolean("Is this indoors?"),
        "drink": one_of("What drink is this?", ["coffee", "tea", "water", "orange juice", "wine"]),
        "colour": one_of("What colour is the saucer?", known_fields.COLOURS),
    }
    mixed = dict(list(scored.items())[:3]) | {
        "cups": known_fields.count("How many cups are there?"),
        "drink": text("What drink is this?"),
    }
    photo, shifts = lv.read_image(COFFEE), count(1)

    def on_new_picture(ask):
        picture = np.roll(photo, next(shifts), axis=1)
        return seconds(lambda: ask(picture, detail=run.detail))

    asks = {
        "One field": partial(model.extract, schema={"properties": first}),
        "choose": partial(model.choose, "Is there a person?\nAnswer yes or no.", options=["yes", "no"]),
        "Five, all scored": partial(model.extract, schema={"properties": scored}),
        "Five, two of them written": partial(model.extract, schema={"properties": mixed}, max_tokens=16),
    }
    times = run.interleave({name: partial(on_new_picture, ask) for name, ask in asks.items()}, rounds=15)
    table("Work", "Seconds", "Against one field")
    for name, sample in times.items():
        row(name, f"{sample:.3f}", f"{sample.median / times['One field'].median:.2f}")


PARTS = [accuracy, receipts, receipt_speed, speed]
