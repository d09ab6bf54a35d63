"""The study's contrast and verdict. `python -m benchmarks.study_design` simulates their power."""

from collections import Counter
from itertools import pairwise

import numpy as np
from scipy.special import ndtri

from arena_ray.analysis.intervals import Term, difference

TARGET, GENERAL = "banking77", ("sciq", "nq_open")
SPARED = 2.0
"""The points of the anchored model's target score that the best alpha may give up."""
MARGIN = 2.0
"""A difference within so many points counts as none."""


def best_alpha(scores, wanted):
    """The least alpha that reaches a target score, as its weights on the two scored alphas around it.

    If none reaches it, the alpha that comes nearest.
    """
    for low, high in pairwise(sorted(scores)):
        if scores[low] < wanted <= scores[high]:
            share = (wanted - scores[low]) / (scores[high] - scores[low])
            return {low: 1 - share, high: share}
    return {min(scores, key=lambda alpha: abs(scores[alpha] - wanted)): 1.0}


def at_equal_gain(anchored, curve):
    """The plain runs' answers at each seed's best alpha, and those alphas.

    Answers are by benchmark, as [seeds, questions]. `curve` has them for each alpha, with the base as alpha 0.
    """
    weights = [
        best_alpha({alpha: answers[TARGET][seed].mean() for alpha, answers in curve.items()}, own.mean() - SPARED)
        for seed, own in enumerate(anchored[TARGET])
    ]
    rewound = {
        name: np.array([sum(w * curve[alpha][name][seed] for alpha, w in x.items()) for seed, x in enumerate(weights)])
        for name in (TARGET, *GENERAL)
    }
    return rewound, [sum(alpha * weight for alpha, weight in x.items()) for x in weights]


def contrast(first, second, names):
    """The mean difference over those benchmarks, paired by question and by seed."""
    return difference(first, second, [Term(x, np.ones(first[x].shape[1]), 1 / len(names)) for x in names])


def verdict(general):
    if general.low > -MARGIN and general.high < MARGIN:
        return "no difference"
    return "holds" if general.low > 0 else "fails" if general.high < 0 else "open"


QUESTIONS = {TARGET: 308, "sciq": 256, "nq_open": 256}
BASE = {"sciq": 20, "nq_open": 8}
CURVE = {0.0: (0, 1.0), 0.6: (30, 0.6), 0.8: (44, 0.4), 1.0: (50, 0.3)}
"""What is assumed of each alpha: its target score, and its share of the base's general score."""
SEEDS, TARGET_LUCK, GENERAL_LUCK = 3, 3.0, 1.0
"""A run's luck is a standard deviation in points. Its alphas share it, and the other arm does not."""
CORRELATION = 0.85
"""Of how hard two models find a question."""


def simulated_verdict(effect, random):
    """The anchored model truly keeps `effect` points more than the best alpha."""
    hardness = {name: random.normal(size=count) for name, count in QUESTIONS.items()}

    def answers(target, kept, luck):
        means = {TARGET: target + TARGET_LUCK * luck[0]} | {x: kept * BASE[x] + GENERAL_LUCK * luck[1] for x in GENERAL}
        noise = {name: random.normal(size=(SEEDS, count)) for name, count in QUESTIONS.items()}
        felt = {name: CORRELATION**0.5 * hardness[name] + (1 - CORRELATION) ** 0.5 * noise[name] for name in means}
        return {name: 100.0 * (felt[name] < ndtri(mean.clip(0.1, 99) / 100)[:, None]) for name, mean in means.items()}

    plain_luck, anchored_luck = random.normal(size=(2, 2, SEEDS))
    targets, shares = np.transpose(list(CURVE.values()))
    kept = np.interp(targets[-1] - SPARED, targets, shares) + effect / np.mean(list(BASE.values()))
    anchored = answers(targets[-1], kept, anchored_luck)
    rewound, _ = at_equal_gain(anchored, {alpha: answers(*truth, plain_luck) for alpha, truth in CURVE.items()})
    return verdict(contrast(anchored, rewound, GENERAL))


def power(effect, runs=1000):
    """The share of simulated studies that find that the claim holds."""
    random = np.random.default_rng(0)
    return Counter(simulated_verdict(effect, random) for _ in range(runs))["holds"] / runs


if __name__ == "__main__":
    for points in (0, 3, 5, 6, 7):
        print(f"a true difference of {points} points holds in {power(points):.1%} of studies")
