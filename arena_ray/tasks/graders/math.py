"""Mathematical answers, compared by math-verify."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from functools import cache, lru_cache
from math import isclose
from typing import Any

from arena_ray.tasks.graders.extraction import (
    last_box,
    marked_answer,
    own_turn,
    statements,
    undressed,
    with_ascii_signs,
)
from arena_ray.tasks.graders.quantities import same_quantity, with_scales_written_out, without_unit
from arena_ray.tasks.graders.verdict import Verdict
from arena_ray.tasks.names import ANSWERS
from arena_ray.tasks.row import Row, RowError, as_text

ROUNDED_AWAY = Decimal("1e-3")
"""math-verify rounds to six decimals, which would make all very small numbers equal."""
_SEPARATOR = r"(?:\\[,; ]|\{,\}|,\\! ?|\\thinspace ?|[\u00a0\u2009\u202f])"
_NUMBER = r"-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?"
_POWER_OF_TEN = re.compile(
    r"(?<![\w.^])(\d+(?:\.\d+)?)(?:[eE]([-+]?\d{1,3})\b|\s*(?:[\u00d7x]|\\times|\\cdot)\s*10\^\{?([-+]?\d{1,3})\}?)"
)
_RAISED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")


def gold(row: Row) -> dict[str, Any]:
    """A worked solution gives what follows GSM8K's `####`, or its last box."""
    answer = as_text(row.first(*ANSWERS, "solution"), "answer")
    answer = answer.rpartition("####")[2].strip() if "####" in answer else last_box(answer) or answer
    answer = "".join(str(int(x)) if x.isdecimal() else x for x in answer)  # digits of any script
    if re.fullmatch(r"-?\d+(\.\d+)?[eE][-+]?\d{1,3}", answer):  # a spreadsheet's spelling, not Euler's number
        answer = format(Decimal(answer).normalize(), "f")
    if re.fullmatch(r"-?[1-9]\d{0,2}(\.\d{3})+,\d+", answer):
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


def _with_plain_numbers(text: str, gold: str) -> str:
    """Without marks between thousands. Powers of ten are written out, unless the gold has Euler's e."""
    text = with_ascii_signs(text)
    if re.search(r"\n[ *]*1[.)] +\S|\A1[.)] .*\n\s*2[.)] ", text):  # a list's numbers are no answers
        text = re.sub(r"(?m)^[ *]*\d\d?[.)] +(?=\S)", "Then: ", text)
    text = re.sub(rf"(?<![\d.])\d{{1,3}}(?:{_SEPARATOR}\d{{3}})+(?!\d)", lambda x: re.sub(r"\D", "", x[0]), text)
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺]+", lambda x: f"^{{{x[0].translate(_RAISED)}}}", text)
    text = with_scales_written_out(text, gold)
    if re.search(r"(?<![a-zA-Z\\])e(?![a-zA-Z])", gold):
        return text
    return _POWER_OF_TEN.sub(lambda x: format(Decimal(x[1]).scaleb(int(x[2] or x[3])), "f"), text)


def _stated(response: str) -> str | None:
    """The number after GSM8K's `####`, or the formula or number that ends the last "the answer is", with any unit."""
    if final := re.findall(rf"(?m)^#### \$?({_NUMBER}) *$", response):
        return final[-1]
    for statement in statements(response)[:1]:
        line = statement.lstrip(" \n:*").partition("\n")[0]
        answer = rf"\$[^$]+\$|\\\(.+?\\\)|(?:\\?\$)?{_NUMBER}(?: ?/ ?\d+)?"
        unit = r"(?: (?!and\b|[a-z]*illion|thousand|hundred|percent)[a-z]{3,})?"
        end = unit + r"[*`]*(?:$|[.,;!](?:\s|$|\*)|\s+\()"
        if match := re.match(rf"[*`]*({answer})[*`]*{end}", line):
            return re.sub(r"^\\?\$", "", undressed(match[1]))
    return None


def _to_parse(response: str) -> str:
    """A tag can hold a sentence, in which math-verify finds the answer."""
    marked = marked_answer(response)
    if marked and last_box(response) is None and re.search(r"(?:^|\s)[A-Za-z]{3,}(?:\s|\.?$)", marked):
        return marked
    if (answer := marked or _stated(response)) is None:
        return response
    answer = answer.strip("$*` ")
    return "\\boxed{" + (answer.replace(" ", "") if re.fullmatch(r"-?\d{1,3}( \d{3})+", answer) else answer) + "}"


def _differ_though_small(expected: Any, found: Any) -> bool:
    if not all(getattr(x, "is_number", False) and x.is_real for x in (expected, found)):
        return False
    size = max(abs(expected), abs(found))
    return bool(size < ROUNDED_AWAY and abs(expected - found) > 1e-5 * size)


def are_equal(said: str, answer: str, tolerance: float) -> bool:
    """Two formulas, as wholes. Numbers may differ by a share of their size."""
    if "," in said + answer:  # math-verify takes lists in any order, and `10{,}000` for a number. The release does not.
        return False
    with _nothing_evaluated():
        expected, given = (_parse(f"\\boxed{{{text}}}")[:1] for text in (answer, said))
        if len(pair := [*expected, *given]) == 2 and all(getattr(x, "is_number", False) and x.is_real for x in pair):
            return isclose(*map(float, pair), rel_tol=tolerance)
        # Nor does it find an answer within a sentence.
        is_prose = re.search(r"(?<![\\a-zA-Z{])[a-zA-Z]{4}", said)
        return not is_prose and library().verify(expected, given, timeout_seconds=None)


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    """The last tag or box, else a stated answer, else the one that math-verify finds in the text."""
    if response.strip() == gold["answer"]:
        return Verdict(1.0)
    verify = library().verify
    answer = _with_plain_numbers(gold["answer"], gold["answer"])
    said = _with_plain_numbers(own_turn(response), gold["answer"])
    if (is_right := same_quantity(marked_answer(said) or next(iter(statements(said)), said), answer)) is not None:
        return Verdict(float(is_right))
    with _nothing_evaluated():
        given = _parse(_to_parse(said))
        expected = _parse(f"\\boxed{{{without_unit(answer.strip('$'))}}}")
        right = verify(expected, given, timeout_seconds=None) and not _differ_though_small(expected[0], given[0])
    return Verdict(float(right), answered=bool(given))
