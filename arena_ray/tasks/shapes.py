"""What kind of thing a column holds, judged by its values alone: labels, short answers, code or prose."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean, median
from typing import Any

import regex

from arena_ray.tasks.row import as_structure
from arena_ray.tasks.words import count_words

MOST_LABELS, STRAY_LABELS = 500, 2
SHORT_WORDS, SHORT_CHARACTERS = 8, 100
SENTENCE_WORDS = 3
UNEVEN_LEAD = 0.15
"""Labels are uneven if always giving the commonest scores this much more than chance."""

_FENCED = re.compile(r"(?s)```.*?```")
_SIGN_OF_CODE = re.compile(r"[=<>{}\[\]|\\]|\w[_(]\w|\w\(\W|\s--?[a-z]|;\s*$")
_FULL_STOP = r"[.!?\u3002\uff01\uff1f\u0964\u061f]"
_SENTENCE_END = regex.compile(
    rf"(?:(?:\p{{L}}[\p{{L}}\p{{M}}',]* ){{3}}[\w']+|\p{{Lo}}{{4}}\p{{M}}*){_FULL_STOP}(?!\w)"
)


def _most(verdicts: Iterable[bool]) -> bool:
    return fmean(verdicts) > 0.5


def are_short(texts: Sequence[str]) -> bool:
    return median(map(len, texts)) <= SHORT_CHARACTERS and median(map(count_words, texts)) <= SHORT_WORDS


def are_labels(cells: Sequence[Any]) -> bool:
    """Labels are short, there are not too many, and most rows share theirs with another row.

    The commonest answer does not count for that. It may only say that there was nothing to extract.
    """
    if any(isinstance(as_structure(cell), list | dict) for cell in cells):
        return False
    counts = Counter(str(cell).strip().casefold() for cell in cells)
    if not 2 <= len(counts) <= MOST_LABELS or len(counts) == len(cells):
        return False
    _, *others = sorted(counts.values(), reverse=True)
    singles = others.count(1)
    return (singles <= STRAY_LABELS or 2 * singles <= sum(others)) and are_short(list(counts))


def are_uneven(labels: Sequence[str]) -> bool:
    counts = Counter(labels)
    return bool(counts) and max(counts.values()) / len(labels) > 1 / len(counts) + UNEVEN_LEAD


def are_sentences(texts: Sequence[str]) -> bool:
    return _most(count_words(text) >= SENTENCE_WORDS and bool(re.search(f"{_FULL_STOP}$", text)) for text in texts)


def are_code(texts: Sequence[str]) -> bool:
    """Code has signs that prose lacks, and no sentence stands beside it."""
    return _most(bool(_SIGN_OF_CODE.search(x)) and not _SENTENCE_END.search(_FENCED.sub("", x)) for x in texts)
