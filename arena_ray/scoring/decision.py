"""Which point of an arena to recommend, which others it cannot be told from, and what a race wants next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from arena_ray.analysis.contest import Contest, Entrant, Rules
from arena_ray.analysis.probe import ProbeMeasures
from arena_ray.analysis.race import Look, Outcome, has_answered, looks_at, race
from arena_ray.planning.plan import ROLES, Arena, Plan, Point, Trial
from arena_ray.scoring.scorer import Scorer

Seeds = Sequence[tuple[Trial, Point]]


@dataclass(frozen=True)
class Decision:
    entrants: Sequence[Seeds]
    outcome: Outcome
    asked: Mapping[str, Look]
    """By point: the questions that a race wants of it. A point that is not here has to answer them all."""

    def seeds_of(self, place: int | None) -> Seeds:
        return () if place is None else self.entrants[place]


def rules_of(scorer: Scorer, plan: Plan) -> Rules:
    settings, arena = plan.evaluation, scorer.arena
    target, general = (scorer.terms(arena.of_role(role), "selection") for role in ROLES)
    max_drops = {benchmark.name: benchmark.max_drop for benchmark in arena.benchmarks if benchmark.max_drop is not None}
    return Rules(target, general, settings.max_drop, max_drops, settings.max_drop_of == "bound", settings.tolerance)


def looks_of(plan: Plan, arena: Arena) -> list[Look]:
    """Without a race there is one. So there is in a search, which needs every trial's whole selection half."""
    selections = {benchmark.name: benchmark.selection for benchmark in arena.benchmarks}
    in_steps = plan.evaluation.race and plan.config["search"] == "grid"
    return looks_at(selections, plan.evaluation.shard_size) if in_steps else [selections]


def best_of(scorer: Scorer, plan: Plan, points: Sequence[Sequence[Point]]) -> int:
    """The place of the best on the selection half, of points given as their seeds.

    Where a race has dropped some, it is among those that have answered the most of that half.
    """
    entrants = [Entrant(scorer.answers(*(point.key for point in seeds)), seeds[0].alpha or 0) for seeds in points]
    looks = looks_of(plan, scorer.arena)
    reached = [sum(has_answered(entrant.answers, look) for look in looks) for entrant in entrants]
    places = [place for place, count in enumerate(reached) if count == max(reached)]
    base = scorer.answers(scorer.arena.base.key)
    return places[Contest(rules_of(scorer, plan), base, [entrants[place] for place in places]).order[0]]


def decide(scorer: Scorer, plan: Plan) -> Decision:
    arena, looks, races = scorer.arena, looks_of(plan, scorer.arena), plan.evaluation.race
    every = {benchmark.name: len(benchmark.weights) for benchmark in arena.benchmarks}

    def enters(trial: Trial, point: Point) -> bool:
        if point.step is not None or scorer.failure(point.key):
            return False
        is_expected = races and trial.key not in plan.errors
        return is_expected or has_answered(scorer.answers(point.key), looks[0] if races else every)

    groups = [entered for seeds in arena.pooled_points() if (entered := [seed for seed in seeds if enters(*seed)])]
    withdrawn = [any(trial.key in plan.errors for trial, _ in seeds) for seeds in groups]
    entrants = [_entrant(scorer, seeds) for seeds in groups]
    outcome = race(rules_of(scorer, plan), looks, scorer.answers(arena.base.key), entrants, withdrawn)
    asked = {point.key: looks[0] for trial in arena.trials for point in trial.points if races and point.step is None}
    for seeds, look in zip(groups, outcome.asked, strict=True) if races else ():
        asked |= {point.key: look for _, point in seeds}
    return Decision(groups, outcome, asked)


def _entrant(scorer: Scorer, seeds: Seeds) -> Entrant:
    keys = [point.key for _, point in seeds]
    kl = fmean(scorer.probed(key).measures.get("general", ProbeMeasures()).kl for key in keys)
    return Entrant(scorer.answers(*keys), seeds[0][1].alpha or 0, kl)
