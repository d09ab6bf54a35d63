"""For an earlier task whose answers are unknown: how like a reply is to that of the model which had learnt the task."""

from collections.abc import Sequence
from typing import Any

from arena_ray.tasks.graders import chrf
from arena_ray.tasks.graders.verdict import Verdict
from arena_ray.tasks.row import Row
from arena_ray.tasks.shapes import are_short


def gold(row: Row) -> dict[str, Any]:
    return {}


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    """By itself, a reply has nothing to differ from."""
    return Verdict(1.0)


def overruled(responses: Sequence[str], references: Sequence[str], prompts: Sequence[str]) -> dict[int, Verdict]:
    """Short replies must be the same. Longer ones count by their chrF."""
    must_be_the_same = are_short(references)
    verdicts = {}
    for place, (response, reference) in enumerate(zip(responses, references, strict=True)):
        if response.strip() != reference.strip():
            verdicts[place] = Verdict(0.0) if must_be_the_same else chrf.grade(response, {"answer": reference})
    return verdicts
