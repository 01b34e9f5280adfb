"""The strings that Python's types are parsed from, as patterns.

JSON Schema's own formats allow more than the parsers do: the year 0, any 29 February and leap seconds.
"""

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURS = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_FRACTION = r"(?:\.[0-9]{1,6})?"
_TIME = f"{_MINUTE}:[0-5][0-9]{_FRACTION}"
_OFFSET = f"(?:Z|[+-]{_MINUTE})"
_HEX = "[0-9a-fA-F]"
_BASE64 = "[A-Za-z0-9+/]"

INTEGER = "-?(?:0|[1-9][0-9]*)"
DECIMAL = rf"{INTEGER}(?:\.[0-9]+)?"
HOST_AND_PATH = (
    r"(?:(?:[a-zA-Z0-9]+[.-])*[a-zA-Z][a-zA-Z0-9]*"
    r"|(?:(?:25[0-5]|2[0-4][0-9]|1?[1-9]?[0-9]|10[0-9])\.){3}(?:25[0-5]|2[0-4][0-9]|1?[1-9]?[0-9]|10[0-9]))"
    r"(?::(?:[1-5]?[0-9]{1,4}|6[0-4][0-9]{3}))?(?:[/?#][a-zA-Z0-9._~!$&'()*+,;=:@%/?#-]*)?"
)


def _some_of(*parts: str) -> str:
    """One or more of the parts, in order."""
    choices = (first + "".join(f"(?:{part})?" for part in parts[i + 1 :]) for i, first in enumerate(parts))
    return f"(?:{'|'.join(choices)})"


def _duration(*days: str) -> str:
    time = "T" + _some_of("[0-9]{1,5}H", "[0-9]{1,7}M", f"[0-9]{{1,8}}{_FRACTION}S")
    return "-?P" + _some_of(*days, time)


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


# By the value of a schema's `format`. None stands for any string.
PATTERNS: dict[str, str | None] = {
    "date": _DATE,
    "time": _TIME + _OFFSET,
    "naive-time": _TIME,
    "any-time": f"{_TIME}{_OFFSET}?",
    "date-time": f"{_DATE}T{_TIME}{_OFFSET}",
    "naive-date-time": f"{_DATE}T{_TIME}",
    "any-date-time": f"{_DATE}T{_TIME}{_OFFSET}?",
    "duration": _duration("[0-9]{1,5}Y", "[0-9]{1,5}M", "[0-9]{1,6}W", "[0-9]{1,8}D"),
    "duration-in-days": _duration("[0-9]{1,8}D"),
    "decimal": DECIMAL,
    "complex": rf"{DECIMAL}(?:j|[+-][0-9]+(?:\.[0-9]+)?j)?",
    "base64": f"(?:{_BASE64}{{4}})*(?:{_BASE64}[AQgw]==|{_BASE64}{{2}}[AEIMQUYcgkosw048]=)?",
    "uuid": _uuid(),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    **dict.fromkeys(["binary", "password", "path"]),
}

# How a value of these formats starts, if its day and its second exist. The format checks the rest.
REAL_DATE_STARTS = {"date": _DATE, "time": f"{_MINUTE}:[0-5]", "date-time": f"{_DATE}[Tt]{_MINUTE}:[0-5]"}
