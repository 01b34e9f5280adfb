"""How long drafts are, and where they go among other work."""

import random
from types import SimpleNamespace

import pytest

from llamavision._core import Context
from llamavision._engine.draft_planner import DraftPlanner
from llamavision._engine.job import DecodeRequest, Draft
from llamavision._engine.scheduler import Scheduler
from tests.engine.tools import paused


def request(hit_rate, slot=0):
    draft = Draft([0] * 15, [hit_rate**n for n in range(1, 16)])
    return DecodeRequest(SimpleNamespace(id=slot), [], draft=draft)


def speed_up(cost_of, hit_rates):
    """Over simulated passes, whose times drift and are now and then far too long."""
    planner, chance, n_tokens, cost = DraftPlanner(), random.Random(0), 0, 0
    for step in range(2000):
        one = request(chance.choice(hit_rates))
        (one.n_drafted,) = planner.plan([one])
        noise = chance.uniform(0.9, 1.1) * (10 if chance.random() < 0.03 else 1) * (1 + step / 500)
        planner.record([one], cost_of(1 + one.n_drafted) * noise)
        n_tokens += 1 + sum(one.draft.chances[: one.n_drafted])
        cost += cost_of(1 + one.n_drafted)
    return n_tokens / cost


@pytest.mark.parametrize(
    "cost_of",
    [
        lambda rows: 1,
        lambda rows: 0.9 + 0.1 * rows,
        lambda rows: 0.5 + 0.5 * rows,
        lambda rows: rows,
        lambda rows: 1 if rows <= 4 else 3,
    ],
    ids=["free", "cheap", "dear", "no cheaper than a pass", "a step"],
)
@pytest.mark.parametrize("hit_rate", [0.2, 0.6, 0.9])
def test_lengths_come_near_the_best_for_what_rows_cost(cost_of, hit_rate):
    def best_pass(rate):
        passes = [(sum(rate**n for n in range(rows)), cost_of(rows)) for rows in range(1, 17)]
        return max(passes, key=lambda one: one[0] / one[1])

    tokens, costs = zip(best_pass(0), best_pass(hit_rate), strict=True)
    assert speed_up(cost_of, [0, hit_rate]) > max(0.97, 0.85 * sum(tokens) / sum(costs))


@pytest.mark.parametrize(("hit_rate", "lowest"), [(0.4, 0.98), (0.9, 1.8)], ids=["prose", "copying"])
def test_drafts_allow_for_the_graph_that_cuda_captures_after_a_change_of_size(hit_rate, lowest):
    """A pass of a new size runs with no graph, the next captures one, and later passes replay it."""
    planner, chance, sizes, n_tokens, cost = DraftPlanner(), random.Random(0), [1, 1], 0, 0
    for _ in range(2000):
        one = request(hit_rate if chance.random() < 0.25 else 0)
        (one.n_drafted,) = planner.plan([one])
        *_, before, last, this = sizes = [*sizes[-2:], 1 + one.n_drafted]
        seconds = (0.97 + 0.03 * this) * (1.4 if this != last else 1.6 if last != before else 1)
        planner.record([one], seconds * chance.uniform(0.9, 1.1))
        n_tokens, cost = n_tokens + 1 + sum(one.draft.chances[: one.n_drafted]), cost + seconds
    assert n_tokens / cost > lowest


def test_the_likeliest_tokens_get_a_batch_s_rows_and_a_full_batch_gets_none():
    good, poor = DraftPlanner().plan([request(0.95), request(0.3)])
    assert good > 5 > poor
    assert not any(DraftPlanner().plan([request(0.99, slot) for slot in range(60)]))


def test_a_draft_that_may_have_to_be_replayed_is_shorter_unless_it_is_sure():
    def length(hit_rate, replays):
        return DraftPlanner(replays=replays).plan([request(hit_rate)])[0]

    assert 0 < length(0.8, replays=True) < length(0.8, replays=False)
    assert length(1, replays=True) == 15


@pytest.fixture
def batches(monkeypatch):
    """For each batch, the rows of each sequence."""
    seen, decode = [], Context.decode

    def record(context, segments, **options):
        seen.append(rows := {})
        for one in segments:
            rows[one.sequence] = rows.get(one.sequence, 0) + len(one.tokens)
        decode(context, segments, **options)

    monkeypatch.setattr(Context, "decode", record)
    return seen


def test_an_answer_that_drafts_is_not_taken_for_a_prefill(tiny, untimed, batches):
    """Prefills take turns, and it would wait for every other batch."""
    options = {"max_tokens": 400, "logit_bias": {tiny.tokenize("a")[0]: 100}}
    with paused(tiny):
        answer, others = tiny.stream("?", **options), []
        long_prompts = [tiny.prepare(word * 300) for word in (" no", " is")]

        def ask_more():
            if answer._generation._n_accepted > 30 and not others:
                others.extend(tiny.stream(prompt, max_tokens=1) for prompt in long_prompts)

        answer._handle.job.listeners.append(ask_more)
    assert answer.reply.usage.accepted_draft_tokens > 300
    assert [len(other.reply.tokens) for other in others] == [1, 1]
    shared = [rows for rows in batches if rows.keys() != {0}]
    assert len(shared) >= 4
    assert all(rows.get(0) == 1 for rows in shared)


@pytest.mark.parametrize("reuse_prefix", [True, False])
def test_slow_rows_shorten_drafts_unless_answers_must_be_repeatable(
    load_tiny, monkeypatch, batches, reuse_prefix
):
    compute = Scheduler._compute

    def answer(cost_of):
        def compute_at_that_cost(*arguments, **options):
            _, failure = compute(*arguments, **options)
            return cost_of(sum(batches[-1].values())), failure

        monkeypatch.setattr(Scheduler, "_compute", compute_at_that_cost)
        model = load_tiny(dtype="F16", reuse_prefix=reuse_prefix)
        bias = {model.tokenize("a")[0]: 130, model.tokenize("b")[0]: 100}
        return model.generate(
            "?", max_tokens=400, logprobs=0, temperature=20, top_k=2, seed=0, logit_bias=bias
        )

    cheap, dear = answer(lambda rows: 1), answer(lambda rows: rows)
    if reuse_prefix:
        assert cheap.usage.draft_tokens > 2 * dear.usage.draft_tokens
    else:
        assert (cheap.logprobs, cheap.usage.draft_tokens) == (dear.logprobs, dear.usage.draft_tokens)
