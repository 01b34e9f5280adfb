"""What speculative decoding gains, and what it costs where there is nothing to gain."""

from functools import partial
from statistics import median
from string import ascii_uppercase

import numpy as np

import llamavision as lv
from benchmarks.support.full_width import hybrid_files
from benchmarks.support.harness import Sample, row, seconds, table
from tests.documents.samples import PROSE
from tests.pictures import CAT, COFFEE, ROCKET, SMOLVLM

MODEL = SMOLVLM
PROMPT_TOKENS = 1200
FIELDS = {
    "main_subject": {"type": "string", "maxLength": 20},
    "is_outdoors": {"type": "boolean"},
    "number_of_people": {"enum": [0, 1, 2]},
    "dominant_colour": {"enum": ["red", "blue", "brown"]},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}


def rows(run):
    """The time of one pass that checks several tokens."""
    model = lv.load(run.model, mmproj=False)
    with model.sequence() as sequence:
        model.decode_batch({sequence: np.arange(PROMPT_TOKENS) % model.vocab_size})

        def one_pass(n_rows):
            taken = seconds(lambda: model.decode_batch({sequence: range(n_rows)}, all_logits=True))
            sequence.truncate(PROMPT_TOKENS)
            return 1000 * taken

        def passes(n_rows):
            return median(one_pass(n_rows) for _ in range(15))

        samples = run.interleave({n_rows: partial(passes, n_rows) for n_rows in (1, 2, 4, 8, 16)}, rounds=15)
    table("Rows in a pass", "Milliseconds", "Against one row")
    for n_rows, sample in samples.items():
        row(n_rows, f"{sample:.1f}", f"{sample.median / samples[1].median:.2f}")


def describe(model, max_tokens=128, **options):
    ask = partial(model.generate, "Describe it.", detail="low", max_tokens=max_tokens, **options)
    return sum(ask(picture).timings.generate for picture in (CAT, COFFEE, ROCKET))


def watch(model):
    frames = [np.roll(lv.read_image(CAT), 3 * step, axis=1) for step in range(6)]
    seen = model.watch(frames, "What is in the picture?", reuse=False, max_tokens=32)
    return sum(one.reply.timings.generate for one in seen)


def answers(run):
    plain, drafting = (lv.load(run.model, speculate=one) for one in (False, True))
    # The penalty keeps the model from repeating itself, which drafts would gain from.
    no_end = dict.fromkeys(plain.end_tokens, -np.inf)
    useless = partial(describe, repeat_penalty=1.5, logit_bias=no_end, prediction=PROSE * 20)
    table("Answers", "Speed of generation, against speculate=False")
    for name, (work, rounds) in {
        "Descriptions": (describe, 9),
        "A schema of four fields": (partial(describe, schema=SCHEMA), 9),
        "watch, on six frames that pan over a photo": (watch, 9),
        "16 tokens, with a useless prediction": (partial(useless, max_tokens=16), 51),
        "128 tokens, with a useless prediction": (useless, 9),
    }.items():
        row(name, f"{gain(run, work, plain, drafting, rounds):.2f}")


def gain(run, work, plain, drafting, rounds):
    off, on = run.interleave({"off": partial(work, plain), "on": partial(work, drafting)}, rounds).values()
    # Times drift between rounds, so each round gives its own ratio.
    return Sample(list(np.divide(off.values, on.values)))


def recurrent(run):
    """Qwen3.5-2B's shape. Its weights are random, so it is made to write random capitals, a token each."""
    files = hybrid_files(run, "Q4_K_M", experts=False)
    plain, drafting = (lv.load(files, speculate=one) for one in (False, True))
    # The temperature is so high that a difference in rounding does not send the answer another way.
    capitals = {plain.tokenize(letter)[0]: 10_000 for letter in ascii_uppercase}
    options = {"max_tokens": 128, "logit_bias": capitals, "temperature": 100, "seed": 0}
    answer = plain.generate("Go on.", **options).text

    def write(prediction, model):
        return model.generate("Go on.", prediction=prediction, **options).timings.generate

    table("Prediction", "Speed of generation, against speculate=False")
    for name, prediction in {
        "Right": answer,
        "One token in 25 is wrong": "".join("?" if at % 25 == 24 else one for at, one in enumerate(answer)),
        "Useless": answer[::-1],
    }.items():
        row(name, f"{gain(run, partial(write, prediction), plain, drafting, rounds=5):.2f}")


PARTS = [rows, answers, recurrent]
