"""Answers a question whose value the model must write."""

import json
import math
from typing import NamedTuple

import numpy as np

from llamavision._constraints.source import Constraint, ConstraintSource
from llamavision._engine.branches import Answering, Tokens
from llamavision._tasks.extract.form import FieldAnswer, Question
from llamavision._tasks.extract.plain_values import readings, without_markup
from llamavision._tasks.task import Pipeline
from llamavision.errors import IncompleteError

# A plain answer that is longer than this is no number or date.
_MAX_VALUE_TOKENS = 48


class _PlainAnswer(NamedTuple):
    text: str
    probability: float
    is_whole: bool


class Writer:
    """Takes the model's plain answer if that fits the field, and otherwise constrains it."""

    def __init__(self, pipeline: Pipeline, question: Question, max_tokens: int) -> None:
        assert question.shape
        self._pipeline, self._vocab = pipeline, pipeline.vocab
        self._question, self._shape = question, question.shape
        self._max_tokens = max_tokens
        # Compiled now, so that a schema that cannot be enforced raises before the model runs.
        self._precompiled = None if self._shape.has_only_bounds else self._compile()
        # Many models put a space before a number, and end an answer with a full stop.
        space, stop = (tuple(self._vocab.tokenize_continuation(text)[:1]) for text in " .")
        self._drafts = space if self._shape.types & {"integer", "number"} else (), stop

    def guess(self, start: Tokens) -> Tokens:
        return self._drafts[bool(start)]

    def write(self) -> Answering[FieldAnswer]:
        shape = self._shape
        if not (shape.items or shape).is_scalar:
            return (yield from self._write_json(""))
        is_open_ended = bool(shape.items) or (shape.types <= {"string"} and not shape.has_form)
        limit = self._max_tokens if is_open_ended else min(self._max_tokens, _MAX_VALUE_TOKENS)
        plain = yield from self._write_plainly(limit)
        text = without_markup(plain.text) if self._question.is_brief else plain.text.strip()
        for reading in readings(text, shape) if plain.is_whole or is_open_ended else ():
            if self._fits(reading):
                return FieldAnswer(json.loads(reading), plain.probability if plain.is_whole else 0.0)
        forced = yield from self._write_json(" " if plain.text.startswith(" ") and shape.is_scalar else "")
        return FieldAnswer(forced.value, 0.0)  # it fits the schema, but is not what the model meant

    def _write_plainly(self, limit: int) -> Answering[_PlainAnswer]:
        vocab, tokens = self._vocab, Tokens()
        data, logprob, is_whole = b"", 0.0, False
        while len(tokens) < limit and not is_whole:
            row = yield tokens
            row[vocab.suppressed_tokens] = -np.inf
            token = int(row.argmax())
            is_whole = token in vocab.end_tokens or token in vocab.control_tokens
            piece = b"" if is_whole else vocab.piece(token)
            # A full stop or an end token counts towards the confidence only if it is the first token.
            if piece not in (b"", b".") or not tokens:
                logprob += float(row[token])
            tokens, data = (*tokens, token), data + piece
            for word in self._pipeline.builder.stop_words:
                data, found, _ = data.partition(word.encode())
                is_whole |= bool(found)
        return _PlainAnswer(data.decode(errors="replace"), math.exp(logprob), is_whole)

    def _fits(self, reading: str) -> bool:
        if self._shape.has_only_bounds:  # most fields do, and so need no constraint process
            return self._shape.is_within_bounds(json.loads(reading))
        tokens = [*self._vocab.tokenize_continuation(reading), min(self._vocab.end_tokens)]
        return all(map(self._new_constraint().try_accept, tokens))

    def _write_json(self, opening: str) -> Answering[FieldAnswer]:
        """Writes the value under the field's constraint, and ends it as soon as the model would move on.

        The model is not shown a string's opening quote.
        """
        vocab, constraint = self._vocab, self._new_constraint()
        ends, [quote] = list(vocab.end_tokens), vocab.tokenize_continuation('"')
        is_string = self._shape.types == {"string"} and constraint.try_accept(quote)
        tokens, data, logprob = tuple(vocab.tokenize_continuation(opening)), b'"' * is_string, 0.0
        while len(tokens) < self._max_tokens:
            row = yield tokens
            allowed = constraint.allowed_tokens(())
            is_complete, allowed[ends] = allowed[ends].any(), False
            if allowed[token := int(row.argmax())]:
                logprob += float(row[token])
            elif is_complete:
                return FieldAnswer(json.loads(data), math.exp(logprob))
            elif is_string and allowed[quote]:
                token = quote
            else:
                token = int(np.where(allowed, row, -np.inf).argmax())
                logprob += float(row[token])
            constraint.try_accept(token)
            tokens, data = (*tokens, token), data + vocab.piece(token)
        raise IncompleteError(
            f"The field {self._question.field_name!r} did not end within {self._max_tokens:,} tokens. "
            "Give its lists maxItems and its strings maxLength, or raise max_tokens."
        )

    def _new_constraint(self) -> Constraint:
        constraint, self._precompiled = self._precompiled or self._compile(), None
        return constraint

    def _compile(self) -> Constraint:
        return self._pipeline.constraints.compile_source(
            ConstraintSource.from_schema(self._shape.standalone())
        )
