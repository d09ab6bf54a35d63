"""chrF of one reply, as sacreBLEU computes it."""

from typing import Any

from sacrebleu import sentence_chrf

from arena_ray.tasks.graders.text import DIGITS, gold, references
from arena_ray.tasks.graders.verdict import Verdict

__all__ = ["gold", "grade"]


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    return Verdict(round(sentence_chrf(response, references(gold)).score / 100, DIGITS), bool(response.strip()))
