"""The recommendation in a few sentences: what to ship, how sure that is, what it costs, and how to export it."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import isnan

from arena_ray.planning.plan import ROLES, Plan
from arena_ray.report.boundary import near_the_task
from arena_ray.report.naming import counted, listed, seed_name, task_name
from arena_ray.report.outcomes import Outcome, on_the_test_half, outcomes
from arena_ray.report.rivals import against_the_best_rival
from arena_ray.report.rollouts import without_signal
from arena_ray.report.task_only import TaskOnly, task_only
from arena_ray.scoring.fitness import CUT_OFF, is_mostly_cut_off
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import PointRow, PooledRow
from arena_ray.store.files import Store
from arena_ray.updates.merge import rounding_in


@dataclass(frozen=True)
class Recommendation:
    """A sweep's answer for one model in one domain. The terminal, the page and MLflow all show it."""

    headline: str
    meaning: str = ""
    """What the recommended point is, or why there is none."""
    outcomes: Sequence[Outcome] = ()
    rivals: Sequence[str] = ()
    certainty: Sequence[str] = ()
    """How sure the outcomes are. The first is about the task, and the only one that the terminal shows."""
    caveats: Sequence[str] = ()
    task_only: TaskOnly | None = None
    point: PooledRow | None = None
    exported: PointRow | None = None
    """The one of its seeds that is quoted and exported."""
    command: str | None = None

    @property
    def text(self) -> str:
        """The answer in a few lines, without its caveats."""
        lines = [f"  {line}" for line in (*self.outcomes, *self.rivals, *self.certainty[:1])]
        return "\n".join([f"{self.headline} {self.meaning}".strip(), *lines])


def recommend(store: Store, plan: Plan, results: ArenaResults) -> Recommendation:
    decision = results.decision
    if all(row.is_base for row in results.pooled) or not decision.entrants:
        return Recommendation("No point has been scored, so there is nothing to recommend.")
    if not decision.outcome.is_over:
        return Recommendation("The race is not finished, so there is nothing to recommend yet.")
    caveats = list(_caveats(plan, results))
    if decision.lacks_target:
        remedy = "Raise `max_tokens` of the target, and run the sweep again."
        return Recommendation(f"Nothing can be recommended: on the target, {CUT_OFF}.", remedy, caveats=caveats)
    headline = "Keep the earlier model." if results.arena.start else "Keep the base."
    answer = Recommendation(headline, caveats=caveats, task_only=task_only(store, plan, results))
    if decision.best is None or decision.outcome.best is None:
        return replace(answer, meaning=_why_none_is_eligible(plan, results))
    trial, point = decision.best
    row = results.row_of(trial, point)
    name = seed_name(row, results.arena)
    answer = replace(answer, outcomes=outcomes(results, row), certainty=list(_certainty(results, row)))
    if decision.recommended is None:
        meaning = f"The best eligible point, {name}, {_why_it_falls_short(results, row)}."
        return replace(answer, meaning=meaning, caveats=[*_if_it_may_have_gained(store, plan, results, row), *caveats])
    answer = replace(
        answer,
        headline=f"Recommended: {name}.",
        meaning=_meaning(row),
        rivals=list(against_the_best_rival(results, row)),
        caveats=[*filter(None, [near_the_task(store, plan, results, row)]), *caveats],
        point=results.pooled_row(decision.entrants[decision.outcome.best]),
        exported=row,
    )
    stored = trial.checkpoints[0].stored
    if stored and not store.has_folder(stored):
        missing = "Its checkpoint is missing or damaged: run the sweep again to rebuild it."
        return replace(answer, caveats=[*answer.caveats, missing])
    return replace(answer, command=export_command(store, plan, row if len(plan.arenas) > 1 else None))


def _why_it_falls_short(results: ArenaResults, row: PointRow) -> str:
    if not results.decision.beats_the_earlier_model:
        return "does not clearly beat it on the new task"
    if row.target.delta.value > 0 and not results.decision.beats_constant:
        return "does not clearly beat giving one reply to every question"
    if row.target.rest_delta.hi < 0:
        return "is clearly worse on the task"
    return "shows no clear gain on the questions that had no part in choosing it"


def _if_it_may_have_gained(store: Store, plan: Plan, results: ArenaResults, row: PointRow) -> Iterator[str]:
    """Yields what a user can do about a point whose gain is too uncertain to recommend it."""
    if row.target.delta.value <= 0 or row.target.rest_delta.value <= 0:
        return
    for target in results.arena.of_role("target"):
        if target.groups and 2 * len(set(target.groups)) <= len(target.groups):
            yield (
                f"The {len(target.groups)} questions of {task_name(target.name)} count as only "
                f"{len(set(target.groups))}, since near-duplicates are one group. That widens every interval."
            )
    yield f"More questions would show whether it gains. To export it anyway: {export_command(store, plan, row)}"


def _why_none_is_eligible(plan: Plan, results: ArenaResults) -> str:
    bars = set(results.decision.outcome.barred.values())
    if bars == {"task_only"}:
        return "Every point is task-only."
    limits = [(plan.evaluation.max_drop, "general"), *((x.max_drop, x.name) for x in results.arena.benchmarks)]
    named = " and ".join(f"{limit:g} of the base's {name} score" for limit, name in limits if limit is not None)
    others = ", other than those that are task-only" if "task_only" in bars else ""
    return f"No point is shown to stay within {named}{others}."


def _meaning(row: PointRow) -> str:
    sentences = []
    if row.alpha is not None and row.alpha != 1:
        sentences.append(f"Alpha {row.alpha:g} applies {100 * row.alpha:g}% of what training changed.")
    if row.task_only:
        sentences.append("It is task-only.")
    return " ".join(sentences)


def _certainty(results: ArenaResults, row: PointRow) -> Iterator[str]:
    yield from filter(None, (on_the_test_half(results, row, role) for role in ROLES))
    targets = {x.benchmark: x for x in results.benchmarks if x.point == row.point and x.role == "target"}
    for name, scores in targets.items():
        if not isnan(scores.score_hi):
            bounds = f"{scores.score_lo:.0f} to {scores.score_hi:.0f}"
            yield f"Its score on {task_name(name)} has a 95% interval of {bounds}."
    others = sum(x.contender and row.point not in results.seeds_of(x) for x in results.pooled)
    if others:
        yield f"With more questions, {counted(others, 'other point')} could take its place."


def _caveats(plan: Plan, results: ArenaResults) -> Iterator[str]:
    if results.arena.warning:
        yield results.arena.warning
    if results.arena.shortfall:
        yield results.arena.shortfall
    for trial in results.arena.trials:
        if reason := without_signal(results.histories[trial.key]):
            yield f"In training {trial.label}, {reason}, so GRPO had nothing to learn from."
    if waiting := sum(row.status == "pending" for row in results.rows):
        yield f"The sweep has {counted(waiting, 'point')} still to score, so this may change."
    unfit = results.decision.unfit
    for reason in dict.fromkeys(unfit.values()):
        names = [name for name in unfit if unfit[name] == reason]
        yield f"The choice leaves out {listed(names, len(names))}, where {reason}."
    for target in results.arena.of_role("target"):
        leaves_room = target.name not in unfit and not target.kind.of_bare_answers
        if leaves_room and is_mostly_cut_off(results.scorer, target, results.arena.base):
            yield f"Most of the base's replies on {target.name} were cut off: it may do better with more tokens."
    for benchmark in results.arena.benchmarks:
        points = {row.point for row in results.rows if row.status == "ok"}
        if ungraded := sum(int(results.scorer.verdicts(point)[benchmark.name].ungraded.sum()) for point in points):
            yield (
                f"On {benchmark.name}, the grader failed {counted(ungraded, 'time')}. Those questions had no part in "
                "the choice, and running the sweep again grades them again."
            )
    if tuple(plan.rounding) != rounding_in(plan.engine_dtype):
        yield (
            "An earlier release scored these points with a rounding that erases small updates. "
            "Run the sweep again to score what is exported."
        )


def export_command(store: Store, plan: Plan, row: PointRow | None) -> str:
    """With no row, of whichever point is recommended when it is run."""
    name = f"{plan.name}:{row.point_label} {row.trial} {row.point}" if row else plan.name
    out = f"model-{row.point[:6]}" if row else "best-model"
    return shlex.join(["arena-ray", "export", name, "--storage", store.uri, "--out", out])
