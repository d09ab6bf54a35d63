"""Mathematical answers, compared by math-verify."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any

from arena_ray.tasks.graders.extraction import (
    last_box,
    marked_answer,
    own_turn,
    statements,
    undressed,
    with_ascii_signs,
)
from arena_ray.tasks.graders.verdict import Verdict
from arena_ray.tasks.names import ANSWERS
from arena_ray.tasks.row import Row, RowError, as_text

ROUNDED_AWAY = Decimal("1e-3")
"""math-verify rounds to six decimals, which would make all very small numbers equal."""
_SEPARATOR = r"(?:\\[,; ]|\{,\}|,\\! ?|\\thinspace ?|[\u00a0\u2009\u202f])"
_NUMBER = r"-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?"
_POWER_OF_TEN = re.compile(  # `2e-1` is left alone, as its e can be Euler's number
    r"(?<![\w.^])(\d+(?:\.\d+)?)"
    r"(?:[eE]([-+]\d{2,3}|\d{1,3}|(?:(?<=\.\d[eE])|(?<=\.\d\d[eE]))[-+]\d)\b"
    r"|\s*(?:[\u00d7x]|\\times|\\cdot)\s*10\^\{?([-+]?\d{1,3})\}?)"
)
_RAISED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")


def gold(row: Row) -> dict[str, Any]:
    """A worked solution gives what follows GSM8K's `####`, or its last box."""
    answer = as_text(row.first(*ANSWERS, "solution"), "answer")
    answer = answer.rpartition("####")[2].strip() if "####" in answer else last_box(answer) or answer
    answer = "".join(str(int(x)) if x.isdecimal() else x for x in answer)  # digits of any script
    if re.fullmatch(r"-?\d+(\.\d+)?[eE][-+]?\d{1,3}", answer):  # a spreadsheet's spelling, not Euler's number
        answer = format(Decimal(answer).normalize(), "f")
    if re.fullmatch(r"-?\d{1,3}(\.\d{3})+,\d+", answer):
        raise RowError(f"its answer {answer} has a decimal comma; write it with a point and no other mark")
    if re.fullmatch(r"-?\$?\d{1,3}([, \u00a0\u202f]\d{3})+(\.\d+)?", answer):
        answer = re.sub(r"[^-\d.]", "", answer)
    return {"answer": answer}


@cache
def library() -> Any:
    import math_verify
    from math_verify import parser

    parser.parse_expr_cached = lambda text: parser.parse_latex_cached(text.replace("**", "^"))  # builds a tree only
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    return math_verify


def _literal(text: str, **_: object) -> Any:
    """Stands in for sympy's own parser of strings, which evaluates them as Python."""
    import sympy

    if re.fullmatch(r"[-+]?\d+(/\d+)?", text):
        return sympy.Rational(text)
    return sympy.Symbol(text) if text.isidentifier() else sympy.Float(text)


@contextmanager
def _nothing_evaluated() -> Iterator[None]:
    from sympy.parsing import sympy_parser

    own, sympy_parser.parse_expr = sympy_parser.parse_expr, _literal
    try:
        yield
    finally:
        sympy_parser.parse_expr = own


@lru_cache(1024)
def _parse(text: str) -> list[Any]:
    return library().parse(text, parsing_timeout=None)  # the grading process keeps the time


def _with_plain_numbers(text: str) -> str:
    """Without marks between thousands, and with powers of ten written out."""
    text = re.sub(rf"(?<![\d.])\d{{1,3}}(?:{_SEPARATOR}\d{{3}})+(?!\d)", lambda x: re.sub(r"\D", "", x[0]), text)
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺]+", lambda x: f"^{{{x[0].translate(_RAISED)}}}", text)
    return _POWER_OF_TEN.sub(lambda x: format(Decimal(x[1]).scaleb(int(x[2] or x[3])), "f"), text)


def _stated(response: str) -> str | None:
    """The formula or number of GSM8K's `####`, or of the last "the answer is", if a full stop or nothing follows it."""
    for statement in (*re.findall(r"(?m)^#### (.+)", response)[-1:], *statements(response)[:1]):
        line = statement.lstrip(" \n:*").partition("\n")[0]
        found = re.match(
            rf"[*`]*(\$[^$]+\$|\\\(.+?\\\)|(?:\\?\$)?{_NUMBER})[*`]*(?:$|[.,;!](?:\s|$|\*)|\s+\((?i:check|since|as)\b)",
            line,
        )
        if found:
            return re.sub(r"^\\?\$", "", undressed(found[1]))
    return None


def _differ_though_small(expected: Any, found: Any) -> bool:
    if not all(getattr(x, "is_number", False) and x.is_real for x in (expected, found)):
        return False
    size = max(abs(expected), abs(found))
    return bool(size < ROUNDED_AWAY and abs(expected - found) > 1e-5 * size)


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    """The last tag or box, else a stated answer, else the one that math-verify finds in the text."""
    verify, response = library().verify, _with_plain_numbers(with_ascii_signs(own_turn(response)))
    marked, answer = marked_answer(response) or _stated(response), _with_plain_numbers(with_ascii_signs(gold["answer"]))
    with _nothing_evaluated():
        found = _parse(response if marked is None else f"\\boxed{{{marked.strip('$*` ')}}}")
        expected = _parse(f"\\boxed{{{answer.strip('$')}}}")
        right = verify(expected, found, timeout_seconds=None) and not _differ_though_small(expected[0], found[0])
    return Verdict(float(right), answered=bool(found))
