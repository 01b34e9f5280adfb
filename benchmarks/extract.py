"""How often `extract` is right, how well its confidence tells, and what further fields cost.

`accuracy` needs scikit-image, scikit-learn and matplotlib, for their sample photos.
"""

import json
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial
from itertools import count, pairwise
from statistics import mean

import numpy as np

import llamavision as lv
from benchmarks.support import known_fields
from benchmarks.support.harness import row, seconds, table
from benchmarks.support.known_fields import boolean, one_of, text
from tests.pictures import COFFEE

MODEL = "smolvlm-500m"
BANDS = [0, 0.5, 0.7, 0.9, 0.99, 1.001]


def add_arguments(parser):
    parser.add_argument("--detail", choices=["low", "auto", "high"], default="auto")


def cases(run, model):
    """No wording was tuned on these photos, or on this seed."""
    photos = [] if run.quick else known_fields.photos()
    for case in [*photos, *known_fields.drawings(seed=1, each=run.size(10, quick=1))]:
        yield case._replace(image=model.encode_image(case.image, detail=run.detail))


def is_right(value, truth):
    return value.strip().lower() == truth.lower() if isinstance(value, str) and truth else value == truth


def kind_of(field):
    return "enum" if "enum" in field else "optional" if isinstance(field["type"], list) else field["type"]


def by_name(schema):
    fields = schema["properties"].items()
    bare = {name: {key: field[key] for key in field if key != "description"} for name, field in fields}
    return schema | {"properties": bare}


def one_answer(model, case, prompt):
    """An answer that is cut short has no values."""
    with suppress(lv.IncompleteError):
        return model.generate(prompt, case.image, schema=case.schema, max_tokens=300).parsed
    return {}


def accuracy(run):
    model = lv.load(run.model)
    errors, totals, marks = defaultdict(Counter), Counter(), []
    for case in cases(run, model):
        fields = case.schema["properties"]
        names = ", ".join(map(json.dumps, fields))
        listing = "".join(f'\n"{name}": {field["description"]}' for name, field in fields.items())
        described = model.extract(case.image, schema=case.schema)
        values = {
            "schema=, names": one_answer(model, case, f"Describe the picture as JSON, with {names}."),
            "schema=, descriptions": one_answer(model, case, f"Describe the picture as JSON, with:{listing}"),
            "extract, names": model.extract(case.image, schema=by_name(case.schema)).value,
            "extract, descriptions": described.value,
        }
        for name, truth in case.truth.items():
            totals[kind := kind_of(fields[name])] += 1
            for way, value in values.items():
                errors[way][kind] += not (name in value and is_right(value[name], truth))
            marks.append((described.confidence[name], is_right(described.value[name], truth)))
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
        "Five, two of them written": partial(model.extract, schema={"properties": mixed}),
    }
    times = run.interleave({name: partial(on_new_picture, ask) for name, ask in asks.items()}, rounds=15)
    table("Work", "Seconds", "Against one field")
    for name, sample in times.items():
        row(name, f"{sample:.3f}", f"{sample.median / times['One field'].median:.2f}")


PARTS = [accuracy, speed]
