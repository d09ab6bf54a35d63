"""What the graders of free text share: a reply is held against the file's own, or the best of several."""

from typing import Any

from arena_ray.tasks.names import ANSWERS
from arena_ray.tasks.row import Row, as_structure, as_text

DIGITS = 12
"""So that a reply which is its reference scores exactly 1."""


def gold(row: Row) -> dict[str, Any]:
    answer = row.first(*ANSWERS, "answers", "reference")
    parts = as_structure(answer)
    if isinstance(parts, list) and parts and all(isinstance(part, str) for part in parts):
        return {"answer": [as_text(part, "answer") for part in parts]}
    return {"answer": as_text(answer, "answer")}


def references(gold: dict[str, Any]) -> list[str]:
    return gold["answer"] if isinstance(gold["answer"], list) else [gold["answer"]]
