"""The one way in which a point is scored. The terminal, the search, rewind and the report all come here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import nan
from typing import Annotated, Literal, Self

import numpy as np

from arena_ray.analysis.intervals import Difference, QuestionScores, Standings, Term, difference, items_of
from arena_ray.analysis.rules import Rung
from arena_ray.planning.plan import ROLES, Arena, PlannedBenchmark, Role
from arena_ray.scoring.verdicts import ReplyRates, Verdicts, read_constants, read_verdicts
from arena_ray.store.files import Store
from arena_ray.work.probe import Probed, read_probe

Part = Literal["every", "selection", "rest"]


@dataclass(frozen=True)
class Change:
    """A score's change from the base, with its 95% interval."""

    value: Annotated[float, "That score's change from the base, in percentage points"] = nan
    lo: Annotated[float, "The lower end of that change's 95% interval"] = nan
    hi: Annotated[float, "The upper end of that change's 95% interval"] = nan

    @classmethod
    def of(cls, found: Difference) -> "Change":
        return cls(found.value, found.low, found.high)


@dataclass(frozen=True)
class RoleScore:
    """The unweighted mean over the target benchmarks, or over the general ones. NaN where there is none."""

    value: Annotated[
        float, "The score in percent, as the paper reports it. It is an estimate if the point is `partial`."
    ] = nan
    delta: Change = Change()
    select: Annotated[float, "The score on the selection half of the questions"] = nan
    select_delta: Annotated[float, "That score's change from the base. The best point is chosen by it."] = nan
    rest: Annotated[float, "The score on the other half, which had no part in the choice"] = nan
    rest_delta: Change = Change()
    nats: Annotated[float, "For `likelihood` benchmarks, the mean change in log-probability per token"] = nan
    rates: Annotated[ReplyRates, "{}"] = ReplyRates()


@dataclass(frozen=True)
class PointResult:
    """A point's scores, from the questions that it has answered so far."""

    target: RoleScore
    general: RoleScore
    broken: float
    """The percentage of its replies to prompts with no right answer that broke."""
    questions: int
    """Those that both the point and the base have answered. Every change is over these."""
    complete: bool
    """Whether those are all. A report shows another result only where a race wanted no more."""
    failure: str | None
    """Why its figures must not be used."""
    values: QuestionScores
    """Each question's score in percent; for a likelihood, nats a token, on a general one less the base's."""

    @property
    def has_grader_errors(self) -> bool:
        return any(score.rates.grader_errors > 0 for score in (self.target, self.general))


def token_probability(logprob: np.ndarray) -> np.ndarray:
    """A likelihood as a target: the geometric mean of the probabilities of the replies' tokens, in percent."""
    return 100 * np.exp(np.minimum(0, logprob))


def share_kept(change: np.ndarray) -> np.ndarray:
    """A likelihood as a general benchmark: 100 exp(min(0, mean change)). A gain cannot outweigh a loss elsewhere."""
    return 100 * np.exp(np.minimum(0, change))


class Scorer:
    """For the points of one arena. It keeps the verdicts that it has read; after `refresh`, only the final ones."""

    def __init__(self, store: Store, arena: Arena) -> None:
        self._store = store
        self._settled: dict[tuple[str, str | None], Mapping[str, Verdicts]] = {}
        self.refresh(arena)

    def refresh(self, arena: Arena) -> None:
        """Take in the arena's new trials, and the fine-tunes that have been scored since the last call."""
        self.arena = arena
        self._read: dict[str, Mapping[str, Verdicts]] = {}
        self._probed: dict[str, Probed] = {}
        points = [(trial, point) for trial in arena.trials for point in trial.points if point.alpha != 0]
        self._checkpoints = {point.key: trial.checkpoint_of(point).stored for trial, point in points}
        self._ranges: dict[str, tuple[float, float]] = {}
        self._constants: dict[str, QuestionScores | None] = {}
        self._scales: dict[str, Callable[[np.ndarray], np.ndarray]] = {
            x.name: token_probability if x.role == "target" else share_kept
            for x in arena.benchmarks
            if x.kind.is_likelihood
        }

    def nats(self, point_keys: Sequence[str], benchmarks: Sequence[PlannedBenchmark], part: Part = "every") -> Change:
        """The mean change in log-probability a token, over those of the benchmarks that are likelihoods."""
        terms = self.terms([x for x in benchmarks if x.kind.is_likelihood], part)
        return self.change(point_keys, self.by_question(*point_keys), [replace(term, scale=None) for term in terms])

    def constant(self, benchmark: PlannedBenchmark) -> QuestionScores | None:
        """Returns the scores of the best constant reply, if any has been graded."""
        if benchmark.name not in self._constants:
            score = partial(mean_of, terms=self.terms([benchmark]))
            self._constants[benchmark.name] = max(read_constants(self._store, benchmark), key=score, default=None)
        return self._constants[benchmark.name]

    def digest(self, point_key: str) -> str | None:
        stored = self._checkpoints.get(point_key)
        return self._store.weights_digest(stored) if stored else None

    def verdicts(self, point_key: str) -> Mapping[str, Verdicts]:
        """By benchmark."""
        if point_key not in self._read:
            digest = self.digest(point_key)
            benchmarks = self.arena.benchmarks
            settled = self._settled.get((point_key, digest))
            by_benchmark = settled or {
                x.name: read_verdicts(self._store, x, self.arena.replier(point_key, x), digest) for x in benchmarks
            }
            if all(x.answered.all() and not x.rates.grader_errors for x in by_benchmark.values()):
                self._settled[point_key, digest] = by_benchmark
            self._read[point_key] = by_benchmark
        return self._read[point_key]

    def probed(self, point_key: str) -> Probed:
        if point_key not in self._probed:
            self._probed[point_key] = read_probe(self._store, point_key, self.arena.probe, self.digest(point_key))
        return self._probed[point_key]

    def read_all(self) -> Self:
        """Every point's verdicts and probe at once, which is far quicker on an object store than one at a time."""
        keys = {self.arena.base.key, *(point.key for trial in self.arena.trials for point in trial.points)}
        self._store.each(lambda key: (self.verdicts(key), self.probed(key)), keys)
        return self

    def by_question(self, *point_keys: str) -> QuestionScores:
        """Of the seeds of one point. A question that the base has not answered counts as unanswered."""
        seeds = list(map(self.verdicts, point_keys))
        base = self.verdicts(self.arena.base.key)
        by_benchmark = {}
        for benchmark in self.arena.benchmarks:
            own = np.stack([self._values(benchmark, seed[benchmark.name]) for seed in seeds])
            of_base = base[benchmark.name].values
            is_a_change = benchmark.kind.is_likelihood and benchmark.role != "target"
            by_benchmark[benchmark.name] = own - of_base if is_a_change else own + 0 * of_base
            items = [counts for seed in seeds if (counts := seed[benchmark.name].items) is not None]
            if len(items) == len(seeds):
                by_benchmark[items_of(benchmark.name)] = np.stack(items)
        return by_benchmark

    def _values(self, benchmark: PlannedBenchmark, verdicts: Verdicts) -> np.ndarray:
        """Where rewards go below 0, a reply with no answer counts as the worst answer of any point."""
        if verdicts.without_answer is None:
            return verdicts.values
        lowest, _ = self._range_of_rewards(benchmark)
        return np.where(verdicts.without_answer & (lowest < 0), lowest, verdicts.values)

    def _range_of_rewards(self, benchmark: PlannedBenchmark) -> tuple[float, float]:
        """Returns the lowest and the highest reward that any point's answer has got, with 0 between them."""
        if benchmark.name not in self._ranges:
            rewards = [0.0]
            for key in (self.arena.base.key, *self._checkpoints):
                verdicts = self.verdicts(key)[benchmark.name]
                if verdicts.without_answer is not None:
                    rewards += verdicts.values[verdicts.answered & ~verdicts.without_answer].tolist()
            self._ranges[benchmark.name] = min(rewards), max(rewards)
        return self._ranges[benchmark.name]

    def _spread(self, benchmark: PlannedBenchmark) -> float:
        """A reward has whatever range its author gave it, where other scores run from 0 to 100."""
        if not benchmark.kind.is_a_reward:
            return benchmark.spread
        lowest, highest = self._range_of_rewards(benchmark)
        return benchmark.spread * ((highest - lowest) / 100 or 1)

    def probabilities(self, *point_keys: str) -> QuestionScores:
        """Of the right answers, on the benchmarks that have them."""
        seeds = {
            x.name: [self.verdicts(key)[x.name].probabilities for key in point_keys] for x in self.arena.benchmarks
        }
        known = {name: [seed for seed in of_seeds if seed is not None] for name, of_seeds in seeds.items()}
        return {name: np.stack(of_seeds) for name, of_seeds in known.items() if len(of_seeds) == len(point_keys)}

    def terms(self, benchmarks: Sequence[PlannedBenchmark], part: Part = "every") -> list[Term]:
        """The unweighted mean over those of the benchmarks that have questions in that part."""
        terms = []
        for x in benchmarks:
            start, stop = {"every": (0, None), "selection": (0, x.selection), "rest": (x.selection, None)}[part]
            strata, groups = (np.array(places) if places else None for places in (x.strata, x.groups))
            whole = Term(x.name, np.array(x.weights), 1, self._spread(x), self._scales.get(x.name), strata, groups)
            terms.append(whole.between(start, stop))
        present = [term for term in terms if term.weights.any()]
        return [replace(term, share=1 / len(present)) for term in present]

    def graded_by_question(self, *point_keys: str) -> QuestionScores:
        """`by_question`, with NaN where the grader failed."""
        values = dict(self.by_question(*point_keys))
        for name in (benchmark.name for benchmark in self.arena.benchmarks):
            values[name] = np.where([self.verdicts(key)[name].ungraded for key in point_keys], nan, values[name])
        return values

    def answered(self, *point_keys: str) -> Rung:
        """How many of each benchmark's first questions have no gap."""
        values = self.by_question(*point_keys)
        gaps = {x.name: np.isnan(values[x.name]).any(0) for x in self.arena.benchmarks}
        return {name: int(np.append(is_gap, True).argmax()) for name, is_gap in gaps.items()}

    def has_answered(self, point_key: str, rung: Rung) -> bool:
        answered = self.answered(point_key)
        return all(answered[name] >= count for name, count in rung.items())

    def is_complete(self, point_key: str) -> bool:
        return not any(np.isnan(values).any() for values in self.by_question(point_key).values())

    def failure(self, *point_keys: str) -> str | None:
        verdicts = map(self.verdicts, (self.arena.base.key, *point_keys))
        return next(
            (
                of_benchmark.failure
                for of_point in verdicts
                for of_benchmark in of_point.values()
                if of_benchmark.failure
            ),
            None,
        )

    def score(self, *point_keys: str) -> PointResult:
        """From whatever shards there are. Several keys are the seeds of one point."""
        values = self.by_question(*point_keys)
        answered = np.concatenate([~np.isnan(values[x.name]).any(0) for x in self.arena.benchmarks])
        complete = bool(answered.all())
        target, general = (self._score_role(role, point_keys, values, complete) for role in ROLES)
        broken = 100 - self.level(point_keys, values, self.terms(self.arena.of_role("behaviour")))[0]
        return PointResult(target, general, broken, int(answered.sum()), complete, self.failure(*point_keys), values)

    def change(self, point_keys: Sequence[str], values: QuestionScores, terms: Sequence[Term]) -> Change:
        """From the base. Its own is exactly 0."""
        gap = difference(values, self.by_question(self.arena.base.key), terms)
        return Change(*[gap.value] * 3) if set(point_keys) == {self.arena.base.key} else Change.of(gap)

    def interval(self, point_key: str, benchmark: PlannedBenchmark) -> tuple[float, float]:
        """Returns the 95% interval of the point's own score on a benchmark that is graded in percent."""
        nothing = {benchmark.name: np.zeros((1, len(benchmark.weights)))}
        score = difference(self.by_question(point_key), nothing, self.terms([benchmark]))
        return score.low if benchmark.kind.is_a_reward else max(0.0, score.low), score.high

    def level(self, point_keys: Sequence[str], values: QuestionScores, terms: Sequence[Term]) -> tuple[float, Change]:
        """The score and its change. With questions unanswered, it is the base's whole score plus the change."""
        score = mean_of(values, terms)
        change = self.change(point_keys, values, terms)
        if np.isnan(score) or not any(np.isnan(values[term.name]).any() for term in terms):
            return score, change
        base = mean_of(self.by_question(self.arena.base.key), terms)
        estimate = float(np.clip(base + change.value, min(0, score), max(100, score)))
        moved = estimate - base
        return estimate, Change(moved, min(change.lo, moved), max(change.hi, moved))

    def _score_role(self, role: Role, point_keys: Sequence[str], values: QuestionScores, complete: bool) -> RoleScore:
        benchmarks = self.arena.of_role(role)
        every = self.terms(benchmarks)
        selection = self.terms(benchmarks, "selection")
        rest = self.terms(benchmarks, "rest") if complete else []
        value, delta = self.level(point_keys, values, every)
        if np.isnan(value):  # a mean of the other benchmarks would be another score
            return RoleScore()
        seeds = map(self.verdicts, point_keys)
        rates = np.mean([list(vars(seed[x.name].rates).values()) for seed in seeds for x in benchmarks], axis=0)
        return RoleScore(
            value=value,
            delta=delta,
            select=mean_of(values, selection),
            select_delta=self.change(point_keys, values, selection).value,
            rest=mean_of(values, rest),
            rest_delta=self.change(point_keys, values, rest),
            nats=self.nats(point_keys, benchmarks).value,
            rates=ReplyRates(*rates.tolist()),
        )


def mean_of(values: QuestionScores, terms: Sequence[Term]) -> float:
    return float(Standings([values], terms).scores[0])
