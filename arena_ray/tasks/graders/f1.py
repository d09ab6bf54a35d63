"""SQuAD's F1 over words, from transformers."""

from typing import Any

from transformers.data.metrics.squad_metrics import compute_f1

from arena_ray.tasks.graders.text import gold, references
from arena_ray.tasks.graders.verdict import Verdict

__all__ = ["gold", "grade"]


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    return Verdict(float(max(compute_f1(answer, response) for answer in references(gold))), bool(response.strip()))
