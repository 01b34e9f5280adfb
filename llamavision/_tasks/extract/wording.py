"""Makes questions of a field's description or name. `benchmarks/extract.py` measures how well they work."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from llamavision._families.family import QuestionStyle
from llamavision._tasks.extract.questions import Question
from llamavision._tasks.extract.shapes import Shape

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
# In "What is the man holding?" and "What is the cup made of?", the words after "the" name no thing.
_NO_NOUN = re.compile(r" \w+ing\b|(ed|\b(of|for|in|on|at|to|from|with|like|about))$", re.IGNORECASE)

YES, NO = "yes", "no"
# More options than this are neither listed in a prompt, nor asked about one by one.
MAX_SHOWN_OPTIONS = 64

_AS_LIST = "Answer briefly, with commas between the items."
# An answer that is longer than this is no number or date.
_MAX_VALUE_TOKENS = 40
# Only a field's own question is answered at any length. The other wordings can merely confirm or outvote it.
_MAX_OTHER_TOKENS, _MAX_OTHER_LIST_TOKENS = 80, 512
_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth".split()  # noqa: SIM905


@dataclass(frozen=True)
class Wording:
    style: QuestionStyle
    name: str = ""  # in lower-case words
    description: str = ""
    owner: str = ""  # the words for the object that holds the field
    alias: str = ""  # what the field's own fields call it, if not by its name

    def field(self, key: str, description: str) -> "Wording":
        owner = self.alias or f"{self.owner} {self.name}".strip()
        return Wording(self.style, _words(key), description, owner)

    def tag(self, key: str, description: str) -> "Wording":
        """The field that tells a union's members apart. The union's own question is about that field."""
        return self if self._own_question and not description else self.field(key, description)

    def called(self, alias: str, nth: int | None = None) -> "Wording":
        return replace(self, alias=f"{_ordinal(nth)} {alias}" if nth else alias)

    def nth_item(self, nth: int) -> "Wording":
        return Wording(self.style, f"{_ordinal(nth)} of the {self._whole_noun}")

    def asks_for_count(self, shape: Shape) -> bool:
        """Whether the field is a count that may be zero."""
        is_count = shape.types == {"integer"} and _COUNTS.search(self.description or self.name)
        return bool(is_count) and not shape.broken_bound(0)

    def yes_or_no(self) -> Question:
        if self.description:
            claim, rest = self._sentences
            made = f"Does the image show that {_lower_first(_CONDITION.sub('', claim))}?{rest}"
            return self._yes_or_no(self._own_question or made)
        if thing := re.fullmatch(r"(?:has|have|contains?|shows?) (.+)", self.name):
            return self._yes_or_no(f"Does the image contain {thing[1]}?")
        return self._yes_or_no(f"Does the image show {self.name.removeprefix('is ')}?")

    def presence(self) -> Question:
        return self._yes_or_no(f"Does the image show any {self._noun}?")

    def includes(self, label: str) -> Question:
        """A bare name such as "tags" names nothing in the picture, so it is left out of the question."""
        if self._noun == self.name:
            return self._yes_or_no(f"Does the image contain {label}?")
        return self._yes_or_no(f"Do the {self._noun} include {label}?")

    def choice(self, options: tuple[str, ...]) -> Question:
        is_listed = self.style.names_options and len(options) <= MAX_SHOWN_OPTIONS
        listing = f"Options: {', '.join(options)}." if is_listed else ""
        return Question(_lines(self._what(), listing, self.style.short_answer), options)

    def written(self, shape: Shape) -> list[Question]:
        """The wordings of the question for a written value, the field's own first."""
        if self._is_instruction and shape.is_text:
            return [Question(self._what(), is_brief=False)]
        if shape.scalar_places:
            return [Question(_lines(self._what(), _AS_LIST))]
        if not (shape.items or shape).is_scalar:
            kind = "list" if "array" in shape.types else "object"
            keys = ", ".join(map(json.dumps, (shape.items or shape).properties or ()))
            order = f"Answer with a JSON {kind}, with {keys}." if keys else f"Answer with a JSON {kind}."
            return [Question(_lines(self._what(is_plural=bool(shape.items)), order))]
        if shape.items:
            return _listing(self._wordings(self._what(is_plural=True)))
        wordings = self._wordings(self._what(), " If none, say 0." * self.asks_for_count(shape))
        wants_number = bool(shape.types & {"integer", "number"}) or shape.is_decimal
        questions = []
        for index, (text, opening) in enumerate(wordings):
            limit = _MAX_OTHER_TOKENS if index else None
            if shape.is_printed_value and not shape.takes_any_text:
                limit = _MAX_VALUE_TOKENS
            text = text if opening else _lines(text, self.style.short_answer)
            questions.append(Question(text, opening=opening, max_tokens=limit, wants_number=wants_number))
        return questions

    def item_count(self) -> list[Question]:
        counting = Wording(self.style, "count", f"How many {self._whole_noun} are there?")
        return counting.written(Shape.of({"type": "integer"}, {}))

    def item_names(self, key: str) -> list[Question]:
        name, noun, rest = _words(key), self._whole_noun, self._sentences[1]
        # A bare name such as "lines" or "rows" would be taken for all the text in the picture.
        items = noun if self.description or self.owner else "items"
        texts = [
            f"What are the {name}s of the {items}?",
            f"List the {name} of each of the {items}.",
            f"List the {name} of each item in the {noun}.",
        ]
        return _listing([(text + rest, "") for text in texts])

    def _wordings(self, question: str, note: str = "") -> list[tuple[str, str]]:
        """Three wordings, each with the opening of its answer. They differ as much as the field allows."""
        if self._own_question and not self._named_thing:
            others = f"Look closely at the image. {question}", question
            label = self.name
        else:
            noun, rest = self._whole_noun, self._sentences[1]
            others = f"Extract the {noun}.{rest}", f"Extract the {noun} from the image.{rest}"
            label = self._noun
        opening = f"{label[:1].upper()}{label[1:]}:"
        return [(question + note, ""), (others[0] + note, ""), (others[1] + note, opening)]

    def _what(self, *, is_plural: bool = False) -> str:
        if self._own_question:
            return self._in_context(self._own_question)
        return f"What {'are' if is_plural else 'is'} the {self._whole_noun}?{self._sentences[1]}"

    def _yes_or_no(self, question: str) -> Question:
        return Question(_lines(self._in_context(question), self.style.yes_or_no), (YES, NO))

    @property
    def _is_instruction(self) -> bool:
        """Whether the description is an order such as "Describe the scene", which may need a long answer."""
        return bool(_INSTRUCTS.match(self.description))

    @property
    def _named_thing(self) -> str | None:
        """What a question such as "What is the total?" asks for."""
        plain = _PLAIN_QUESTION.match(self._own_question or "")
        return plain[1] if plain and not _NO_NOUN.search(plain[1]) else None

    @property
    def _noun(self) -> str:
        if self._own_question:
            return self._named_thing or self.name
        return _lower_first(_ARTICLE.sub("", self._sentences[0])) or self.name

    @property
    def _whole_noun(self) -> str:
        noun = self._noun
        return noun if self._names_owner(noun) else f"{noun} of the {self.owner}"

    @property
    def _sentences(self) -> tuple[str, str]:
        """The description's first sentence without its full stop, and the text after it."""
        first, *rest = re.split(r"(?<=\w\w)[.?](?= [A-Z]|$)", self.description, maxsplit=1)
        return first, "".join(rest)

    @property
    def _own_question(self) -> str | None:
        if self._is_instruction or re.search("[?\uff1f\u061f]", self.description):
            return self.description
        is_question = _ASKS.match(self.description) and not _CONDITION.match(self.description)
        return "{}?{}".format(*self._sentences) if is_question else None

    def _in_context(self, question: str) -> str:
        """Names the field's owner in the question, since a sender and a recipient may each have a name."""
        return question if self._names_owner(question) else f"About the {self.owner}: {question}"

    def _names_owner(self, text: str) -> bool:
        as_words = rf"(?<!\w){re.escape(self.owner)}(?!\w)"
        return not self.owner or bool(re.search(as_words, text, re.IGNORECASE))


def _listing(wordings: Sequence[tuple[str, str]]) -> list[Question]:
    return [
        Question(
            _lines(text, _AS_LIST), opening=opening, max_tokens=_MAX_OTHER_LIST_TOKENS if index else None
        )
        for index, (text, opening) in enumerate(wordings)
    ]


def _lines(*lines: str) -> str:
    return "\n".join(filter(None, lines))


def _ordinal(nth: int) -> str:
    ending = "th" if 11 <= nth % 100 <= 13 else {1: "st", 2: "nd", 3: "rd"}.get(nth % 10, "th")
    return _ORDINALS[nth - 1] if nth <= len(_ORDINALS) else f"{nth}{ending}"


def _words(name: str) -> str:
    """Turns a name in snake_case, camelCase or kebab-case into lower-case words."""
    return " ".join(re.split(r"[\s_-]+|(?<=[a-z])(?=[A-Z])", name)).strip().lower()


def _lower_first(text: str) -> str:
    """An acronym keeps its capitals."""
    return text if text[1:2].isupper() else text[:1].lower() + text[1:]
