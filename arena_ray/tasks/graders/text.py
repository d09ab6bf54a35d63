"""What the graders of free text share: a reply is held against the file's own, or the best of several."""

from typing import Any

from arena_ray.tasks.names import ANSWERS
from arena_ray.tasks.row import Row, as_text

DIGITS = 12
"""So that a reply which is its reference scores exactly 1."""


def gold(row: Row) -> dict[str, Any]:
    answer = row.first(*ANSWERS, "answers", "reference")
    return {"answer": [as_text(x, "answer") for x in answer] if isinstance(answer, list) else as_text(answer, "answer")}


def references(gold: dict[str, Any]) -> list[str]:
    return gold["answer"] if isinstance(gold["answer"], list) else [gold["answer"]]
