"""Makes questions of a field's description or name. `benchmarks/extract.py` measures how well they work."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_ASKS = re.compile(r"(is|are|was|were|does|do|did|can|what|which|who|where|when|why|how)\b", re.IGNORECASE)
# Some verbs are nouns too, as in "List price" and "Name on the badge".
_INSTRUCTS = re.compile(
    r"(describe|explain|give|identify|say|summari[sz]e|transcribe|write) "
    r"|(count|list|name|read) (the|an?|all|any|each|every|this|these|what|which|how|out)\b",
    re.IGNORECASE,
)
_CONDITION = re.compile(r"^((is )?true (if|when)|(indicates )?whether( or not)?|if) ", re.IGNORECASE)
_ARTICLE = re.compile(r"^(the|an?) ", re.IGNORECASE)
_PLAIN_QUESTION = re.compile(r"what(?: is| are|'s) the ([^?]+)\?", re.IGNORECASE)
_COUNTS = re.compile(
    r"how many|^(num|count) |\bcount\W*$|^(the )?(total )?number of (?!the |this )", re.IGNORECASE
)


class Wording(NamedTuple):
    path: Sequence[str]  # the field's name, after those of the objects that hold it
    description: str

    @property
    def is_instruction(self) -> bool:
        """Whether the description is an order such as "Describe the scene", which may need a long answer."""
        return bool(_INSTRUCTS.match(self.description))

    @property
    def is_count(self) -> bool:
        return bool(_COUNTS.search(self.description or self._name))

    def yes_or_no(self) -> str:
        if self.description:
            claim, rest = self._sentences
            made = f"Does the image show that {_lower_first(_CONDITION.sub('', claim))}?{rest}"
            return self._in_context(self._own_question or made)
        if thing := re.fullmatch(r"(?:has|have|contains?|shows?) (.+)", self._name):
            return self._in_context(f"Does the image contain {thing[1]}?")
        return self._in_context(f"Does the image show {self._name.removeprefix('is ')}?")

    def what(self, *, is_plural: bool = False) -> str:
        if self._own_question:
            return self._in_context(self._own_question)
        noun = self._noun if self._owners in self._noun.lower() else f"{self._noun} of the {self._owners}"
        return f"What {'are' if is_plural else 'is'} the {noun}?{self._sentences[1]}"

    def presence(self) -> str:
        return self._in_context(f"Does the image show any {self._noun}?")

    def includes(self, label: str) -> str:
        return self._in_context(f"Do the {self._noun} include {label}?")

    @property
    def _name(self) -> str:
        return _words(self.path[-1])

    @property
    def _owners(self) -> str:
        return " ".join(map(_words, self.path[:-1]))

    @property
    def _noun(self) -> str:
        if self._own_question:
            return plain[1] if (plain := _PLAIN_QUESTION.match(self._own_question)) else self._name
        return _lower_first(_ARTICLE.sub("", self._sentences[0])) or self._name

    @property
    def _sentences(self) -> tuple[str, str]:
        """The description's first sentence without its full stop, and the text after it."""
        first, *rest = re.split(r"(?<=\w\w)\.(?= [A-Z]|$)", self.description, maxsplit=1)
        return first, "".join(rest)

    @property
    def _own_question(self) -> str | None:
        if self.is_instruction or re.search("[?\uff1f\u061f]", self.description):
            return self.description
        is_question = _ASKS.match(self.description) and not _CONDITION.match(self.description)
        return "{}?{}".format(*self._sentences) if is_question else None

    def _in_context(self, question: str) -> str:
        """Names the field's owner in the question, since a sender and a recipient may each have a name."""
        return question if self._owners in question.lower() else f"About the {self._owners}: {question}"


def _words(name: str) -> str:
    """Turns a name in snake_case, camelCase or kebab-case into lower-case words."""
    return " ".join(re.split(r"[\s_-]+|(?<=[a-z])(?=[A-Z])", name)).strip().lower()


def _lower_first(text: str) -> str:
    """An acronym keeps its capitals."""
    return text if text[1:2].isupper() else text[:1].lower() + text[1:]
