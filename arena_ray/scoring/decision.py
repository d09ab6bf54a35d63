"""Which point of an arena to recommend, which others it cannot be told from, and what a race wants next."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from arena_ray.analysis.contest import Contest, Entrant
from arena_ray.analysis.intervals import Term
from arena_ray.analysis.probe import ProbeMeasures
from arena_ray.analysis.race import Outcome, race, rungs_up_to
from arena_ray.analysis.rules import Limit, Rules, Rung, breaches
from arena_ray.planning.plan import Arena, Plan, PlannedBenchmark, Point, Trial
from arena_ray.scoring.fitness import unfit_benchmarks
from arena_ray.scoring.rivals import beats_constant, beats_the_earlier_model
from arena_ray.scoring.scorer import Scorer

Seeds = Sequence[tuple[Trial, Point]]


@dataclass(frozen=True)
class Decision:
    """The outcome of an arena's race, with the rules and the entrants that it was run on."""

    entrants: Sequence[Seeds]
    outcome: Outcome
    asked: Mapping[str, Rung]
    """By point: the questions that a race wants of it. A point that is not here has to answer them all."""
    rules: Rules
    unfit: Mapping[str, str]
    """The benchmarks that had no part in it, each with the reason."""
    lacks_target: bool
    """Whether all of its targets are among those."""
    beats_constant: bool = False
    """Whether the best checkpoint clearly does better on the targets than one reply to every question."""
    beats_the_earlier_model: bool = False

    @property
    def best(self) -> tuple[Trial, Point] | None:
        """The checkpoint that won, whether or not it beats the base."""
        if self.outcome.best is None or self.lacks_target:
            return None
        return self.entrants[self.outcome.best][self.outcome.seed]

    @property
    def recommended(self) -> tuple[Trial, Point] | None:
        beats_all = self.outcome.beats_base and self.beats_constant and self.beats_the_earlier_model
        return self.best if beats_all else None


def rules_of(scorer: Scorer, plan: Plan, unfit: Collection[str] = ()) -> Rules:
    """A limit is the user's own, so it holds on every benchmark that it names."""
    settings, arena = plan.evaluation, scorer.arena

    def each(benchmarks: Sequence[PlannedBenchmark]) -> list[Term]:
        return [term for benchmark in benchmarks for term in scorer.terms([benchmark])]

    target, general, behaviour = (
        [x for x in arena.of_role(role) if x.name not in unfit] for role in ("target", "general", "behaviour")
    )
    for earlier in arena.of_role("earlier"):
        # Any clear loss on it bars a point. But the earlier model agrees with itself always, and no other does.
        (general if earlier.kind.measures_agreement else behaviour).append(earlier)
    limits = [Limit(each([x]), x.max_drop) for x in arena.benchmarks if x.max_drop is not None]
    if settings.max_drop is not None:
        limits.append(Limit(each(arena.of_role("general")), settings.max_drop))
    options = settings.max_drop_of == "bound", settings.task_only, settings.tolerance
    return Rules(scorer.terms(target), each(general), each(behaviour), limits, *options)


def rungs_of(plan: Plan, arena: Arena) -> list[Rung]:
    """Without a race there is one. So there is in a search, which needs every trial's whole selection half."""
    selections = {benchmark.name: benchmark.selection for benchmark in arena.benchmarks}
    in_steps = plan.evaluation.race and plan.config["search"] == "grid"
    return rungs_up_to(selections, plan.evaluation.shard_size) if in_steps else [selections]


def entrant_of(scorer: Scorer, seeds: Sequence[Point], experiment: str | None = None) -> Entrant:
    keys = [point.key for point in seeds]
    first = seeds[0]
    kl = fmean(scorer.probed(key).measures.get("general", ProbeMeasures()).kl for key in keys)
    others = {name: value for name, value in first.options.items() if name != "alpha"}
    line = (experiment, str(others)) if experiment and first.alpha else None
    return Entrant(scorer.graded_by_question(*keys), scorer.answered(*keys), first.alpha or 0, line, np.nan_to_num(kl))


def contest_of(scorer: Scorer, rules: Rules, rung: Rung, points: Sequence[Sequence[Point]]) -> Contest:
    """Of points that are given as their seeds."""
    base = scorer.graded_by_question(scorer.arena.base.key)
    return Contest(rules.on_first(rung), base, [entrant_of(scorer, seeds) for seeds in points])


def gain_and_loss(scorer: Scorer, plan: Plan, trial: Trial) -> tuple[float, float] | None:
    """Of the trial's best point, on the first rung: the whole selection half, unless a grid is raced."""
    rung = rungs_of(plan, scorer.arena)[0]
    final = [point for point in trial.points if point.step is None and not scorer.failure(point.key)]
    if not (scored := [[point] for point in final if scorer.has_answered(point.key, rung)]):
        return None
    contest = contest_of(scorer, rules_of(scorer, plan, unfit_benchmarks(scorer, [], rung)), rung, scored)
    best = contest.best_or_mildest()
    return float(contest.gains[best]), float(contest.losses[best])


def breached_by(scorer: Scorer, rules: Rules, point_key: str) -> list[str]:
    """The benchmarks that show it to be task-only, on the questions that it has answered."""
    base = scorer.graded_by_question(scorer.arena.base.key)
    own = scorer.graded_by_question(point_key)
    terms = [*rules.general, *rules.behaviour]
    return [term.name for term, is_breached in zip(terms, breaches(rules, base, [own])[0], strict=True) if is_breached]


def decide(scorer: Scorer, plan: Plan) -> Decision:
    """A point that fails to answer what it is asked leaves, and the race is run again without it."""
    arena = scorer.arena
    rungs = rungs_of(plan, scorer.arena)
    races = plan.evaluation.race
    final = {point.key for trial in arena.trials for point in trial.points if point.step is None} - {arena.base.key}
    absent = {key for key in final if scorer.failure(key) or not (races or scorer.is_complete(key))}
    asked = dict.fromkeys(final, rungs[0])
    base = entrant_of(scorer, [arena.base])
    while True:
        groups = _entrants(arena, final - absent)
        unfit = unfit_benchmarks(scorer, [point for seeds in groups for _, point in seeds], rungs[0])
        entrants = [entrant_of(scorer, [point for _, point in seeds], seeds[0][0].experiment) for seeds in groups]
        rules = rules_of(scorer, plan, unfit)
        outcome = race(rules, rungs, base, entrants)
        wanted = [(*seed, rung) for seeds, rung in zip(groups, outcome.asked, strict=True) for seed in seeds]
        asked |= {point.key: rung for _, point, rung in wanted}
        failed = {
            x.key for trial, x, rung in wanted if trial.key in plan.errors and not scorer.has_answered(x.key, rung)
        }
        if not failed:
            lacks_target = bool(arena.of_role("target")) and not rules.target
            decision = Decision(groups, outcome, asked if races else {}, rules, unfit, lacks_target)
            if decision.best is None:
                return decision
            best = decision.best[1].key
            return replace(
                decision,
                beats_constant=beats_constant(scorer, best),
                beats_the_earlier_model=beats_the_earlier_model(scorer, best),
            )
        absent |= failed


def _entrants(arena: Arena, keys: Collection[str]) -> list[Seeds]:
    """Points with the same weights, such as alpha 1 on every path, enter once."""
    by_weights: dict[frozenset[str], Seeds] = {}
    for group in arena.pooled_points():
        if seeds := [(trial, point) for trial, point in group if point.key in keys]:
            by_weights.setdefault(frozenset(point.key for _, point in seeds), seeds)
    return list(by_weights.values())
