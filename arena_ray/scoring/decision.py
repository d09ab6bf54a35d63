"""Which point of an arena to recommend, which others it cannot be told from, and what a race wants next."""

from collections.abc import Collection, Mapping, Sequence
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


def best_of(scorer: Scorer, plan: Plan, points: Sequence[Sequence[Point]], asked: Mapping[str, Look]) -> int:
    """The place of the best on the selection half, of points given as their seeds.

    In a race it is among those that lasted longest, on the questions that were `asked` of them.
    """
    whole = looks_of(plan, scorer.arena)[-1]
    looks = [{name: min(asked.get(seeds[0].key, whole)[name], whole[name]) for name in whole} for seeds in points]
    last = max(looks, key=lambda look: sum(look.values()))
    places = [place for place, look in enumerate(looks) if look == last]
    entrants = [
        Entrant(scorer.answers(*(x.key for x in points[place])), points[place][0].alpha or 0) for place in places
    ]
    return places[
        Contest(rules_of(scorer, plan).on_first(last), scorer.answers(scorer.arena.base.key), entrants).order[0]
    ]


def decide(scorer: Scorer, plan: Plan) -> Decision:
    """A point that fails to answer what it is asked leaves, and the race is run again without it."""
    arena, looks, races = scorer.arena, looks_of(plan, scorer.arena), plan.evaluation.race
    final = {point.key for trial in arena.trials for point in trial.points if point.step is None}
    absent = {key for key in final if scorer.failure(key) or not (races or scorer.is_complete(key))}
    asked = dict.fromkeys(final, looks[0])
    while True:
        groups = _entrants(arena, final - absent)
        outcome = race(
            rules_of(scorer, plan), looks, scorer.answers(arena.base.key), [_entrant(scorer, x) for x in groups]
        )
        wanted = [(*seed, look) for seeds, look in zip(groups, outcome.asked, strict=True) for seed in seeds]
        asked |= {point.key: look for _, point, look in wanted}
        failed = {
            x.key
            for trial, x, look in wanted
            if trial.key in plan.errors and not has_answered(scorer.answers(x.key), look)
        }
        if not failed:
            return Decision(groups, outcome, asked if races else {})
        absent |= failed


def _entrants(arena: Arena, keys: Collection[str]) -> list[Seeds]:
    """Points with the same weights, such as alpha 1 on every path, enter once."""
    found: dict[frozenset[str], Seeds] = {}
    for group in arena.pooled_points():
        if seeds := [(trial, point) for trial, point in group if point.key in keys]:
            found.setdefault(frozenset(point.key for _, point in seeds), seeds)
    return list(found.values())


def _entrant(scorer: Scorer, seeds: Seeds) -> Entrant:
    keys = [point.key for _, point in seeds]
    kl = fmean(scorer.probed(key).measures.get("general", ProbeMeasures()).kl for key in keys)
    return Entrant(scorer.answers(*keys), seeds[0][1].alpha or 0, kl)
