"""One point against another, on the questions that both have answered, even if they are of different sweeps."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, get_args

import numpy as np
import pyarrow as pa

from arena_ray.analysis.intervals import QuestionScores, Term, difference, items_of
from arena_ray.errors import InputError
from arena_ray.planning.plan import PlannedBenchmark, Role
from arena_ray.scoring.finer import general_prompts
from arena_ray.scoring.lookup import Side
from arena_ray.scoring.replies import GradedReply, StoredReplies
from arena_ray.scoring.scorer import Scorer, mean_of
from arena_ray.store.columns import to_table
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.tasks.graders.batch import answer_in
from arena_ray.work.shard import stored_questions


@dataclass(frozen=True)
class DifferenceRow:
    """The paired difference of two points on one benchmark, or on the mean of a role's."""

    role: Annotated[str, "`target`, `general` or `behaviour`"]
    benchmark: Annotated[str | None, "The benchmark, or none for the mean of the role's"]
    measure: Annotated[str, "`score`, or one of the finer measures"]
    questions: Annotated[int, "How many questions both points have answered"]
    a: Annotated[float, "The first point's value on those"]
    b: Annotated[float, "The second point's"]
    difference: Annotated[float, "The first less the second"]
    lo: Annotated[float, "The lower end of its 95% interval"]
    hi: Annotated[float, "The upper end"]


@dataclass(frozen=True)
class FlippedRow:
    """A question that only one of two points got right."""

    benchmark: Annotated[str, "The benchmark"]
    winner: Annotated[str, "`a` or `b`: which point scores at least 50 more on the question"]
    question: Annotated[str, "The question"]
    gold: Annotated[str | None, "Its right answer"]
    reply_a: Annotated[str, "The first point's reply; of several seeds or samples, the first"]
    reply_b: Annotated[str, "The second point's"]


@dataclass(frozen=True)
class Comparison:
    """What `compare` found of two points."""

    a: str
    b: str
    differences: pa.Table
    flipped: pa.Table
    notes: list[str]


@dataclass(frozen=True)
class _Pair:
    """A benchmark as each side has it, with the places of the questions that they share."""

    benchmarks: tuple[PlannedBenchmark, PlannedBenchmark]
    places: tuple[np.ndarray, np.ndarray]

    @property
    def name(self) -> str:
        return self.benchmarks[0].name

    def aligned(self, a: QuestionScores, b: QuestionScores) -> list[QuestionScores]:
        sides = []
        for values, benchmark, places in zip((a, b), self.benchmarks, self.places, strict=True):
            names = {self.name: benchmark.name, items_of(self.name): items_of(benchmark.name)}
            sides.append({ours: values[theirs][:, places] for ours, theirs in names.items() if theirs in values})
        return list(sides)


def compare(store: Store, a: Side, b: Side) -> Comparison:
    if not (pairs := list(_pairs(store, a, b))):
        raise InputError(f"{a.name} and {b.name} have no question in common that is graded in the same way")
    notes = []
    if a.was_picked or b.was_picked:
        if a.is_complete and b.is_complete and all(len(_unselected(pair, a, b).places[0]) for pair in pairs):
            pairs = [_unselected(pair, a, b) for pair in pairs]
            notes.append("The questions that chose a best point are left out, as they would flatter it.")
        else:
            notes.append("These questions also chose a best point, so they flatter it.")
    if left_out := {x.name for side in (a, b) for x in side.scorer.arena.benchmarks} - {
        x.name for pair in pairs for x in pair.benchmarks
    }:
        notes.append(f"Not shared, and so left out: {', '.join(sorted(left_out))}.")
    differences = to_table(DifferenceRow, _differences(pairs, a, b))
    return Comparison(a.name, b.name, differences, to_table(FlippedRow, _flipped(store, pairs, a, b)), notes)


def _identities(store: Store, benchmark: PlannedBenchmark) -> dict[tuple[str, int], int]:
    """Each question's place, by its content and which repeat of that it is. The first release stored no questions."""
    seen = Counter[str]()
    places: dict[tuple[str, int], int] = {}
    for shard in benchmark.shards:
        if (questions := stored_questions(store, shard)) is None:
            return {}
        for question in questions:
            key = key_of([turn.content for turn in question.messages], answer_in(question.gold))
            seen[key] += 1
            places[key, seen[key]] = len(places)
    return places


def _pairs(store: Store, a: Side, b: Side) -> Iterator[_Pair]:
    """A likelihood is a change from the base, so it is shared only by points of one base."""
    one_base = a.scorer.arena.base.key == b.scorer.arena.base.key
    for ours in (x for x in a.scorer.arena.asked_of(a.keys[0]) if one_base or not x.kind.is_likelihood):
        alike = [theirs for theirs in b.scorer.arena.asked_of(b.keys[0]) if theirs.grader == ours.grader]
        if ours.kind.is_likelihood:  # a target's has another scale
            alike = [theirs for theirs in alike if theirs.role == ours.role]
        for theirs in sorted(alike, key=lambda theirs: (theirs.shards != ours.shards, theirs.name != ours.name)):
            if theirs.shards == ours.shards:
                shared = [(place, place) for place in range(len(ours.weights))]
            else:
                here = _identities(store, ours)
                there = _identities(store, theirs)
                shared = [(place, there[identity]) for identity, place in here.items() if identity in there]
            if shared:
                in_a, in_b = np.array(shared).T
                yield _Pair((ours, theirs), (in_a, in_b))
                break


def _unselected(pair: _Pair, *sides: Side) -> _Pair:
    parts = zip(sides, pair.benchmarks, pair.places, strict=True)
    kept = np.all([places >= benchmark.selection for side, benchmark, places in parts if side.was_picked], axis=0)
    return replace(pair, places=(pair.places[0][kept], pair.places[1][kept]))


def _row(
    role: str, benchmark: str | None, measure: str, a: QuestionScores, b: QuestionScores, terms: Sequence[Term]
) -> DifferenceRow:
    gap = difference(a, b, terms)
    shared = {**a, **{term.name: a[term.name] + 0 * b[term.name].sum(0) for term in terms}}
    of_a = mean_of(shared, terms)
    return DifferenceRow(role, benchmark, measure, gap.questions, of_a, of_a - gap.value, gap.value, gap.low, gap.high)


def _differences(pairs: Sequence[_Pair], a: Side, b: Side) -> Iterator[DifferenceRow]:
    answers, probabilities = (
        [read(x.scorer, *x.keys) for x in (a, b)] for read in (Scorer.by_question, Scorer.probabilities)
    )
    for role in get_args(Role):
        of_a: dict[str, np.ndarray] = {}
        of_b: dict[str, np.ndarray] = {}
        terms = []
        rows = []
        for pair in (pair for pair in pairs if pair.benchmarks[0].role == role):
            (whole,) = a.scorer.terms(pair.benchmarks[:1])
            (own, other) = pair.aligned(*answers)
            term = whole.of_questions(pair.places[0])
            terms.append(term)
            of_a, of_b = {**of_a, **own}, {**of_b, **other}
            rows.append(_row(role, pair.name, "score", own, other, [term]))
            if all(benchmark.name in known for benchmark, known in zip(pair.benchmarks, probabilities, strict=True)):
                own, other = pair.aligned(*probabilities)
                rows.append(_row(role, pair.name, "probability", own, other, [replace(term, spread=0)]))
        if terms:
            yield _row(role, None, "score", of_a, of_b, [replace(term, share=1 / len(terms)) for term in terms])
        yield from rows
    probes = {(side.scorer.arena.base.key, side.scorer.arena.probe) for side in (a, b)}
    if (
        len(probes) == 1
        and (own_drift := general_prompts(a.scorer, a.keys))
        and (other_drift := general_prompts(b.scorer, b.keys))
    ):
        yield from (_row("general", None, term.name, own_drift[0], other_drift[0], [term]) for term in own_drift[1])


def _flipped(store: Store, pairs: Sequence[_Pair], a: Side, b: Side) -> Iterator[FlippedRow]:
    for pair in (pair for pair in pairs if not pair.benchmarks[0].kind.is_likelihood):
        own, other = (
            x[pair.name].mean(0) for x in pair.aligned(a.scorer.by_question(*a.keys), b.scorer.by_question(*b.keys))
        )
        of_a, of_b = (_replies(store, side, benchmark) for side, benchmark in zip((a, b), pair.benchmarks, strict=True))
        for number in np.flatnonzero(abs(own - other) >= 50):
            first, second = of_a[pair.places[0][number]], of_b[pair.places[1][number]]
            winner = "a" if own[number] > other[number] else "b"
            yield FlippedRow(pair.name, winner, first.question, first.gold, first.response, second.response)


def _replies(store: Store, side: Side, benchmark: PlannedBenchmark) -> dict[int, GradedReply]:
    """The first seed's first sample, by the question's place."""
    replies = StoredReplies(store, side.scorer, side.shard_size).of(side.keys[0], benchmark)
    return {reply.number: reply for reply in replies if reply.sample == 0}
