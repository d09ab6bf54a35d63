"""Mathematical answers, compared by math-verify."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any

from arena_ray.tasks.graders.verdict import ANSWERS, Verdict, last_box, own_turn
from arena_ray.tasks.row import Row, RowError, as_text


def gold(row: Row) -> dict[str, Any]:
    """A worked solution gives what follows GSM8K's `####`, or its last box."""
    answer = as_text(row.first(*ANSWERS, "solution"), "answer")
    answer = answer.rpartition("####")[2].strip() if "####" in answer else last_box(answer) or answer
    answer = "".join(str(int(x)) if x.isdecimal() else x for x in answer)  # digits of any script
    if re.fullmatch(r"-?\d+(\.\d+)?[eE][-+]?\d{1,2}", answer):  # a spreadsheet's spelling, not Euler's number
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


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    """The last box if there is one, else the answer that math-verify finds in the text."""
    verify, response = library().verify, own_turn(response)
    box = last_box(response)
    with _nothing_evaluated():
        found = _parse(response if box is None else f"\\boxed{{{box}}}")
        expected = _parse(f"\\boxed{{{gold['answer'].strip('$')}}}")
        return Verdict(float(verify(expected, found, timeout_seconds=None)), answered=bool(found))
