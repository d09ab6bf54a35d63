"""`alpha: auto`: bisect towards the alpha at which the gain starts to fall, for as long as there is a loss to save."""

from collections.abc import Collection

from arena_ray.analysis.contest import NEAR_BEST
from arena_ray.lab.schedule import BISECTIONS
from arena_ray.planning.plan import Plan
from arena_ray.scoring.decision import contest_of, decide, rungs_of
from arena_ray.scoring.scorer import Scorer


def next_alpha(scorer: Scorer, plan: Plan, experiments: Collection[str]) -> float | None:
    """Returns the next alpha for whichever of the experiments gains most, from the race's first rung."""
    decision = decide(scorer, plan)
    firsts = [seeds[0] for seeds in decision.entrants]
    whole_updates = [
        place
        for place, (trial, point) in enumerate(firsts)
        if point.alpha == 1 and trial.experiment in experiments and not trial.is_repair
    ]
    if not whole_updates or decision.lacks_target or decision.rules.only_task:
        return None
    points = [[point for _, point in seeds] for seeds in decision.entrants]
    contest = contest_of(scorer, decision.rules, rungs_of(plan, scorer.arena)[0], points)
    top = contest.gains_most(whole_updates)
    if contest.gains[top] <= 0:
        return None
    experiment = firsts[top][0].experiment
    by_alpha = {point.alpha: place for place, (trial, point) in enumerate(firsts) if trial.experiment == experiment}
    barred = decision.outcome.barred
    weak, strong = 0.0, 1.0
    for _ in range(BISECTIONS):
        if not (by_alpha[strong] in barred or contest.clearly_loses()[by_alpha[strong]]):
            return None
        middle = (weak + strong) / 2
        if middle not in by_alpha:
            return middle
        if by_alpha[middle] in barred or contest.gains[by_alpha[middle]] >= NEAR_BEST * contest.gains[top]:
            strong = middle
        else:
            weak = middle
    return None
