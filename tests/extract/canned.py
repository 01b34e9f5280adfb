"""Fills a schema from answers that a test supplies. This is the part of `extract` that needs no model."""

from llamavision._families.family import QuestionStyle
from llamavision._tasks.extract.form import Form
from llamavision._tasks.extract.questions import Answer
from llamavision._tasks.extract.reading import Reader
from llamavision._tasks.extract.wording import Wording

TERSE = QuestionStyle("", "", names_options=False)


def findings(form, answer, *, style=TERSE, locale=None):
    """Returns what was found and each round's questions. `answer` gives a text, or that and its chance."""
    inquiry = form.root.find(Wording(style), Reader(locale, "locale=", lambda shape, value: True))
    answers, rounds = None, []
    try:
        while True:
            rounds.append(inquiry.send(answers))
            said = map(answer, rounds[-1])
            answers = [Answer(one, 1.0) if isinstance(one, str) else Answer(*one) for one in said]
    except StopIteration as end:
        return end.value, rounds


def interview(schema, answer, **settings):
    """As `findings`, with the Extraction in place of what was found."""
    found, rounds = findings(form := Form(schema), answer, **settings)
    return found.to_extraction(form.parse), rounds


def by_words(answers):
    """Answers a question by the first key that is in its text."""
    return lambda question: next(said for words, said in answers.items() if words in question.text)


def one_field(field, *said, locale=None):
    """The Extraction of a field named x, whose wordings get these answers, or all get the only one."""
    answers = iter(said * 3)
    return interview({"properties": {"x": field}}, lambda _: next(answers), locale=locale)[0]
