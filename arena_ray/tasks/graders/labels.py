"""A set of labels. The score is the F1 over the labels that the reply states."""

from typing import Any

from arena_ray.tasks.answers import NO_LABEL
from arena_ray.tasks.graders.extraction import undressed
from arena_ray.tasks.graders.label import of_the_file, spelt, stated
from arena_ray.tasks.graders.verdict import Verdict
from arena_ray.tasks.names import ANSWERS
from arena_ray.tasks.row import Row, as_text

__all__ = ["gold", "grade", "of_the_file"]


def gold(row: Row) -> dict[str, Any]:
    answer = row.first(*ANSWERS)
    own = [as_text(label, "answer") for label in (answer if isinstance(answer, list) else [answer])]
    labels = tuple(row.get("label_set") or own)
    return {
        "answer": ", ".join(own) or NO_LABEL,
        "set": sorted({spelt(x, labels) for x in own}),
        "labels": list(labels),
    }


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    named = stated(response, tuple(gold["labels"]))
    right = set(gold["set"])
    is_answered = bool(named) or undressed(response).casefold() in (NO_LABEL, "[]")
    return Verdict.of_f1(len(named & right), len(named) + len(right), is_answered)
