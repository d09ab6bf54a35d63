"""Training rows that also occur in a benchmark."""

import re
from collections import defaultdict
from collections.abc import Iterable

from arena_ray.tasks.task import Benchmark, TrainingSet

WINDOW = 8


def _words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", text.casefold()))


def overlap(data: TrainingSet, benchmarks: Iterable[Benchmark]) -> dict[str, list[str]]:
    """By benchmark, the rows whose question is one of its questions, or holds one of eight words or more.

    Case, spacing and punctuation are ignored. A paraphrase is not found.
    """
    by_opening: dict[tuple[str, ...], set[tuple[str, tuple[str, ...]]]] = defaultdict(set)
    for benchmark in benchmarks:
        for question in benchmark.questions:
            words = _words(question.question)
            by_opening[words[:WINDOW]].add((benchmark.name, words))
    found = defaultdict(list)
    for row in data.rows:
        words = _words(row.question)
        names = {
            name
            for start in range(max(1, len(words) - WINDOW + 1))
            for name, question in by_opening.get(words[start : start + WINDOW], ())
            if words[start : start + len(question)] == question
        }
        for name in names:
            found[name].append(row.origin)
    return dict(found)
