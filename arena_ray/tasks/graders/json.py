"""Structured answers: the reply's JSON equals the gold's after parsing."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from arena_ray.tasks.graders.extraction import last_tag
from arena_ray.tasks.graders.verdict import Verdict
from arena_ray.tasks.names import ANSWERS
from arena_ray.tasks.row import Row, RowError, as_structure, as_text


def gold(row: Row) -> dict[str, Any]:
    answer = as_structure(row.first(*ANSWERS, "answers"))
    if isinstance(answer, dict | list | int):
        return {"answer": json.loads(json.dumps(answer, default=str))}
    if len(values := answers_in(text := as_text(answer, "answer"))) != 1:
        raise RowError(f"its answer {text[:40]!r} is not JSON")
    return {"answer": values[0]}


def values_in(text: str) -> Iterator[tuple[int, Any]]:
    """Each outermost JSON object or array, with where it starts. What lies within a broken one is passed over."""
    place = 0
    while opening := re.compile(r"[{\[]").search(text, place):
        try:
            value, place = json.JSONDecoder().raw_decode(text, opening.start())
            yield opening.start(), value
        except json.JSONDecodeError as error:
            place = max(error.pos, opening.end())
        except (ValueError, RecursionError):  # too long a number, or too deep
            return


def same(a: Any, b: Any) -> bool:
    """As JSON, in which 1 is 1.0 and is not true."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same(a[name], b[name]) for name in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same, a, b))
    return isinstance(a, bool) == isinstance(b, bool) and a == b


def answers_in(response: str) -> list[Any]:
    """The whole reply if it is JSON; else what its tag or its fences hold; else what its prose does."""
    with suppress(ValueError, RecursionError):
        return [json.loads(response)]
    if (tagged := last_tag(response)) is not None:
        return answers_in(tagged)
    if fenced := re.findall(r"(?s)```(?:\w*\n)?(.*?)```", response):
        return [value for text in fenced for value in answers_in(text)]
    return [value for _, value in values_in(response)]


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    """Prose or a fence may stand around it. A reply that offers several values has not answered."""
    values = answers_in(response)
    return Verdict(float(len(values) == 1 and same(values[0], gold["answer"])), answered=len(values) == 1)
