"""Which benchmarks cannot tell points apart, and so have no part in the choice."""

from collections.abc import Sequence

import numpy as np

from arena_ray.analysis.intervals import difference
from arena_ray.analysis.rules import Rung
from arena_ray.planning.plan import PlannedBenchmark, Point
from arena_ray.scoring.scorer import Scorer
from arena_ray.tasks.graders import OF_BARE_ANSWERS

NO_BETTER_THAN_CONSTANT = "the base does not clearly beat a constant reply"
CUT_OFF = "most replies were cut off at max_tokens"


def unfit_benchmarks(scorer: Scorer, tuned: Sequence[Point], rung: Rung) -> dict[str, str]:
    """By name, with the reason. Of the tuned points, only the questions of this rung are read."""
    reasons = {}
    for benchmark in scorer.arena.benchmarks:
        if _is_cut_off(scorer, benchmark, tuned, rung[benchmark.name]):
            reasons[benchmark.name] = CUT_OFF
        elif (constant := scorer.constant(benchmark)) is not None:
            base = scorer.by_question(scorer.arena.base.key)
            if difference(base, {benchmark.name: constant[None]}, scorer.terms([benchmark])).low <= 0:
                reasons[benchmark.name] = NO_BETTER_THAN_CONSTANT
    return reasons


def _is_cut_off(scorer: Scorer, benchmark: PlannedBenchmark, tuned: Sequence[Point], questions: int) -> bool:
    """Beside a base that is cut off, a shorter reply looks like a gain. But to give a bare answer is a task in itself.

    A target also says nothing if the models as they were trained are all cut off. Elsewhere that is a real loss.
    """

    def is_mostly_cut_off(point: Point, count: int | None = None) -> bool:
        return bool(np.mean(scorer.verdicts(point.key)[benchmark.name].cut_off[:count]) > 0.5)

    if benchmark.role != "target":
        return benchmark.role == "general" and is_mostly_cut_off(scorer.arena.base)
    if benchmark.grader not in OF_BARE_ANSWERS and is_mostly_cut_off(scorer.arena.base):
        return True
    largest = max((point.alpha or 0 for point in tuned), default=0)
    return bool(tuned) and all(is_mostly_cut_off(x, questions) for x in tuned if (x.alpha or 0) == largest)
