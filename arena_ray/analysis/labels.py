"""Figures of a classification, from pairs of the gold label and the one that was given, or None."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

Pairs = Sequence[tuple[str, str | None]]

MOST_CONFUSIONS = 20


@dataclass(frozen=True)
class Confusion:
    """How often one gold label was mistaken for another."""

    gold: str
    given: str | None
    """None if the reply named no label."""
    count: int


def macro_f1(pairs: Pairs) -> float:
    """In percent: the mean of 2 TP / (2 TP + FP + FN) over the labels that are gold or were given."""
    occurrences = Counter(label for pair in pairs for label in pair if label is not None)
    hits = Counter(gold for gold, given in pairs if gold == given)
    return 100 * fmean(2 * hits[label] / count for label, count in occurrences.items())


def confusions(pairs: Pairs) -> list[Confusion]:
    """The commonest first."""
    counts = Counter(sorted(((gold, given) for gold, given in pairs if given != gold), key=str))
    return [Confusion(gold, given, count) for (gold, given), count in counts.most_common(MOST_CONFUSIONS)]
