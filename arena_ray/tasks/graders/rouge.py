"""ROUGE-L's F-measure, from Google's rouge-score, with ROUGE-1 and ROUGE-2 beside it. It reads Latin letters only."""

from typing import Any

from rouge_score.rouge_scorer import RougeScorer

from arena_ray.tasks.graders.text import DIGITS, gold, references
from arena_ray.tasks.graders.verdict import Verdict

__all__ = ["gold", "grade"]
_SCORER = RougeScorer(["rouge1", "rouge2", "rougeL"])


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    found = {name: round(x.fmeasure, DIGITS) for name, x in _SCORER.score_multi(references(gold), response).items()}
    return Verdict(found.pop("rougeL"), bool(response.strip()), found)
