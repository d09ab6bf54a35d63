"""Finer measures, which stand beside accuracy: the right answer's probability, and the drift on general prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import nan
from typing import Annotated

import numpy as np

from arena_ray.analysis.intervals import QuestionScores, Term, difference
from arena_ray.planning.plan import PlannedBenchmark
from arena_ray.scoring.scorer import Change, Scorer

KL, KEPT = "KL on general prompts", "next tokens kept"


@dataclass(frozen=True)
class Drift:
    """How far a point's predictions on general prompts are from the base's."""

    kl_general_lo: Annotated[float, "The lower end of the 95% interval of `kl_general`"] = nan
    kl_general_hi: Annotated[float, "The upper end of the 95% interval of `kl_general`"] = nan
    kept_general: Annotated[
        float, "On general prompts, how often its likeliest next token is the base's, in percent"
    ] = nan
    kept_general_lo: Annotated[float, "The lower end of the 95% interval of `kept_general`"] = nan
    kept_general_hi: Annotated[float, "The upper end of the 95% interval of `kept_general`"] = nan


@dataclass(frozen=True)
class Probability:
    """The mean probability of the right answer, and its change from the base."""

    value: Annotated[float, "For labels and options, the mean probability of the right answer, in percent"] = nan
    lo: Annotated[float, "The lower end of that probability's 95% interval"] = nan
    hi: Annotated[float, "The upper end of that probability's 95% interval"] = nan
    delta: Change = Change()


def general_prompts(scorer: Scorer, point_keys: Sequence[str]) -> tuple[QuestionScores, list[Term]] | None:
    """`KL` and `KEPT` for each prompt of the probe, which counts by the length of the base's reply."""
    seeds = [by_prompt for key in point_keys if (by_prompt := scorer.probed(key).by_prompt.get("general"))]
    if len(seeds) < len(point_keys):
        return None
    weights = np.array(seeds[0].tokens, dtype=float)
    values = {KL: np.array([seed.kl for seed in seeds]), KEPT: np.array([seed.kept for seed in seeds])}
    return values, [Term(KL, weights, spread=0), Term(KEPT, weights, spread=100 / weights.mean())]


def _level(values: QuestionScores, term: Term, most: float) -> tuple[float, float, float]:
    mean = difference(values, {term.name: np.zeros((1, len(term.weights)))}, [term])
    return mean.value, float(np.clip(mean.low, 0, most)), float(np.clip(mean.high, 0, most))


def drift_of(scorer: Scorer, point_keys: Sequence[str]) -> Drift:
    if (probed := general_prompts(scorer, point_keys)) is None:
        return Drift()
    values, (kl, kept) = probed
    return Drift(*_level(values, kl, np.inf)[1:], *_level(values, kept, 100))


def probability_term(benchmark: PlannedBenchmark) -> Term:
    return Term(
        benchmark.name,
        np.array(benchmark.weights),
        spread=0,
        groups=np.array(benchmark.groups) if benchmark.groups else None,
    )


def probability_of(scorer: Scorer, point_key: str, benchmark: PlannedBenchmark) -> Probability:
    own = scorer.probabilities(point_key)
    base = scorer.probabilities(scorer.arena.base.key)
    term = probability_term(benchmark)
    if benchmark.name not in own:
        return Probability()
    return Probability(
        *_level(own, term, 100), Change.of(difference(own, base, [term])) if benchmark.name in base else Change()
    )
