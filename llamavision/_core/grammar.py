"""llama.cpp's grammar sampler. It is not thread-safe."""

import numpy as np

from llamavision._core.context import Floats
from llamavision._core.gbnf import check_gbnf
from llamavision._core.logs import last_error, native_call
from llamavision._core.native import Handle, ffi, lib
from llamavision._core.vocab import Vocab, encode_text
from llamavision.errors import ModelError, PromptError


class Grammar(Handle):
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

    def accept(self, token: int) -> None:
        if not lib.lv_sampler_accept(self.pointer, token):
            raise ModelError(f"The sampler refused token {token}: {last_error()}")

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
