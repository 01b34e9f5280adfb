"""Chooses each token from the model's logits."""

from collections import Counter
from collections.abc import Callable, Sequence
from random import Random

import numpy as np
from numpy.typing import NDArray

from llamavision._constraints.source import Constraint
from llamavision._core import Floats, Vocab, softmax_weights, top_tokens
from llamavision._engine.logits import NonFiniteLogitsError, log_softmax
from llamavision._generation.options import GenerationParams
from llamavision._generation.reply import TokenLogprob
from llamavision.errors import PromptError

_GREEDY_BELOW = 1e-5  # a lower temperature would overflow the logits
# The constraint for tool calls is too slow to try the whole vocabulary, so it tries this many tokens first.
_N_LIKELIEST = 64


class Sampler:
    def __init__(
        self, vocab: Vocab, params: GenerationParams, constraint: Constraint | None, *, has_tools: bool
    ) -> None:
        self._constraint = constraint
        self._end_tokens = vocab.end_tokens
        self._n_likeliest = _N_LIKELIEST if has_tools else 0

        # Control tokens are banned under a constraint, as their spellings could pass for the text that it
        # describes. Tool calls and boxes are exempt, because their formats use control tokens.
        is_text = constraint and not (has_tools or params.allows_control_tokens)
        controls = vocab.control_tokens - vocab.end_tokens if is_text else ()
        self._controls = np.array(list(controls), np.intp)
        bias = {vocab.check_token(token): value for token, value in (params.logit_bias or {}).items()}
        bias |= dict.fromkeys(vocab.suppressed_tokens, -np.inf)
        self._biased = np.array(list(bias), np.intp)
        self._bias = np.array(list(bias.values()), np.float32)

        self._params = params
        self._random = Random(None if params.seed is None else params.seed % 2**64)
        self._counts: Counter[int] = Counter()
        self._constrained_tokens: list[int] = []  # the reasoning is not among them

    def propose(self, logits: Floats) -> int:
        """Picks a token and ignores the constraint. Penalties count the token only after `accept`."""
        return self._pick(self._with_bias(logits))

    def accept(self, token: int) -> None:
        if token not in self._end_tokens:
            self._counts[token] += 1

    def sample(self, logits: Floats) -> int:
        """Chooses and accepts the answer's next token, within the constraint."""
        logits = self._with_bias(logits)
        if self._constraint:
            logits = logits.copy()
            logits[self._controls] = -np.inf
        token = self._pick(logits)
        # Masking the whole vocabulary is slow, and the model's own choice is usually allowed.
        if self._constraint and not self._constraint.try_accept(token):
            likeliest = [one for one in _best_tokens(logits, self._n_likeliest) if logits[one] > -np.inf]
            logits[~self._constraint.allowed_tokens(likeliest)] = -np.inf
            if not self._constraint.try_accept(token := self._pick(logits)):
                raise PromptError("The constraint cannot be followed: it refuses a token that it allowed.")
        if self._constraint:
            self._constrained_tokens.append(token)
        self.accept(token)
        return token

    def counts_repeats(
        self, compile_again: Callable[[], Constraint | None], last_round: Sequence[int], n_more: int
    ) -> bool:
        """Whether the constraint asks for more of the answer's last round, or will end the repeats itself.

        It does if, after `n_more` rounds, it would offer other choices than it did in that round. A
        constraint cannot go back, so this is tried on a new one.
        """
        if not (self._constrained_tokens and (constraint := compile_again())):
            return False

        def choices() -> list[tuple[int, bool]]:
            return [
                (hash(constraint.allowed_tokens([token]).tobytes()), constraint.try_accept(token))
                for token in last_round
            ]

        for token in self._constrained_tokens[: -len(last_round)]:
            constraint.try_accept(token)
        offered = choices()
        return not all(map(constraint.try_accept, [*last_round] * n_more)) or choices() != offered

    def _with_bias(self, logits: Floats) -> Floats:
        if len(self._biased):
            logits = logits.copy()
            logits[self._biased] += self._bias
        return logits

    def _with_penalties(self, logits: Floats) -> Floats:
        """The penalties count the reply's tokens, and not the prompt's."""
        params = self._params
        if (params.repeat_penalty, params.frequency_penalty, params.presence_penalty) == (1, 0, 0):
            return logits
        tokens, counts = np.fromiter(self._counts, np.intp), np.fromiter(self._counts.values(), np.float32)
        logits = logits.copy()
        seen = logits[tokens]
        seen = np.where(seen > 0, seen / params.repeat_penalty, seen * params.repeat_penalty)
        logits[tokens] = seen - counts * params.frequency_penalty - params.presence_penalty
        return logits

    def _pick(self, logits: Floats) -> int:
        logits = self._with_penalties(logits)
        best = int(logits.argmax())  # argmax gives the first NaN, if there is one
        if not logits[best] < np.inf:
            raise NonFiniteLogitsError
        if logits[best] == -np.inf:
            raise PromptError("The constraint and logit_bias leave the model no token to go on with.")
        greedy = self._params.temperature < _GREEDY_BELOW
        return best if greedy else draw_token(logits, self._params, self._random)


def token_logprob(vocab: Vocab, logits: Floats, token: int, n_top: int) -> TokenLogprob:
    logprobs = log_softmax(logits)
    best = _best_tokens(logprobs, n_top)
    top = [TokenLogprob(other, vocab.piece(other), float(logprobs[other])) for other in best]
    top.sort(key=lambda entry: -entry.logprob)
    return TokenLogprob(token, vocab.piece(token), float(logprobs[token]), tuple(top))


def _best_tokens(logits: Floats, count: int) -> list[int]:
    """The `count` likeliest tokens, in no particular order."""
    count = min(count, len(logits))
    return np.argpartition(-logits, count - 1)[:count].tolist() if count else []


Doubles = NDArray[np.float64]

_BLOCK_SIZE = 512


def draw_token(logits: Floats, params: GenerationParams, random: Random) -> int:
    """Applies the temperature, `top_k`, `top_p` and `min_p`, in that order, as transformers does."""
    if not 0 < params.top_k < len(logits):
        return _draw_from_nucleus(logits, params, random)
    tokens = top_tokens(logits, params.top_k)
    return int(tokens[_draw_from_nucleus(logits[tokens], params, random)])


def _draw_from_nucleus(logits: Floats, params: GenerationParams, random: Random) -> int:
    weights = softmax_weights(logits, params.temperature)
    blocks = _cumulative_blocks(weights)
    nucleus = params.top_p * blocks[-1]
    if params.min_p:
        weights *= weights >= params.min_p
        blocks = _cumulative_blocks(weights)

    while True:
        start = _draw(blocks, random) * _BLOCK_SIZE
        index = start + _draw(weights[start : start + _BLOCK_SIZE].cumsum(dtype=np.float64), random)
        if params.top_p == 1:
            return index
        # The drawn token is in the nucleus unless the likelier tokens already fill it. In that case, draw
        # again from those tokens alone. Between equal tokens, the earlier one counts as the likelier.
        weights[:index] *= weights[:index] >= weights[index]
        weights[index:] *= weights[index:] > weights[index]
        blocks = _cumulative_blocks(weights)
        if blocks[-1] < nucleus or not blocks[-1]:
            return index


def _cumulative_blocks(weights: Floats) -> Doubles:
    return np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK_SIZE)).cumsum(dtype=np.float64)


def _draw(cumulative: Doubles, random: Random) -> int:
    """Draws an index from cumulative weights. An index whose own weight is zero is never drawn."""
    return int(cumulative.searchsorted((1 - random.random()) * cumulative[-1]))
