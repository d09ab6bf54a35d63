"""What changes a number's value and is no mathematics: a word such as "million", a unit, the colon of a time."""

import re
from decimal import Decimal
from functools import cache
from math import isclose
from typing import Any

_SCALES = {"hundred": 2, "thousand": 3, "k": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9, "bn": 9}
_SCALES |= {"trillion": 12}
_NUMBER = r"(?<![\w.,])(-?\d+(?:,\d{3})*(?:\.\d+)?)"
_SCALED = re.compile(rf"{_NUMBER}(?:\\text\{{ *(?P<braced>[a-z]+) *\}}| ?(?P<word>bn|[a-z]{{4,8}})s?\b|(?P<k>k)\b)")
_QUANTITY = re.compile(rf"{_NUMBER} ?([a-zA-Z\u00b5\u03bc\u00b0]+(?:/[a-zA-Z]+)*)(?![\w^(])")
_TIME = re.compile(r"(?<![\d:])(\d\d?):(\d\d)(?::(\d\d))?(?![\d:])(?: ?([ap])\.?m\b)?", re.IGNORECASE)


def with_scales_written_out(text: str, answer: str) -> str:
    def written_out(found: re.Match[str]) -> str:
        power = _SCALES.get((found["braced"] or found["word"] or found["k"]).removesuffix("s"))
        if power is None or (found["k"] and "k" in answer):  # there it is a variable
            return found[0]
        return format(Decimal(found[1].replace(",", "")).scaleb(power).normalize(), "f")

    return _SCALED.sub(written_out, text)


def same_quantity(said: str, answer: str) -> bool | None:
    """None where the answer is neither a time nor a quantity, or the reply's last number has no unit."""
    is_plain = "\\" not in answer
    said, answer = (re.sub(r"\\(?:text|mathrm)\{|\\[,; ]|[}*$~]", " ", text) for text in (said, answer))
    said, answer = (" ".join(text.strip().partition("\n\n")[0].split()) for text in (said, answer))
    if is_plain and (time := _TIME.fullmatch(answer.removesuffix("."))):
        return any(_is_at(last, time) for last in list(_TIME.finditer(said))[-1:])
    if (expected := _quantity(_QUANTITY.fullmatch(answer))) is None:
        return None
    given = next((x for x in reversed(list(_QUANTITY.finditer(said))) if not re.search(r"\d", said[x.end() :])), None)
    if (quantity := _quantity(given)) is None:
        return None
    return quantity.is_compatible_with(expected) and isclose(quantity.to(expected.units).magnitude, expected.magnitude)


def without_unit(answer: str) -> str:
    """For a reply that gives none."""
    quantity = _QUANTITY.fullmatch(answer)
    return quantity[1] if quantity and _quantity(quantity) is not None else answer


def _is_at(said: re.Match[str], expected: re.Match[str]) -> bool:
    """Without a.m. or p.m., an hour up to 12 may be either."""

    def readings(time: re.Match[str]) -> set[tuple[int, ...]]:
        hour = int(time[1])
        half = (time[4] or "").lower()
        hours = {hour % 12 + 12 * (half == "p")} if half else {hour}
        if not half and (said[4] or expected[4]) and hour <= 12:
            hours = {hour % 12, hour % 12 + 12}
        return {(each_hour, int(time[2]), int(time[3] or 0)) for each_hour in hours}

    return bool(readings(said) & readings(expected))


@cache
def _units() -> Any:
    import pint

    return pint.UnitRegistry()


def _quantity(found: re.Match[str] | None) -> Any:
    """A word such as "apples" is no unit. Nor is a letter that touches its number, as in 2a."""
    if found is None or (len(found[2]) == 1 and " " not in found[0] and found[2] not in "gmL"):
        return None
    try:
        return _units().Quantity(float(found[1].replace(",", "")), found[2].replace("mcg", "ug"))
    except Exception:  # pint has many kinds
        return None
