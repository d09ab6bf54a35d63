"""ROUGE-L's F-measure, from Google's rouge-score, with ROUGE-1 and ROUGE-2 beside it."""

from typing import Any

from rouge_score.rouge_scorer import RougeScorer

from arena_ray.tasks.graders.text import DIGITS, gold, references
from arena_ray.tasks.graders.verdict import Verdict
from arena_ray.tasks.words import words_of

__all__ = ["gold", "grade"]


class _Tokenizer:
    """Splits English as rouge-score does. The library's own tokenizer drops every letter outside a to z."""

    def tokenize(self, text: str) -> list[str]:
        return list(words_of(text.replace("_", " ")))


_SCORER = RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=_Tokenizer())


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    scores = _SCORER.score_multi(references(gold), response)
    measures = {name: round(score.fmeasure, DIGITS) for name, score in scores.items()}
    return Verdict(measures.pop("rougeL"), bool(response.strip()), measures)
