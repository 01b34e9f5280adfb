"""llama.cpp's samplers. They are not thread-safe."""

import numpy as np

from llamavision._core.context import Floats
from llamavision._core.gbnf import check_gbnf
from llamavision._core.logs import last_error, native_call
from llamavision._core.native import Handle, ffi, lib
from llamavision._core.vocab import Vocab, encode_text
from llamavision.errors import ModelError, PromptError


class _Sampler(Handle):
    def accept(self, token: int) -> None:
        if not lib.lv_sampler_accept(self.pointer, token):
            raise ModelError(f"The sampler refused token {token}: {last_error()}")


class SamplerChain(_Sampler):
    """Samplers, applied in the order added. It must end with `add_greedy` or `add_random`."""

    def __init__(self) -> None:
        params = lib.llama_sampler_chain_default_params()
        super().__init__(lib.llama_sampler_chain_init(params), lib.llama_sampler_free)

    def add_penalties(
        self, n_vocab: int, window: int, repeat: float, frequency: float, presence: float
    ) -> None:
        self._add(lib.llama_sampler_init_penalties(n_vocab, window, repeat, frequency, presence))

    def add_greedy(self) -> None:
        self._add(lib.llama_sampler_init_greedy())

    def add_random(self, temperature: float, top_k: int, top_p: float, min_p: float, seed: int) -> None:
        self._add(lib.llama_sampler_init_temp(temperature))
        self._add(lib.llama_sampler_init_top_k(top_k))
        self._add(lib.llama_sampler_init_top_p(top_p, 1))
        self._add(lib.llama_sampler_init_min_p(min_p, 1))
        # The largest 32-bit seed would ask llama.cpp for a random one.
        self._add(lib.llama_sampler_init_dist(seed % (2**32 - 1)))

    def pick(self, logits: Floats) -> int:
        token: int = lib.lv_sampler_pick(self.pointer, ffi.from_buffer("float[]", logits), len(logits))
        if token < 0:
            raise ModelError(f"The sampler chose no token: {last_error()}")
        return token

    def _add(self, step: object) -> None:
        lib.llama_sampler_chain_add(self.pointer, step)


class Grammar(_Sampler):
    """A GBNF grammar. Accepting a token that it does not allow can abort the process."""

    def __init__(self, vocab: Vocab, source: str) -> None:
        if not source.strip() or "\0" in source:
            raise PromptError("The grammar is empty, or holds a NUL character.")
        check_gbnf(source)
        model, pointer = vocab.pointers()
        with native_call():
            if not (grammar := lib.lv_grammar_new(pointer, encode_text(source))):
                raise _grammar_error("is not valid GBNF")
        super().__init__(grammar, lib.llama_sampler_free, model)

    def allows(self, token: int) -> bool:
        logit = np.zeros(1, np.float32)
        self.mask(logit, token)
        return bool(logit[0] == 0)

    def mask(self, logits: Floats, first: int = 0) -> None:
        if not lib.lv_sampler_mask(self.pointer, ffi.from_buffer("float[]", logits), len(logits), first):
            raise _grammar_error("cannot be followed")


def _grammar_error(problem: str) -> PromptError:
    if "bad_alloc" in (cause := last_error()):
        return PromptError(
            "The grammar is too costly to enforce: it ran out of memory. The usual cause is left recursion."
        )
    return PromptError(f"The grammar {problem}: {cause}")
