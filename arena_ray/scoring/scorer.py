"""The one way in which a point is scored. The terminal, the search, rewind and the report all come here."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from math import nan
from typing import Annotated, Literal

import numpy as np

from arena_ray.analysis.intervals import Bootstrap, PerQuestion, Scale
from arena_ray.planning.plan import ROLES, Arena, Role
from arena_ray.scoring.verdicts import ReplyRates, Verdicts, read_verdicts
from arena_ray.store.files import Store
from arena_ray.tasks.graders.inference import LIKELIHOOD


@dataclass(frozen=True)
class Change:
    value: Annotated[float, "Its change from the base, in points"] = nan
    lo: Annotated[float, "The lower end of that change's 95% interval"] = nan
    hi: Annotated[float, "The upper end"] = nan


@dataclass(frozen=True)
class RoleScore:
    """The unweighted mean over the target benchmarks, or over the general ones. NaN where there is none."""

    value: Annotated[float, "The score in percent, on every question: the paper's figure"] = nan
    delta: Change = Change()
    select: Annotated[float, "The score on the selection half of the questions"] = nan
    select_delta: Annotated[float, "Its change from the base, which picks the best point"] = nan
    rest: Annotated[float, "The score on the other half"] = nan
    rest_delta: Change = Change()
    rates: Annotated[ReplyRates, "{}"] = ReplyRates()


@dataclass(frozen=True)
class PointResult:
    target: RoleScore
    general: RoleScore
    questions: int
    """Those that both the point and the base have answered. Every figure is over these."""
    complete: bool
    """Whether those are all. A report shows no other result."""
    failure: str | None
    """Why its figures must not be used."""
    values: PerQuestion
    """Each question's score in percent; for a likelihood, its change from the base in nats a token."""

    @property
    def has_grader_errors(self) -> bool:
        return any(score.rates.grader_errors > 0 for score in (self.target, self.general))


def share_of_gain(change: np.ndarray, gain: float) -> np.ndarray:
    """A likelihood as a target: the base is 0, and the fine-tune that gains the most is 100."""
    return np.where(change == 0, 0.0, 100 * change / gain if gain > 0 else nan)


def share_kept(change: np.ndarray) -> np.ndarray:
    """A likelihood as a general benchmark: 100 exp(min(0, mean change)). A gain cannot outweigh a loss elsewhere."""
    return 100 * np.exp(np.minimum(0, change))


class Scorer:
    """For the points of one arena. It keeps the verdicts that can no longer change."""

    def __init__(self, store: Store, arena: Arena) -> None:
        self._store = store
        self._settled: dict[tuple[str, str | None], Mapping[str, Verdicts]] = {}
        self._bootstraps: dict[object, Bootstrap] = {}
        self.refresh(arena)

    def refresh(self, arena: Arena) -> None:
        """Take in the arena's new trials, and the fine-tunes that have been scored since the last call."""
        self.arena = arena
        points = [(trial, point) for trial in arena.trials for point in trial.points if point.alpha != 0]
        self._checkpoints = {point.key: trial.checkpoint_of(point).stored for trial, point in points}
        tuned = [point.key for _, point in points if point.alpha == 1 and point.step is None]
        self._scales: dict[str, Scale] = {
            x.name: share_kept for x in arena.of_role("general") if x.grader == LIKELIHOOD
        }
        self.gains: dict[str, float] = {}
        for name in (x.name for x in arena.of_role("target") if x.grader == LIKELIHOOD):
            changes = [float(self._values(key)[name].mean()) for key in tuned]
            self.gains[name] = max((change for change in changes if not np.isnan(change)), default=0.0)
            self._scales[name] = partial(share_of_gain, gain=self.gains[name])

    def stamp(self, point_key: str) -> str | None:
        stored = self._checkpoints.get(point_key)
        return self._store.stamp_of(stored) if stored else None

    def verdicts(self, point_key: str) -> Mapping[str, Verdicts]:
        """By benchmark."""
        stamp = self.stamp(point_key)
        if (point_key, stamp) in self._settled:
            return self._settled[point_key, stamp]
        found = {x.name: read_verdicts(self._store, x, point_key, stamp) for x in self.arena.benchmarks}
        if all(x.answered.all() and not x.rates.grader_errors for x in found.values()):
            self._settled[point_key, stamp] = found
        return found

    def _values(self, point_key: str) -> dict[str, np.ndarray]:
        own, base = self.verdicts(point_key), self.verdicts(self.arena.base.key)
        return {
            x.name: own[x.name].values - (base[x.name].values if x.grader == LIKELIHOOD else 0 * base[x.name].values)
            for x in self.arena.benchmarks
        }

    def score(self, *point_keys: str) -> PointResult:
        """From whatever shards there are. Several keys are the seeds of one point, averaged question by question."""
        seeds, base = [self._values(key) for key in point_keys], self._values(self.arena.base.key)
        values = {name: np.mean([seed[name] for seed in seeds], axis=0) for name in base}
        verdicts = [self.verdicts(key) for key in point_keys]
        target, general = (self._score_role(role, values, base, verdicts) for role in ROLES)
        answered = np.concatenate([~np.isnan(x) for x in values.values()])
        failures = [x.failure for found in (self.verdicts(self.arena.base.key), *verdicts) for x in found.values()]
        if point_keys != (self.arena.base.key,):
            failures += [
                f"no fine-tune raised the likelihood of {name}" for name, gain in self.gains.items() if gain <= 0
            ]
        return PointResult(
            target, general, int(answered.sum()), bool(answered.all()), next(filter(None, failures), None), values
        )

    def _score_role(
        self, role: Role, values: PerQuestion, base: PerQuestion, seeds: list[Mapping[str, Verdicts]]
    ) -> RoleScore:
        names, scales = [benchmark.name for benchmark in self.arena.of_role(role)], self._scales
        if not names or any(np.isnan(values[name]).all() for name in names):  # a mean of the others is another score
            return RoleScore()
        every, selection, rest = (self._bootstrap(role, part, values) for part in ("every", "selection", "rest"))
        rates = np.mean([list(vars(seed[name].rates).values()) for seed in seeds for name in names], axis=0)
        return RoleScore(
            value=every.mean(values, scales),
            delta=Change(*every.change(values, base, scales)),
            select=selection.mean(values, scales),
            select_delta=selection.mean(values, scales) - selection.mean(base, scales),
            rest=rest.mean(values, scales),
            rest_delta=Change(*rest.change(values, base, scales)),
            rates=ReplyRates(*rates.tolist()),
        )

    def _bootstrap(self, role: Role, part: Literal["every", "selection", "rest"], values: PerQuestion) -> Bootstrap:
        weights, parts = {}, {}
        for benchmark in self.arena.of_role(role):
            answered = np.flatnonzero(~np.isnan(values[benchmark.name]))
            selects = answered < benchmark.selection
            parts[benchmark.name] = {"every": answered, "selection": answered[selects], "rest": answered[~selects]}[
                part
            ]
            weights[benchmark.name] = np.array(benchmark.weights)
        key = role, *(indices.tobytes() for indices in parts.values())
        return self._bootstraps.setdefault(key, Bootstrap(weights, parts, ROLES.index(role)))

    def draws(self, result: PointResult, role: Role) -> np.ndarray:
        """The role's score in each resample of the questions."""
        return self._bootstrap(role, "every", result.values).draws(result.values, self._scales)

    def benchmark_score(self, result: PointResult, name: str, weights: list[float]) -> float:
        return Bootstrap({name: np.array(weights)}).mean(result.values, self._scales)
