"""The recommendation in a few sentences: what to ship, how sure that is, what it costs, and how to export it."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import exp, isnan

from arena_ray.planning.plan import ROLES, Plan, PlannedBenchmark
from arena_ray.report.boundary import near_the_task
from arena_ray.report.naming import counted, full_name, in_its_unit, interval, listed, number, seed_name, task_name
from arena_ray.report.rivals import rivals_scores, unbeaten_rivals
from arena_ray.report.rollouts import without_signal
from arena_ray.report.standing import against
from arena_ray.report.task_only import TaskOnly, task_only
from arena_ray.scoring.fitness import CUT_OFF, is_mostly_cut_off
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import BenchmarkRow, PointRow, PooledRow
from arena_ray.store.files import Store
from arena_ray.updates.merge import rounding_in

NAMED = 2


@dataclass(frozen=True)
class Recommendation:
    headline: str
    meaning: str = ""
    """What the recommended point is, or why there is none."""
    figures: Sequence[str] = ()
    """Before and after, on all questions."""
    rule: str = ""
    details: Sequence[str] = ()
    """How sure the figures are, and what ties with it."""
    caveats: Sequence[str] = ()
    task_only: TaskOnly | None = None
    point: PooledRow | None = None
    exported: PointRow | None = None
    """The one of its seeds that is quoted and exported."""
    command: str | None = None

    @property
    def text(self) -> str:
        lines = f"{self.headline} {self.meaning}".strip(), *(f"  {figure}" for figure in self.figures)
        return "\n".join(filter(None, (*lines, self.rule, " ".join(self.details), *self.caveats)))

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
    row = results.row_of(trial, point)
    pooled = results.pooled_row(decision.entrants[decision.outcome.best])
    name = seed_name(row, results.arena)
    if decision.recommended is None:
        keep_the_base = replace(common, details=list(_uncertainty(results, row)))
        if row.target.delta.value > 0 and not decision.beats_constant:
            meaning = f"The best eligible point, {name}, does not clearly beat giving one reply to every question."
            return replace(keep_the_base, meaning=meaning, figures=list(_figures(results, row)))
        result = "is clearly worse on the task" if row.target.rest_delta.hi < 0 else "shows no clear gain"
        return replace(keep_the_base, meaning=f"The best eligible point, {name}, {result}.")
    caveats = [*unbeaten_rivals(results, row), *filter(None, [near_the_task(store, plan, results, row)]), *caveats]
    rule = "Of the models that stay usable and have 95% of the best gain, it forgets least."
    recommended = replace(
        common,
        headline=f"Recommended: {name}.",
        meaning=_meaning(row) + " Its anchor held it to the base on other text." * (row.anchor in ("kl", "replay")),
        figures=list(_figures(results, row)),
        rule="It gains most, and only the task was to count." if plan.evaluation.task_only else rule,
        details=[*_uncertainty(results, row), *_ties(results, pooled)],
        caveats=caveats,
        point=pooled,
        exported=row,
    )
    if (stored := trial.checkpoints[0].stored) and not store.has_folder(stored):
        missing = "Its checkpoint is missing or damaged: run the sweep again to rebuild it."
        return replace(recommended, caveats=[*caveats, missing])
    return replace(recommended, command=export_command(store, plan, row if len(plan.arenas) > 1 else None))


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


def _figures(results: ArenaResults, row: PointRow) -> Iterator[str]:
    """A loss is judged on all of a benchmark's questions: it matters too much to wait for the test half to show it."""
    base, own = results.rows[0], {x.benchmark: x for x in results.benchmarks if x.point == row.point}
    targets = [x for x in own.values() if x.role == "target"]
    if len(targets) > len(_named_targets(results)):
        yield f"the {len(targets)} tasks, on average: {base.target.value:.0f}% to {row.target.value:.0f}%"
    for target in _named_targets(results):
        yield _on_target(target, own[target.name])
        yield from filter(None, [rivals_scores(results, row, target)])
    yield from (_on_target(earlier, own[earlier.name]) for earlier in results.arena.of_role("earlier"))
    fallen = [task_name(name) for name, x in own.items() if x.role in (*ROLES, "earlier") and x.delta.hi < 0]
    if not isnan(row.general.value):
        yield f"general questions: {base.general.value:.0f}% to {row.general.value:.0f}%"
    if fallen:
        yield f"clearly worse on {listed(fallen)}"
    if not isnan(row.broken):
        yield f"broken replies to everyday prompts: {base.broken:.0f}% to {row.broken:.0f}%"
    yield from ["It is task-only."] * row.task_only


def _named_targets(results: ArenaResults) -> list[PlannedBenchmark]:
    """Many targets are given only as their mean."""
    targets = results.arena.of_role("target")
    if len(targets) > NAMED + 1:
        return []
    return targets


def _on_target(target: PlannedBenchmark, scores: BenchmarkRow) -> str:
    name = task_name(target.name)
    if target.kind.is_likelihood:
        factor = f"{exp(scores.nats):.2f} times as likely"
        return f"{name}: your replies are {factor}, token for token ({scores.nats:+.3f} nats)"
    before = in_its_unit(scores.score - scores.delta.value, target)
    after = in_its_unit(scores.score, target)
    return f"{name}: {before} to {after} {target.measure}".rstrip()


def _uncertainty(results: ArenaResults, row: PointRow) -> Iterator[str]:
    own = {x.benchmark: x for x in results.benchmarks if x.point == row.point}
    for scores in (own[target.name] for target in _named_targets(results)):
        if not isnan(scores.score_hi):
            bounds = f"{scores.score_lo:.0f} to {scores.score_hi:.0f}"
            yield f"Its score on {task_name(scores.benchmark)} has a 95% interval of {bounds}."
    changes = {role: row.score(role).rest_delta for role in ROLES if not isnan(row.score(role).rest_delta.value)}
    if moves := [f"the {role} score by {number(x.value, '+.1f')} {interval(x)}" for role, x in changes.items()]:
        yield (
            "Half of the questions picked it, which flatters it a little. On the other half it changes "
            f"{' and '.join(moves)}, in points with 95% intervals."
        )


def _ties(results: ArenaResults, best: PooledRow) -> Iterator[str]:
    rivals = [row for row in results.pooled if row.contender and row.point != best.point]
    if rivals:
        yield f"With more questions, {counted(len(rivals), 'other point')} could take its place."
    yield from (f"{full_name(row)} {against(results, row, best)}." for row in rivals[:NAMED])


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
