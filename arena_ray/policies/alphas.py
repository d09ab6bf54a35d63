"""`alpha: auto`: bisect towards the alpha at which the gain starts to fall, for as long as there is a loss to save."""

from collections.abc import Collection

from arena_ray.analysis.contest import NEAR_BEST
from arena_ray.planning.plan import Plan
from arena_ray.scoring.decision import contest_of, decide, rungs_of
from arena_ray.scoring.scorer import Scorer

BISECTIONS = 3


def next_alpha(scorer: Scorer, plan: Plan, experiments: Collection[str]) -> float | None:
    """For the one of these that gains most. It reads the race's first rung, and whom the race has barred."""
    decision, rung = decide(scorer, plan), rungs_of(plan, scorer.arena)[0]
    firsts = [seeds[0] for seeds in decision.entrants]
    whole = [
        place
        for place, (trial, x) in enumerate(firsts)
        if x.alpha == 1 and trial.experiment in experiments and not trial.is_repair
    ]
    if not whole or decision.lacks_target or decision.rules.only_task:
        return None
    contest = contest_of(scorer, decision.rules, rung, [[point for _, point in seeds] for seeds in decision.entrants])
    top = contest.gains_most(whole)
    line = {x.alpha: place for place, (trial, x) in enumerate(firsts) if trial.experiment == firsts[top][0].experiment}
    weak, strong = 0.0, 1.0
    for _ in range(BISECTIONS if contest.gains[top] > 0 else 0):
        if not (line[strong] in decision.outcome.barred or contest.clearly_loses()[line[strong]]):
            return None
        if (middle := (weak + strong) / 2) not in line:
            return middle
        keeps_the_gain = contest.gains[line[middle]] >= NEAR_BEST * contest.gains[top]
        weak, strong = (weak, middle) if keeps_the_gain or line[middle] in decision.outcome.barred else (middle, strong)
    return None
