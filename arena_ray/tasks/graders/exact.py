"""Short answers: the reply is a gold answer and no more, whatever its case and dress."""

import re
from typing import Any

from arena_ray.tasks.graders import nq
from arena_ray.tasks.graders.extraction import marked_answer, own_turn, statements, undressed, with_ascii_signs
from arena_ray.tasks.graders.verdict import Verdict
from arena_ray.tasks.names import ANSWERS
from arena_ray.tasks.row import Row, as_text


def gold(row: Row) -> dict[str, Any]:
    """A list holds the answers that are all right. Text stays text unless it spells such a list."""
    answer = row.first(*ANSWERS, "answers")
    return {"answer": [as_text(answer, "answer")]} if isinstance(answer, str) and answer[:1] != "[" else nq.gold(row)


def _folded(text: str) -> str:
    return " ".join(with_ascii_signs(text).casefold().split())


def _is(answer: str, said: str) -> bool:
    """What looks like dress can be a part of the answer, as in `__init__` and `cd ..`."""
    answer = _folded(answer)
    said = _folded(said)
    return undressed(said) == undressed(answer) and re.sub(r"(?<=\w)\.\Z", "", answer) in said


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    """An explanation may follow in a paragraph of its own."""
    response = own_turn(response)
    said = marked_answer(response) or next(iter(statements(with_ascii_signs(response))), response)
    readings = response, said.lstrip(" \n:*").partition("\n\n")[0]
    right = any(_is(answer, reading) for answer in gold["answer"] for reading in readings)
    return Verdict(float(right), answered=bool(response.strip()))
