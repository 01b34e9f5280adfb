"""The one place where the keywords `options=` and `extract=` become a task."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from llamavision._generation.options import GenerationParams
from llamavision._tasks.ask import Ask
from llamavision._tasks.choose import Choose
from llamavision._tasks.task import BatchTask
from llamavision.errors import PromptError

# The settings that mean something when the model writes no answer of its own.
_PROMPT_SETTINGS = {"detail", "system", "thinking", "template_variables", "cache_salt", "timeout"}


def task_for(
    settings: Mapping[str, Any],
    options: Iterable[str] | None = None,
    extract: object = None,
    locale: object = None,
    spell: Callable[[str], str] = str,
) -> BatchTask[Any]:
    """`spell` gives a setting's name as the user typed it, for messages."""
    params = GenerationParams.parse(settings)

    def refuse_all_but(usable: set[str], reason: str) -> None:
        unused = sorted({name for name, value in settings.items() if value is not None} - usable)
        if unused := unused + ["thinking"] * bool(params.prompt.thinking):
            raise PromptError(f"{reason}, so {spell(unused[0])} cannot go with it.")

    if options is not None and extract is not None:
        raise PromptError("Give only one of options and extract.")
    if locale is not None and extract is None:
        raise PromptError(f"{spell('locale')} says how {spell('extract')} reads values, and needs it.")
    if options is not None:
        refuse_all_but(_PROMPT_SETTINGS, f"{spell('options')} scores answers")
        return Choose.parse(options, settings)
    if extract is not None:
        from llamavision._tasks.extract.extractor import Extract  # slow to import

        refuse_all_but({*_PROMPT_SETTINGS, "max_tokens"}, f"{spell('extract')} asks its own questions")
        return Extract.parse(extract, settings, locale, "locale=" if spell is str else spell("locale"))
    return Ask(params)
