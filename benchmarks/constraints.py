"""What an ordinary constraint costs, in its worker process.

python -m benchmarks.constraints
"""

import itertools
from functools import partial

import psutil

import llamavision as lv
from benchmarks.harness import SMOLVLM, interleave, seconds

N_TOKENS = 64
TOOL = {"name": "search", "parameters": {"properties": {"query": {"type": "string"}}}}


def main() -> None:
    lengths = itertools.count(1000)
    with lv.load(SMOLVLM, progress=False) as model:

        def ask(n_tokens: int, kind: str) -> None:
            # SmolVLM is not shown a single tool, so the prompt is the same for all.
            options = {"regex": f"(?s:.){{{next(lengths)}}}", "tools": [TOOL]}
            given = {kind: options[kind]} if kind in options else {}
            reply = model.generate("Write a long story.", max_tokens=n_tokens, **given)
            assert len(reply.tokens) == n_tokens

        ask(1, "free")
        print(f"The first constraint: {seconds(partial(ask, 1, 'regex')):.2f} s")
        helper = max(one.memory_info().rss for one in psutil.Process().children())
        print(f"The helper process: {helper / 1e6:.0f} MB")
        contestants = {
            f"{n_tokens} tokens, {kind}": partial(seconds, partial(ask, n_tokens, kind))
            for n_tokens in (1, N_TOKENS)
            for kind in ("free", "regex", "tools")
        }
        for name, sample in interleave(contestants, rounds=9).items():
            print(f"{name}: {sample:.3f} s")


if __name__ == "__main__":
    main()
