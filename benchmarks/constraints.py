"""What an ordinary constraint costs, in its worker process.

python -m benchmarks.constraints
"""

import itertools
from functools import partial

import psutil

import llamavision as lv
from benchmarks.harness import SMOLVLM, interleave, seconds

N_TOKENS = 64


def main() -> None:
    lengths = itertools.count(1000)
    with lv.load(SMOLVLM, progress=False) as model:

        def ask(n_tokens: int, *, constrained: bool) -> None:
            regex = f"(?s:.){{{next(lengths)}}}" if constrained else None
            reply = model.generate("Write a long story.", max_tokens=n_tokens, regex=regex)
            assert len(reply.tokens) == n_tokens

        ask(1, constrained=False)
        print(f"The first constraint: {seconds(partial(ask, 1, constrained=True)):.2f} s")
        helper = max(one.memory_info().rss for one in psutil.Process().children())
        print(f"The helper process: {helper / 1e6:.0f} MB")
        contestants = {
            f"{n_tokens} tokens, {name}": partial(seconds, partial(ask, n_tokens, constrained=constrained))
            for n_tokens in (1, N_TOKENS)
            for name, constrained in {"free": False, "with a regex": True}.items()
        }
        for name, sample in interleave(contestants, rounds=9).items():
            print(f"{name}: {sample:.3f} s")


if __name__ == "__main__":
    main()
