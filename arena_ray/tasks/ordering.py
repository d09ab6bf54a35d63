"""The order of a benchmark's questions, their weights, and how it is cut to fewer."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from arena_ray.models.message import as_data
from arena_ray.store.keys import key_of
from arena_ray.tasks.graders.batch import weight_of
from arena_ray.tasks.task import Benchmark, Example, selection_half


def weights_of(questions: Sequence[Example]) -> tuple[float, ...]:
    """Every stratum counts the same."""
    sizes = Counter(question.stratum for question in questions)
    return tuple(weight_of(x.gold) / sizes[x.stratum] for x in questions)


def sample(examples: Iterable[Example], limit: int | None) -> list[Example]:
    """A shuffle that depends on the content alone, keeps each group together, and takes from each stratum in turn."""

    def place(example: Example) -> tuple[str, str]:
        key = key_of(as_data(example.messages))
        return example.group or key, key

    seen = Counter[str]()
    turns = []
    for example in sorted(examples, key=place):
        turns.append((seen[example.stratum], example))
        seen[example.stratum] += 1
    return [example for _, example in sorted(turns, key=lambda turn: turn[0])][:limit]


def balanced(questions: Sequence[Example]) -> list[Example]:
    """Makes each label a stratum, so that the score is the balanced accuracy. Each is spread over both halves."""
    groups: dict[object, list[Example]] = defaultdict(list)
    for place, question in enumerate(questions):
        groups[question.group or place].append(replace(question, stratum=question.gold.get("answer", "")))
    by_label = defaultdict(list)
    for group in groups.values():
        by_label[group[0].stratum].append(group)
    placed = [((rank + 0.5) / len(own), group) for own in by_label.values() for rank, group in enumerate(own)]
    return [question for _, group in sorted(placed, key=lambda pair: pair[0]) for question in group]


def first_questions(benchmark: Benchmark, limit: int) -> Benchmark:
    """As `eval.limit` cuts it."""
    if benchmark.has_own_size or benchmark.is_balanced or len(benchmark.questions) <= limit:
        return benchmark
    kept, spare = benchmark.questions[:limit], benchmark.questions[limit:] + benchmark.spare
    return replace(benchmark, questions=kept, weights=weights_of(kept), spare=spare)


def without_questions(benchmark: Benchmark, is_dropped: Callable[[Example], bool], counted_as: str) -> Benchmark:
    """Drops some held-out rows. `counted_as` is the benchmark's field for their number."""
    kept = tuple(question for question in benchmark.questions if not is_dropped(question))
    if not kept:
        return benchmark  # which is refused later
    count: dict[str, Any] = {counted_as: len(benchmark.questions) - len(kept)}
    return replace(benchmark, questions=kept, weights=weights_of(kept), **count)


def middle_questions(benchmark: Benchmark, limit: int) -> Benchmark:
    """Keeps as many on either side of where the halves part, so that no question changes its half."""
    if len(benchmark.questions) <= limit or benchmark.is_balanced:
        return benchmark
    half = selection_half(len(benchmark.questions), benchmark.groups)
    reach = min(limit // 2, half, len(benchmark.questions) - half)
    kept = benchmark.questions[half - reach : half + reach]
    return replace(benchmark, questions=kept, weights=weights_of(kept))
