"""Training rows that also occur in a benchmark."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from arena_ray.tasks.task import Benchmark, TrainingSet

WINDOW = 8
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")


def words_of(text: str) -> tuple[str, ...]:
    """Without case and punctuation. In Chinese and Japanese each character counts as a word."""
    return tuple(_WORD.findall(text.casefold())) or (text,)


def occurrences(questions: Iterable[str], texts: Sequence[str]) -> Iterator[tuple[int, tuple[str, ...]]]:
    """The place of each text that is one of the questions, or holds one of eight words or more, with that question.

    A paraphrase is not found.
    """
    lengths: dict[tuple[str, ...], set[int]] = defaultdict(set)
    for words in (known := set(map(words_of, questions))):
        lengths[words[:WINDOW]].add(len(words))
    for place, words in enumerate(map(words_of, texts)):
        for start in range(max(1, len(words) - WINDOW + 1)):
            parts = (words[start : start + length] for length in lengths.get(words[start : start + WINDOW], ()))
            yield from ((place, part) for part in parts if part in known)


def overlap(data: TrainingSet, benchmarks: Iterable[Benchmark]) -> dict[str, list[str]]:
    """By benchmark, where the rows are that ask one of its questions."""
    names = defaultdict(set)
    asked = [(benchmark.name, question.question) for benchmark in benchmarks for question in benchmark.questions]
    for name, question in asked:
        names[words_of(question)].add(name)
    found: dict[str, dict[int, str]] = defaultdict(dict)
    for place, words in occurrences((question for _, question in asked), [row.question for row in data.rows]):
        for name in names[words]:
            found[name][place] = data.rows[place].origin
    return {name: list(rows.values()) for name, rows in found.items()}
