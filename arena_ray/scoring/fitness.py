"""Which benchmarks cannot tell points apart, and so have no part in the choice."""

from collections.abc import Sequence

import numpy as np

from arena_ray.analysis.intervals import difference
from arena_ray.analysis.rules import Rung
from arena_ray.planning.plan import PlannedBenchmark, Point
from arena_ray.scoring.scorer import Scorer

NO_BETTER_THAN_CONSTANT = "the base does not clearly beat a constant reply"
CUT_OFF = "most replies were cut off at max_tokens"


def unfit_benchmarks(scorer: Scorer, tuned: Sequence[Point], rung: Rung) -> dict[str, str]:
    """By name, with the reason. Of the tuned points, only the questions of this rung are read.

    A target is judged on the models as they were trained, and a general benchmark on the base: there, a tuned model
    that no longer stops has a real loss.
    """
    largest = max((point.alpha or 0 for point in tuned), default=0)
    base = scorer.arena.base
    reasons = {}
    trained = [point for point in tuned if (point.alpha or 0) == largest]
    if trained:
        for benchmark in scorer.arena.of_role("target"):
            if all(is_mostly_cut_off(scorer, benchmark, point, rung[benchmark.name]) for point in trained):
                reasons[benchmark.name] = CUT_OFF
    for benchmark in scorer.arena.benchmarks:
        if benchmark.role == "general" and is_mostly_cut_off(scorer, benchmark, base):
            reasons[benchmark.name] = CUT_OFF
        elif benchmark.role != "target" and (constant := scorer.constant(benchmark)):
            lead = difference(scorer.by_question(base.key), constant, scorer.terms([benchmark]))
            if lead.low <= 0:
                reasons[benchmark.name] = NO_BETTER_THAN_CONSTANT
    return reasons


def is_mostly_cut_off(scorer: Scorer, benchmark: PlannedBenchmark, point: Point, questions: int | None = None) -> bool:
    return bool(np.mean(scorer.verdicts(point.key)[benchmark.name].cut_off[:questions]) > 0.5)
