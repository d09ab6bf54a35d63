"""What a point changed: each score before and after, and whether the change is more than noise."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import isnan

from arena_ray.analysis.intervals import difference
from arena_ray.planning.plan import PlannedBenchmark, Role
from arena_ray.planning.rivals import EARLIER_MODEL
from arena_ray.report.naming import counted, finding, number, task_name, unit_of
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import PointRow
from arena_ray.scoring.scorer import Change

MOST_NAMED = 3
"""More targets than these are given only as their mean."""


@dataclass(frozen=True)
class Outcome:
    """One score of the base and of a point, on all questions."""

    subject: str
    before: str
    after: str
    finding: str
    """`clearly better`, `clearly worse` or `no clear change`."""

    def __str__(self) -> str:
        return f"{self.subject}: {self.before} before, {self.after} after ({self.finding})"


def outcomes(results: ArenaResults, row: PointRow) -> list[Outcome]:
    """Returns those of the tasks, of the general questions and of everyday prompts, as far as the sweep has them."""
    arena = results.arena
    targets = arena.of_role("target")
    listed: list[Outcome] = []
    if len(targets) > MOST_NAMED:
        listed += _of_their_mean(results, row, f"the {len(targets)} tasks, on average", targets)
    else:
        listed += [_of_benchmark(results, row, target) for target in targets]
    listed += [_of_benchmark(results, row, earlier) for earlier in arena.of_role("earlier")]
    listed += _of_their_mean(results, row, "general questions", arena.of_role("general"))
    sound, change = _level(results, row, arena.of_role("behaviour"))
    if not isnan(sound):
        broken = 100 - sound
        listed.append(_outcome("broken replies to everyday prompts", broken + change.value, broken, "%", change))
    return listed


def _level(results: ArenaResults, row: PointRow, benchmarks: Sequence[PlannedBenchmark]) -> tuple[float, Change]:
    """Returns the score with its change. In a later stage, a task's change is from the earlier model."""
    scorer = results.scorer
    own = scorer.by_question(row.point)
    terms = scorer.terms(benchmarks)
    score, change = scorer.level([row.point], own, terms)
    if results.arena.start_point and any(benchmark.role == "target" for benchmark in benchmarks):
        change = Change.of(difference(own, scorer.by_question(results.arena.start_point), terms))
    return score, change


def _outcome(subject: str, before: float, after: float, unit: str, change: Change) -> Outcome:
    """A change of under one point gets a decimal, or else equal figures would be called clearly different."""
    form = ".1f" if 0 < abs(change.value) < 1 else ".0f"
    return Outcome(subject, number(before, form) + unit, number(after, form) + unit, finding(change))


def _of_benchmark(results: ArenaResults, row: PointRow, benchmark: PlannedBenchmark) -> Outcome:
    measure = benchmark.measure
    if benchmark.kind.is_likelihood:
        measure = "mean probability of the right token" if benchmark.role == "target" else "probability kept"
    subject = ", ".join(filter(None, [task_name(benchmark.name), measure]))
    score, change = _level(results, row, [benchmark])
    return _outcome(subject, score - change.value, score, unit_of(benchmark), change)


def _of_their_mean(
    results: ArenaResults, row: PointRow, subject: str, benchmarks: Sequence[PlannedBenchmark]
) -> Iterator[Outcome]:
    """A mean can hide a loss, so each benchmark that clearly fell follows it."""
    score, change = _level(results, row, benchmarks)
    if isnan(score):
        return
    if len(benchmarks) == 1:
        subject = f"{subject} ({task_name(benchmarks[0].name)})"
    yield _outcome(subject, score - change.value, score, "%", change)
    for benchmark in benchmarks:
        if len(benchmarks) > 1 and _level(results, row, [benchmark])[1].hi < 0:
            yield _of_benchmark(results, row, benchmark)


def on_the_test_half(results: ArenaResults, row: PointRow, role: Role) -> str | None:
    """Says how the point did on the questions that had no part in choosing it."""
    own = row.score(role)
    if isnan(own.rest_delta.value):
        return None
    questions = sum(len(benchmark.weights) - benchmark.selection for benchmark in results.arena.of_role(role))
    asked = counted(questions, "question" if role == "target" else "general question")
    change = own.rest_delta
    other = "the base"
    if results.arena.start_point and role == "target":
        scorer = results.scorer
        terms = scorer.terms(results.arena.of_role(role), "rest")
        before = scorer.by_question(results.arena.start_point)
        change = Change.of(difference(scorer.by_question(row.point), before, terms))
        other = EARLIER_MODEL
    scores = f"it scores {own.rest:z.1f} and {other} {own.rest - change.value:z.1f}"
    if isnan(change.lo):
        return f"On {asked} that had no part in choosing it, {scores}."
    return (
        f"On {asked} that had no part in choosing it, {scores}. "
        f"With 95% confidence, the true change is between {change.lo:+z.1f} and {change.hi:+z.1f} points."
    )
