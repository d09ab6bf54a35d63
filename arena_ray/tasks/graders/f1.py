"""SQuAD's F1 over words, from transformers."""

from typing import Any

import regex
from transformers.data.metrics.squad_metrics import compute_f1

from arena_ray.tasks.graders.text import gold, references
from arena_ray.tasks.graders.verdict import Verdict
from arena_ray.tasks.words import split_words

__all__ = ["gold", "grade"]


def _spaced(text: str) -> str:
    """SQuAD splits at spaces and knows only ASCII's punctuation, so other scripts are brought into that form."""
    return " ".join(split_words(regex.sub(r"\p{P}", "", text)))


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    best = max(compute_f1(_spaced(answer), _spaced(response)) for answer in references(gold))
    return Verdict(float(best), bool(response.strip()))
