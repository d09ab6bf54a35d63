"""What a point changed on each benchmark, and the questions on which it differs from the base."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import numpy as np

from arena_ray.planning.plan import PlannedBenchmark
from arena_ray.scoring.replies import GradedReply, StoredReplies
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.scorer import Change
from arena_ray.store.files import Store
from arena_ray.tasks.graders import Kind

SHOWN_GAINED, SHOWN_FIRST = 3, 4
FLIP = 50
"""A question has flipped if its score, over all samples, moved by so many points."""


@dataclass(frozen=True)
class Flip:
    """One question, with the base's reply and a point's."""

    gold: str | None
    before: GradedReply
    after: GradedReply
    verdicts: tuple[str, str]


@dataclass(frozen=True)
class BenchmarkChange:
    """A point's score on one benchmark, with the questions on which it differs from the base."""

    benchmark: PlannedBenchmark
    questions: int
    """Those that the point has answered."""
    score: float
    change: Change
    flips: dict[str, tuple[int, list[Flip]]]
    """How many are `wrong`, `lost` and `gained`, with those that are shown. Free text has its `first` replies."""


class Changes:
    """Reads the stored replies of an arena's points, to set them beside the base's."""

    def __init__(self, store: Store, results: ArenaResults, shard_size: int) -> None:
        self._scorer = results.scorer
        self._stored = StoredReplies(store, results.scorer, shard_size)
        self._benchmarks = {x.name: x for x in results.arena.benchmarks}
        self._of_base = cache(lambda name: self._stored.of(results.arena.base.key, self._benchmarks[name]))
        self._base = results.scorer.by_question(results.arena.base.key)

    def of(self, seeds: Sequence[str], shown: str, most_lost: int) -> list[BenchmarkChange]:
        """The scores are the mean of the seeds. The replies are those of the one that is `shown`."""
        own = self._scorer.by_question(*seeds)
        of_shown = self._scorer.by_question(shown)
        changes = []
        for name, benchmark in self._benchmarks.items():
            moved = of_shown[name][0] - self._base[name][0]
            kinds = {}
            if benchmark.kind.of_free_text or benchmark.role == "shown":
                kinds["first"] = (+1, SHOWN_FIRST, np.isfinite(moved))
            if benchmark.role == "target" and not benchmark.kind.is_an_overlap:
                kinds["wrong"] = (-1, most_lost, of_shown[name][0] < 100)
            kinds |= {"lost": (-1, most_lost, moved <= -FLIP), "gained": (+1, SHOWN_GAINED, moved >= FLIP)}
            flips = {
                kind: (int(is_it.sum()), self._flips(shown, benchmark, np.flatnonzero(is_it)[:most].tolist(), sign))
                for kind, (sign, most, is_it) in kinds.items()
                if is_it.any() and not benchmark.kind.is_likelihood
            }
            level = self._scorer.level(seeds, own, self._scorer.terms([benchmark]))
            changes.append(BenchmarkChange(benchmark, int(np.isfinite(moved).sum()), *level, flips))
        return changes

    def _flips(self, point: str, benchmark: PlannedBenchmark, numbers: list[int], sign: int) -> list[Flip]:
        """Of several samples, those that show the change."""
        replies = self._stored.of(point, benchmark, numbers)
        flips = []
        for number in numbers:
            before = min((x for x in self._of_base(benchmark.name) if x.number == number), key=lambda x: sign * x.score)
            after = max((x for x in replies if x.number == number), key=lambda x: sign * x.score)
            verdicts = _verdict(before, benchmark), _verdict(after, benchmark)
            flips.append(Flip(before.gold and _in_words(before.gold, benchmark.kind), before, after, verdicts))
        return flips


def _verdict(reply: GradedReply, benchmark: PlannedBenchmark) -> str:
    if reply.error:
        return "not graded"
    if benchmark.kind.shows_behaviour:
        return f"broken: {reply.label}".replace("_", " ") if reply.label else "sound"
    if benchmark.kind.needs_a_judge:
        return f"{'passed' if reply.correct else 'failed'}, {reply.tokens} tokens"
    if benchmark.kind.of_free_text:
        return f"{benchmark.grader} {100 * reply.score:.0f}, {reply.tokens} tokens"
    return "right" if reply.correct else f"{reply.score:.0%} right" if reply.score > 0 else "wrong"


def _in_words(gold: str, kind: Kind) -> str:
    """Several right answers, or a harness's right options, are stored as a JSON list."""
    with suppress(ValueError, TypeError):
        if kind.is_of_the_harness:
            return " or ".join(f"option {place}" for place in json.loads(gold))
        if kind.has_alternatives and gold.startswith('["'):
            return " or ".join(json.loads(gold))
    return gold
