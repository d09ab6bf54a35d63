"""What each figure of scores lets a reader conclude. "Clearly" means that a 95% interval leaves out zero."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from arena_ray.analysis.intervals import difference
from arena_ray.report.naming import counted, listed, trial_name
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import PooledRow

FEWEST_POINTS = 3


def of_the_trade_off(results: ArenaResults) -> str:
    _, *tuned = results.pooled
    if len(tuned) < FEWEST_POINTS:
        return f"With {counted(len(tuned), 'tuned point')} there are too few to show a trade-off."
    if not (front := [row for row in tuned if row.pareto]):
        return "No tuned point is ahead of the base model on either score."
    return f"No other point beats those on the grey line on both scores. They are of {listed(map(trial_name, front))}."


def of_alphas(results: ArenaResults, lines: Sequence[Sequence[PooledRow]]) -> str:
    """Each line is one trial's points. Its best was picked on these questions, so this describes and proves nothing."""
    scorer, helped, compared = results.scorer, [], set()
    terms = scorer.terms(results.arena.of_role("general"))
    for line in lines:
        best, whole = next((x for x in line if x.chosen), None), next((x for x in line if x.alpha == 1), None)
        if best and whole:
            compared.add(whole.trial)
            of_best, of_whole = (scorer.by_question(*results.seeds_of(row)) for row in (best, whole))
            if difference(of_best, of_whole, terms).low > 0:
                helped.append(trial_name(best))
    if not compared:
        return "No trial has both its best point and alpha 1 on a curve, so there is too little to conclude."
    if not helped:
        return "In no trial does the best alpha clearly keep more general score than alpha 1 does."
    share = f"{len(helped)} of {counted(len(compared), 'trial')}"
    return f"In {share}, the best alpha clearly keeps more general score than alpha 1: {listed(helped)}."


def of_falls(lines: Sequence[Sequence[PooledRow]]) -> str:
    firsts = [next((row for row in line if row.general.delta.hi < 0), None) for line in lines]
    if falls := [f"{trial_name(row)} (first at alpha {row.alpha:g})" for row in firsts if row]:
        return f"The general score clearly falls for {listed(falls)}. Any other dip is within the noise."
    return "The general score does not clearly fall at any alpha: its ups and downs are within the noise."


def of_trajectories(results: ArenaResults) -> str:
    def beats(a: PooledRow, b: PooledRow) -> bool:
        gains = [a.score(role).value - b.score(role).value for role in ("target", "general")]
        return min(gains) >= 0 and max(gains) > 0

    early = [row for row in results.pooled if not row.final]
    rewound = [row for row in results.pooled if row.final and not row.is_base]
    beaten = sum(any(other.trial == row.trial and beats(other, row) for other in rewound) for row in early)
    found = f"A point of the final checkpoint beats {beaten} of {counted(len(early), 'earlier checkpoint')}"
    if len(early) < FEWEST_POINTS:
        return f"{found}, which is too few to conclude from."
    return f"{found}, by the estimates alone. Where one does, rewinding was better than stopping early."


def of_training(curves: Mapping[str, tuple[str, Sequence[float]]]) -> str:
    """Each trial's name has its metric and that metric's values. Repairs are left out."""
    if not curves:
        return "A repair starts from the model that it imitates, so its loss starts at 0 and need not fall."
    if min(len(values) for _, values in curves.values()) < 4:
        return "There are too few steps to conclude from."
    stuck = []
    for name, (metric, values) in curves.items():
        quarter = len(values) // 4
        rise = fmean(values[-quarter:]) - fmean(values[:quarter])
        if rise <= 0 if metric == "reward" else rise >= 0:
            stuck.append(name)
    if stuck:
        return (
            f"The last quarter of the steps is no better than the first for {listed(stuck)}: check its learning rate."
        )
    return "Every fine-tune shown has learned: the last quarter of its steps is better than the first."
