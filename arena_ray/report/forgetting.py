"""For each point, what it changed on each benchmark, and some of the questions on which it differs from the base."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import numpy as np

from arena_ray.planning.plan import PlannedBenchmark
from arena_ray.report.naming import interval, number
from arena_ray.scoring.replies import GradedReply, StoredReplies
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import PooledRow
from arena_ray.scoring.scorer import mean_of
from arena_ray.store.files import Store
from arena_ray.tasks.graders import BEHAVIOUR, JUDGE, LIKELIHOOD, OF_FREE_TEXT
from arena_ray.tasks.graders.harness import HARNESS

SHOWN_LOST, SHOWN_GAINED, SHOWN_FIRST = 3, 2, 4
MAX_CHARACTERS = 600
FLIP = 50
"""A question has flipped if its score, over all samples and seeds, moved by so many points."""


@dataclass(frozen=True)
class Excerpt:
    text: str
    left_out: int
    """Characters, from its middle."""
    truncated: bool = False
    """At the token limit, as the model wrote."""
    reason: str | None = None
    """A judge's, for its verdict on it."""

    @classmethod
    def of(cls, text: str, truncated: bool = False, reason: str | None = None) -> "Excerpt":
        """Its end is kept, as that is where a question is asked and an answer given."""
        left_out, half = max(0, len(text) - MAX_CHARACTERS), MAX_CHARACTERS // 2
        return cls(
            f"{text[:half]} […] {text[-half:]}" if left_out else text,
            left_out,
            truncated,
            reason and reason[:MAX_CHARACTERS],
        )


@dataclass(frozen=True)
class Flip:
    question: Excerpt
    gold: str | None
    before: Excerpt
    after: Excerpt
    verdicts: tuple[str, str]
    """On the reply before and on the one after."""


@dataclass(frozen=True)
class Flips:
    count: int = 0
    shown: Sequence[Flip] = ()


@dataclass(frozen=True)
class BenchmarkChange:
    """On the questions that the point has answered."""

    name: str
    role: str
    questions: int
    before: str
    after: str
    change: str
    verdict: str
    lost: Flips | None
    gained: Flips | None
    """None for a likelihood, where no question is right or wrong."""
    first: Flips | None
    """For free text: its first questions, whatever their verdicts."""


def changes_by_point(store: Store, results: ArenaResults, shard_size: int) -> list[list[BenchmarkChange]]:
    """For each pooled row. The general benchmarks come first."""
    scorer, arena, stored = results.scorer, results.arena, StoredReplies(store, results.scorer, shard_size)
    base, benchmarks = scorer.by_question(arena.base.key), {x.name: x for x in arena.benchmarks}

    @cache
    def replies_of_base(name: str) -> list[GradedReply]:
        return stored.of(arena.base.key, benchmarks[name])

    def change_on(benchmark: PlannedBenchmark, keys: Sequence[str]) -> BenchmarkChange:
        own, terms, name = scorer.by_question(*keys), scorer.terms([benchmark]), benchmark.name
        change, after = scorer.change(keys, own, terms), mean_of(own, terms)
        moved = own[name].mean(0) - base[name][0]

        def flips(sign: int, most: int, least: float = FLIP) -> Flips | None:
            if benchmark.grader == LIKELIHOOD:
                return None
            numbers = np.flatnonzero(sign * moved >= least).tolist()
            replies = [reply for key in keys for reply in stored.of(key, benchmark, numbers[:most])]
            return Flips(
                len(numbers), [_flip(x, sign, benchmark.grader, replies_of_base(name), replies) for x in numbers[:most]]
            )

        return BenchmarkChange(
            name=name,
            role=benchmark.role,
            questions=int(np.isfinite(moved).sum()),
            before=number(after - change.value),
            after=number(after),
            change=f"{number(change.value, '+.1f')} {interval(change)}",
            verdict="clearly worse" if change.hi < 0 else "clearly better" if change.lo > 0 else "within noise",
            lost=flips(-1, SHOWN_LOST),
            gained=flips(+1, SHOWN_GAINED),
            first=flips(+1, SHOWN_FIRST, -np.inf) if benchmark.grader in OF_FREE_TEXT else None,
        )

    def changes(row: PooledRow) -> list[BenchmarkChange]:
        ordered = (
            []
            if row.is_base
            else [x for role in ("general", "behaviour", "target", "shown") for x in arena.of_role(role)]
        )
        return [change_on(benchmark, results.seeds_of(row)) for benchmark in ordered]

    return store.each(changes, results.pooled)


def _flip(number: int, sign: int, grader: str, of_base: Sequence[GradedReply], of_point: Sequence[GradedReply]) -> Flip:
    """Of several samples or seeds, those that show the change."""
    before = min((reply for reply in of_base if reply.number == number), key=lambda reply: sign * reply.score)
    after = max((reply for reply in of_point if reply.number == number), key=lambda reply: sign * reply.score)
    return Flip(
        question=Excerpt.of(before.question),
        gold=before.gold and Excerpt.of(_in_words(before.gold, grader)).text,
        before=Excerpt.of(before.response, before.truncated, before.reason),
        after=Excerpt.of(after.response, after.truncated, after.reason),
        verdicts=(_verdict(before, grader), _verdict(after, grader)),
    )


def _verdict(reply: GradedReply, grader: str) -> str:
    if reply.error:
        return "not graded"
    if grader == BEHAVIOUR:
        return f"broken: {reply.label}".replace("_", " ") if reply.label else "sound"
    if grader in OF_FREE_TEXT:
        score = ("passed" if reply.correct else "failed") if grader == JUDGE else f"{grader} {100 * reply.score:.0f}"
        return f"{score}, {reply.tokens} tokens"
    return "right" if reply.correct else f"{reply.score:.0%} right" if reply.score > 0 else "wrong"


def _in_words(gold: str, grader: str) -> str:
    """Several right answers, or a harness's right options, are stored as a JSON list."""
    with suppress(ValueError, TypeError):
        if grader.startswith(f"{HARNESS} "):
            return " or ".join(f"option {place}" for place in json.loads(gold))
        if grader in ("nq", "exact", "short_answer") and gold.startswith('["'):
            return " or ".join(json.loads(gold))
    return gold
