"""Numbers, dates and times, as people print them."""

import random
from collections import Counter
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import pytest
from babel import dates, numbers

import llamavision as lv
from llamavision._tasks.extract.printed.dates import read_date, read_date_and_time, read_time
from llamavision._tasks.extract.printed.numbers import read_number
from llamavision._tasks.extract.printed.text import Ambiguous, Unreadable, find_locale

QUESTION = "How many people? What is the total? What is the date?"


def read(reader, text, locale=None, **keywords):
    return reader(text, QUESTION, locale and find_locale(locale), **keywords)


def cases(table):
    """Each line is a value or a cause, then a locale or a dash, and then texts with bars between them."""
    rows = (line.split(maxsplit=2) for line in table.strip().splitlines())
    return [(text, locale.strip("-"), value) for value, locale, texts in rows for text in texts.split(" | ")]


@pytest.mark.parametrize(
    ("text", "locale", "value"),
    cases("""
        2          -      Two | There are two | No. 2 | 2nd | 2x | +2 | The total is 2
        2          -      I see 2 | Grand total: 2 | It's **$2** | Total (RM): 2 | 2 (USD) | 2 US dollars
        25         -      Twenty-five | Rs. 25
        1234567.5  -      $1,234,567.50 | 1.234.567,50 € | 1 234 567,5 | 1'234'567.50 | ₹12,34,567.50
        1200.5     -      1\u202f200,50\xa0€ | \uff11\uff0c200\uff0e5 | USD1,200.50
        1200.5     -      \u0661\u066c\u0662\u0660\u0660\u066b\u0665
        45000      -      Rp 45.000 | Rp45,000 | Rp.45.000 | IDR 45.000 | 45.000₫ | ¥45,000 | 45,000円 | 45k
        45000      en-GB  Rp 45.000 | 45,000
        1200       -      $1,200 | US$1,200 | £1,200 | R$ 1.200 | RM 1,200 | Rs. 1,200/- | 1 200 | 12 hundred
        1200       de-DE  1.200 € | 1.200,- | 1,2 Tausend
        1.789      de-DE  1,789 € | 1,789 €/l
        1.789      en-US  $1.789 per gallon | 1.789 kg
        0.125      -      0.125 | 0,125 | .125 | $.125
        12.5       -      12,5 kg | 12.5 m | 12.5 m² | 12.5% | 12,50 zł | 12.50 dollars | 12.50 DR
        -52.1      -      -$52.10 | $-52.10 | RM -52.10 | 52.10- | ($52.10) | $(52.10) | (52.10) | $52.10 CR
        -52.1      -      \u221252,10 € | \u201352.1 °C | Minus 52.1 | Total: -52.10 | 52,10 €-
        1500000    -      $1.5M | $1.5m | 1.5M | 1.5 million | €1.5mn | 15 lakh
        1500000    de-DE  1,5 Mio. €
        1500000    ja-JP  150万円
        1500       tr-TR  ₺1,5 B
    """),
)
def test_a_number_is_read(text, locale, value):
    assert read(read_number, text, locale) == Decimal(value)


@pytest.mark.parametrize(
    ("text", "locale", "cause"),
    cases(f"""
        or            -      45.000 | 1,789 € | 1.200 € | $3.459 | 1,250 kg | KWD 1.250 | 1,200
        scale         -      $390 B
        more          -      2 or 3 | 3:45 | 14551/1582555 | Two cats in 1 box, 3 out | 1e5 | 12€50 | 5-10
        not           -      None | no one | ½ | 12.03.2024 | 1,2,3 | 12,34.5 | {"9" * 100}
        beside        -      50¢ | 50c | 99p | 5½ | 10² | 12A | A-12 | <5 | 5+ | not 5 | $5MM | 5 mil
        beside        -      Total - 5 | Total (5) | Refund 5 | 5 gazillion | 5 Mio
        beside        -      Tax: 5 | Total in thousands: 5
        scale         -      2700K | 3B | 12m | 5 K
        cents         -      ,50 € | RM.50 | Fr. -.50
        English       de-DE  $2 billion
        English       tr-TR  $1.5B
        currency      de-DE  $1,200 | RM 1,200
        currency      en     1.200 €
        crore         -      ₹5 Cr | €2.9Cr
        signs         -      -5 CR
        four          zh-CN  1,2345
    """),
)
def test_a_number_in_doubt_is_not_read(text, locale, cause):
    with pytest.raises(Unreadable, match=rf"\b{cause}\b") as raised:
        read(read_number, text, locale)
    assert isinstance(raised.value, Ambiguous) == (cause == "or" or text == "$390 B")


def test_in_a_whole_number_a_comma_groups_and_brackets_are_no_sign():
    assert read(read_number, "1,200", is_integer=True) == 1200
    assert read(read_number, "1 person", is_integer=True) == 1
    for text in "1.000", "(3)":
        with pytest.raises(Unreadable):
            read(read_number, text, is_integer=True)


@pytest.mark.parametrize(
    ("question", "read_as", "refused"),
    [
        ("What is the weight in kg?", "1.8 kg", "500 g"),
        ("What is the price in dollars and cents?", "1.80 dollars", "50 cents"),
        ("What is the height? It may be negative.", "1.8m", "Height negative 5"),
    ],
)
def test_the_question_decides_which_words_may_stand_beside_a_number(question, read_as, refused):
    assert read_number(read_as, question, None) == Decimal("1.8")
    with pytest.raises(Unreadable):
        read_number(refused, question, None)


@pytest.mark.parametrize(
    ("text", "locale", "value"),
    cases("""
        2024-11-23  -      23/11/2024 20:13 EST | 2024-11-23 24:00 | Nov 23, 24 | Nov-23-24 | 23 Nov '24
        2024-11-23  -      23.11.24 | 11/23/24 | 23/11/24 | 23-Nov-24 | 23NOV24 | 23-11-2024 | 2024/11/23
        2024-11-23  -      Saturday, November 23rd,2024 | The date is 23rd of Nov. 2024 | 2024年11月23日
        2024-11-23  -      23/11/2024 4:37:37 PM | 14:05 23/11/2024 | 2024-11-23T14:05:00Z | 23/11/24-14:05
        2024-11-23  en-GB  23-11-24 | 11/23/24 | 2024-11-23
        2024-11-23  ja-JP  24/11/23 | 2024年11月23日(土)
        2024-11-23  sv-SE  24-11-23 | 23 nov 24
        2018-02-12  en-MY  12/02/2018 | 12-02-18
        2018-12-02  en-US  12/02/2018 | 12-02-18
        2024-03-05  de-DE  5. März 2024 | Di., 05.03.24 um 14:05 | March 5, 2024
        2024-03-05  da-DK  05.03.24 | 05.03.24 kl. 14.05
        2024-05-05  -      05/05/2024
        1999-12-25  -      25/12/99
    """),
)
def test_a_date_is_read(text, locale, value):
    assert read(read_date, text, locale) == date.fromisoformat(value)


@pytest.mark.parametrize(
    ("text", "locale", "cause"),
    [
        ("03/04/2025", None, "could be 3 April or 4 March"),
        ("03/04/2025", "ja-JP", "could be 3 April or 4 March"),
        ("13-05-18", None, "could be 13 May 2018 or 18 May 2013"),
        ("25/12/67", "en-GB", "could be 25 December 1967 or 25 December 2067"),
        ("31-02-24", "en-GB", "not a date that exists"),
        ("February 30, 2024", None, "not a date that exists"),
        ("23/11/2567", "th-TH", "not a date that exists"),
        ("24年3月5日", None, "only two digits"),
        ("'24.03.05", None, "only two digits"),
        ("March 10-12", None, "no year"),
        ("5 March at 10", None, "no year"),
        ("March 2024", None, "not one whole date"),
        ("1/2/2024 - 5/2/2024", "en-GB", "not one whole date"),
        ("before 5 March 2024", None, "has 'before'"),
        ("5. März 2024", None, "has 'märz'"),
    ],
)
def test_a_date_in_doubt_is_not_read(text, locale, cause):
    with pytest.raises(Unreadable, match=cause):
        read(read_date, text, locale)


@pytest.mark.parametrize(
    ("text", "locale", "value"),
    cases("""
        15:45:00         -      3:45 PM | 3.45pm | 15:45 | 15h45 | 3:45 p. m. | 23/11/2024 15:45
        15:45:00         ko-KR  오후 3:45
        15:45:00         da-DK  15.45 | 05.03.2024 15.45.00
        00:05:09         -      12:05:09 a.m | 00:05:09
        12:00:00         -      12 pm
        14:05:00-05:00   -      14:05:00-05:00 | 14:05 GMT-0500
        14:05:00+00:00   -      14:05Z | 2:05 PM UTC | 14:05:00+00
        12:05:00         de-DE  am 5. März 2024 um 12:05 Uhr
    """),
)
def test_a_time_is_read(text, locale, value):
    assert read(read_time, text, locale) == time.fromisoformat(value)


@pytest.mark.parametrize(
    "text",
    [
        "9:00-11:00",
        "14:05:00-17:00",
        "8:30 in the evening",
        "25:00",
        "15:45 AM",
        "3:45 EST",
        "23/11/2024",
        "14:05 7",
    ],
)
def test_a_time_in_doubt_is_not_read(text):
    with pytest.raises(Unreadable):
        read(read_time, text)


def test_a_date_with_no_time_is_not_given_one():
    assert read(read_date_and_time, "12 March 2024 14:05") == datetime(2024, 3, 12, 14, 5)
    with pytest.raises(Unreadable, match="no time"):
        read(read_date_and_time, "12 March 2024")


@pytest.mark.parametrize("name", ["", "english", "en-XY", "../en", "en\0", "e" * 5000])
def test_an_unknown_locale_is_refused(name):
    with pytest.raises(lv.PromptError, match="no locale"):
        find_locale(name)


LOCALES = """en-US en-GB en-IN en-MY de-DE de-CH fr-FR es-ES es-MX pt-BR it-IT nl-NL sv-SE pl-PL ru-RU tr-TR
    id-ID ja-JP zh-CN ko-KR ar-EG hi-IN vi-VN hu-HU""".split()  # noqa: SIM905


def printed_values(draw, locale):
    """Yields a reader, a text as the locale prints it, and its value."""
    day = date(1970, 1, 1) + timedelta(draw.randrange(75 * 365))
    yield read_date, dates.format_date(day, draw.choice(["short", "medium", "long", "full"]), locale), day
    moment = datetime.combine(day, time(draw.randrange(24), draw.randrange(60), draw.randrange(60)))
    yield read_date_and_time, dates.format_datetime(moment, "medium", locale=locale), moment

    currency = draw.choice([*numbers.get_territory_currencies(locale.territory)[-1:] * 3, "USD", "EUR"])
    whole = draw.choice([1, 1, -1]) * draw.randrange(10 ** draw.randint(1, 9))
    amount = Decimal(whole).scaleb(-numbers.get_currency_precision(currency))
    shown = {"locale": locale, "numbering_system": draw.choice(["latn", "default"])}
    kind = draw.choice(["standard", "accounting"])
    yield read_number, numbers.format_currency(amount, currency, format_type=kind, **shown), amount
    rounded = numbers.format_currency(whole, currency, "¤#,##0", currency_digits=False, **shown)
    yield read_number, rounded, whole
    measure = Decimal(whole).scaleb(-draw.randint(0, 3))
    yield read_number, numbers.format_decimal(measure, **shown), measure
    large = draw.randint(11, 99) * 10 ** draw.randint(3, 9)
    yield (
        read_number,
        numbers.format_compact_currency(large, currency, locale=locale, fraction_digits=2),
        large,
    )


@pytest.mark.parametrize("name", LOCALES)
def test_what_a_locale_prints_comes_back_equal_or_unread(name):
    draw, locale, counts = random.Random(name), find_locale(name), Counter()
    for _ in range(200):
        for reader, text, value in printed_values(draw, locale):
            for given in (name, None):
                try:
                    assert read(reader, text, given) == value, (text, given)
                    counts[given, "equal"] += 1
                except Unreadable:
                    counts[given, "unread"] += 1
    assert counts[name, "equal"] > 9 * counts[name, "unread"]
    assert counts[None, "equal"] > 300
