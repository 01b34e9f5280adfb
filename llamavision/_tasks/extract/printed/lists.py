"""Splits an answer into the items of a list, and notices one that says that there are none."""

import re
from collections.abc import Callable

from llamavision._tasks.extract.printed.text import Unreadable, question_words, without_lead

_NOTHING = re.compile(r"(?:none|nothing|nobody|no one|no)(?: (\w+).*)?", re.IGNORECASE)
_BULLET = re.compile(r"^([-*\u2022]|[0-9]+[.)]) +")


def says_nothing(text: str, question: str) -> bool:
    """Whether it is an answer such as "None" or "There are no cats". "No idea" and "No parking" are not."""
    found = _NOTHING.fullmatch(without_lead(text, question))
    return found is not None and (not found[1] or found[1].lower() in question_words(question))


def split_list(text: str, question: str, is_value: Callable[[str], bool] | None) -> list[str]:
    """`is_value` says whether a text is one number or date. It is None for a list of texts."""
    if says_nothing(text, question) or text.upper() == "N/A":
        return []
    text = without_lead(text, question)
    if text[:1] + text[-1:] in ("[]", "()") and not (is_value and is_value(text) and ", " not in text):
        text = text[1:-1]
    if "\n" in text:
        parts = [_BULLET.sub("", line.strip()) for line in text.splitlines()]
    elif ";" in text:
        parts = text.split(";")
    elif is_value:
        parts = _split_values(text, is_value)
    else:
        comma = ", " if ", " in text else r"(?<!\d),|,(?!\d)"
        parts = re.split(rf"{comma}|[\u3001\uff0c]", re.sub(r"^([-*\u2022]|1\.) +", "", text))
    return [part for one in parts if (part := one.strip().removeprefix("and ").rstrip(".,"))]


def _split_values(text: str, is_value: Callable[[str], bool]) -> list[str]:
    """A comma may be within a value, as in "$1,200.50" and "March 5, 2024", or between two."""
    if re.fullmatch(r"-?[\d.]+([, ]-?[\d.]+)+", text):
        if is_value(text):
            raise Unreadable("could be one number or several")
        return text.split(",")
    parts = re.split(r",? and ", text) if re.search(r"\d", text) else [text]
    return [one for part in parts for one in ([part] if is_value(part) else part.split(", "))]
