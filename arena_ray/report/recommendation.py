"""The recommendation in a few sentences: what to ship, how sure that is, what it costs, and how to export it."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import isnan

from arena_ray.planning.plan import ROLES, Plan
from arena_ray.report.heartbeat import duration
from arena_ray.report.naming import count, counted, full_name, interval, listed, number
from arena_ray.report.task_only import TaskOnly, task_only
from arena_ray.scoring.fitness import CUT_OFF, is_mostly_cut_off
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import PointRow, PooledRow
from arena_ray.scoring.scorer import Change
from arena_ray.store.files import Store
from arena_ray.tasks.graders import OF_BARE_ANSWERS
from arena_ray.updates.merge import rounding_in

NAMED = 2


@dataclass(frozen=True)
class Recommendation:
    headline: str
    meaning: str = ""
    """What the recommended point is, or why there is none."""
    estimate: str = ""
    ties: str = ""
    losses: str = ""
    caveats: Sequence[str] = ()
    task_only: TaskOnly | None = None
    cost: str = ""
    point: PooledRow | None = None
    exported: PointRow | None = None
    """The one of its seeds that is quoted and exported."""
    command: str | None = None

    @property
    def text(self) -> str:
        parts = self.headline, self.meaning, self.estimate, self.ties, self.losses, *self.caveats
        return " ".join(filter(None, parts))

    def lines(self) -> list[str]:
        warning = self.task_only.lines() if self.task_only else []
        return [*warning, self.text, *([f"export it: {self.command}"] if self.command else [])]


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
    common = Recommendation("Keep the base.", caveats=caveats, task_only=task_only(store, plan, results))
    if decision.best is None or decision.outcome.best is None:
        return replace(common, meaning=_why_none_is_eligible(plan, results))
    trial, point = decision.best
    row, pooled = results.row_of(trial, point), results.pooled_row(decision.entrants[decision.outcome.best])
    name = full_name(row) + (f", seed {row.seed}" if pooled.seeds > 1 else "")
    if decision.recommended is None:
        result = "is clearly worse on the task" if row.target.rest_delta.hi < 0 else "shows no clear gain"
        return replace(common, meaning=f"The best eligible point, {name}, {result}.", estimate=_estimate(results, row))
    recommended = replace(
        common,
        headline=f"Recommended: {name}.",
        meaning=_meaning(row),
        estimate=_estimate(results, row),
        ties=_rivals(plan, results),
        losses=_losses(results, row),
        cost=_cost(results, row),
        point=pooled,
        exported=row,
    )
    if (stored := trial.checkpoints[0].stored) and not store.has_folder(stored):
        missing = "Its checkpoint is missing or damaged: run the sweep again to rebuild it."
        return replace(recommended, caveats=[*caveats, missing])
    return replace(recommended, command=export_command(store, plan, row))


def _why_none_is_eligible(plan: Plan, results: ArenaResults) -> str:
    bars = set(results.decision.outcome.barred.values())
    if bars == {"task_only"}:
        return "Every point is task-only."
    limits = [(plan.evaluation.max_drop, "general"), *((x.max_drop, x.name) for x in results.arena.benchmarks)]
    named = " and ".join(f"{limit:g} of the base's {name} score" for limit, name in limits if limit is not None)
    others = ", other than those that are task-only" if "task_only" in bars else ""
    return f"No point is shown to stay within {named}{others}."


def _meaning(row: PointRow) -> str:
    if row.alpha is None:
        return f"{row.variant} takes back a part of what training changed."
    if row.alpha == 1:
        return "Alpha 1 is the model as it was trained."
    return f"Alpha {row.alpha:g} applies {100 * row.alpha:g}% of what training changed."


def _cost(results: ArenaResults, row: PointRow) -> str:
    history = results.histories[row.trial]
    if not (history and row.trainable_params):
        return ""
    seconds = sum(step["seconds"] for step in history)
    steps = counted(len(history), "step")
    return f"It trained {count(row.trainable_params)} parameters for {steps}, in {duration(seconds)}."


def _estimate(results: ArenaResults, row: PointRow) -> str:
    if not (changes := _changes(row.target.rest_delta, row.general.rest_delta)):
        return ""
    how = "Those are percentage points with 95% intervals, on the half of the questions that did not pick it."
    nats = results.scorer.nats([row.point], results.arena.of_role("target"), "rest")
    if not isnan(nats.value):
        how += f" On the target that is {nats.value:+.3f} nats a token [{nats.lo:+.3f}, {nats.hi:+.3f}]."
    return f"It changes {changes}. {how}"


def _rivals(plan: Plan, results: ArenaResults) -> str:
    decision, outcome = results.decision, results.decision.outcome
    if plan.evaluation.task_only:
        rule = "It gains most, and only the task was to count."
    else:
        rule = "Of the eligible points with 95% of the best gain, it forgets least."
    others = [results.pooled_row(decision.entrants[place]) for place in outcome.contenders if place != outcome.best]
    if names := [full_name(row) for row in others if row.contender]:
        return f"{rule} With more questions, {listed(names, NAMED)} could take its place."
    return rule


def _losses(results: ArenaResults, row: PointRow) -> str:
    """On all of a benchmark's questions: a loss is too important to wait for the other half alone to show it."""
    own = list({x.benchmark: x for x in results.benchmarks if x.point == row.point and x.role in ROLES}.values())
    base = {x.benchmark: x.score for x in results.benchmarks if x.labels.algorithm == "base"}
    fallen = [f"{x.benchmark}: {number(x.delta.value, '+.1f')} {interval(x.delta)}" for x in own if x.delta.hi < 0]
    if fallen:
        text = f"Over both halves, it clearly scores below the base on {', and on '.join(fallen)}."
    else:
        possible = {x.benchmark: min(-x.delta.lo, base[x.benchmark]) for x in own}
        name, worst = max(possible.items(), key=lambda item: item[1], default=("", 0))
        unsure = f", though a loss of up to {worst:.1f} points on {name} cannot be ruled out" if worst > 0.05 else ""
        text = f"No benchmark shows a clear loss{unsure}."
    if not isnan(row.broken):
        text += (
            f" Of its everyday replies {row.broken:.0f}% broke, against {results.rows[0].broken:.0f}% of the base's."
        )
    return f"{text} It is task-only." if row.task_only else text


def _changes(target: Change, general: Change) -> str:
    changes = {"the target score": target, "the general score": general}
    known = {name: change for name, change in changes.items() if not isnan(change.value)}
    return " and ".join(f"{name} by {number(x.value, '+.1f')} {interval(x)}" for name, x in known.items())


def _caveats(plan: Plan, results: ArenaResults) -> Iterator[str]:
    if results.arena.warning:
        yield results.arena.warning
    if waiting := sum(row.status == "pending" for row in results.rows):
        yield f"The sweep has {counted(waiting, 'point')} still to score, so this may change."
    unfit = results.decision.unfit
    for reason in dict.fromkeys(unfit.values()):
        names = [name for name in unfit if unfit[name] == reason]
        yield f"The choice leaves out {listed(names, len(names))}, where {reason}."
    for target in results.arena.of_role("target"):
        leaves_room = target.name not in unfit and target.grader not in OF_BARE_ANSWERS
        if leaves_room and is_mostly_cut_off(results.scorer, target, results.arena.base):
            yield f"Most of the base's replies on {target.name} were cut off: it may do better with more tokens."
    if ungraded := dict.fromkeys(row.benchmark for row in results.benchmarks if row.rates.grader_errors):
        yield f"Some replies on {', '.join(ungraded)} could not be graded, and had no part in the choice."
    if tuple(plan.rounding) != rounding_in(plan.engine_dtype):
        yield (
            "An earlier release scored these points with a rounding that erases small updates. "
            "Run the sweep again to score what is exported."
        )


def export_command(store: Store, plan: Plan, row: PointRow) -> str:
    name = plan.name if row.recommended and len(plan.arenas) == 1 else f"{plan.name}:{row.trial} {row.point}"
    return shlex.join(["arena-ray", "export", name, "--storage", store.uri, "--out", "best-model"])
