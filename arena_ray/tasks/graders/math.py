"""Mathematical answers, compared by math-verify."""

import logging
import re
from functools import cache, lru_cache
from typing import Any

from arena_ray.tasks.graders.verdict import ANSWERS, Verdict, last_box, own_turn
from arena_ray.tasks.row import Row, as_text


def gold(row: Row) -> dict[str, Any]:
    """A worked solution gives what follows GSM8K's `####`, or its last box."""
    answer = as_text(row.first(*ANSWERS, "solution"), "answer")
    answer = answer.rpartition("####")[2].strip() if "####" in answer else last_box(answer) or answer
    if re.fullmatch(r"-?\$?\d{1,3}([, \u00a0\u202f]\d{3})+(\.\d+)?", answer):
        answer = re.sub(r"[^-\d.]", "", answer)
    return {"answer": answer}


@cache
def _library() -> Any:
    import math_verify
    from math_verify import parser

    # Plain arithmetic would go to sympy's parser, which evaluates Python; the LaTeX parser only builds a tree.
    parser.parse_expr_cached = lambda text: parser.parse_latex_cached(text.replace("**", "^"))
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    return math_verify


@lru_cache(1024)
def _parse(text: str) -> list[Any]:
    return _library().parse(text, parsing_timeout=None)  # the grading process keeps the time


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    """The last box if there is one, else the answer that math-verify finds in the text."""
    response = own_turn(response)
    box = last_box(response)
    found = _parse(response if box is None else f"\\boxed{{{box}}}")
    expected = _parse(f"\\boxed{{{gold['answer'].strip('$')}}}")
    return Verdict(float(_library().verify(expected, found, timeout_seconds=None)), answered=bool(found))
