"""The Prompt that callers hold."""

from collections.abc import Callable, Sequence

import numpy as np

from llamavision._core import Integers
from llamavision._engine.content import Content, Tile, count_tokens, item_tokens, tiles_of
from llamavision._families.common.image_processor import Detail
from llamavision._media.documents.document import Page
from llamavision._prompt.prompt_options import PromptOptions
from llamavision._prompt.reasoning_formats import PendingReasoning
from llamavision.errors import PromptError


class Prompt:
    """A prompt as the model will see it. `Model.prepare` makes one, for that model alone."""

    def __init__(
        self,
        content: Content,
        owner: object,
        options: PromptOptions,
        reasoning: PendingReasoning | None,
        has_detail: Callable[[Detail], bool],
        pages: Sequence[Page],
        continues: bool,
    ) -> None:
        """Use `Model.prepare`."""
        self._content = tuple(content)
        self._owner = owner
        self._options = options
        self._reasoning = reasoning
        self._has_detail = has_detail
        self._pages = pages  # for their text layers, which give drafts
        self._continues = continues  # it is raw or ends in a started answer, so the reply carries on its text
        self._n_tokens = count_tokens(content)

    @property
    def n_tokens(self) -> int:
        """The exact length: text tokens and image tokens."""
        return self._n_tokens

    @property
    def image_tokens(self) -> int:
        """How many of `n_tokens` are image tokens."""
        return count_tokens(tiles_of(self._content))

    @property
    def tokens(self) -> Integers:
        """The token ids, with -1 for each image token."""
        ids = [-1 if isinstance(item, Tile) else item for item in self._content]
        return np.repeat(np.array(ids, np.int32), [item_tokens(item) for item in self._content])

    def __repr__(self) -> str:
        return f"<Prompt of {self.n_tokens} tokens, {self.image_tokens} of them from images>"

    def _check_options(self, given: PromptOptions) -> None:
        """It is too late to apply them, so each must be left out or agree."""
        agrees = {"detail": given.detail in ("auto", self._options.detail) or self._has_detail(given.detail)}
        for name in ("system", "thinking", "template_variables", "tools", "raw"):
            value, own = getattr(given, name), getattr(self._options, name)
            agrees[name] = value is None or (value or None) == (own or None)
        if differing := [name for name in agrees if not agrees[name]]:
            name = differing[0]
            value = [tool.name for tool in given.tools or ()] if name == "tools" else getattr(given, name)
            raise PromptError(
                f"This call needs {name}={value!r:.60}, and the Prompt was prepared otherwise. "
                "Give that to prepare."
            )
