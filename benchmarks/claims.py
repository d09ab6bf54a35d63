"""The study's three claims, as contrasts. Every alpha is chosen on the target's selection half alone."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from arena_ray.analysis.intervals import difference
from arena_ray.scoring.scorer import mean_of

GENERAL_MARGIN, TARGET_MARGIN = 2.0, 5.0
"""In percentage points. A difference within its margin counts as none."""
SPARED = 2.0
"""The target points that the best alpha may give up."""


def mixed(models, shares=None):
    """A weighted mean of models' answers, seed by seed and question by question."""
    return {name: np.average([model[name] for model in models], axis=0, weights=shares) for name in models[0]}


@dataclass(frozen=True)
class Curve:
    by_alpha: dict
    """Each alpha's answers, in rising order."""

    def at_score(self, score, terms):
        """The least alpha that reaches a target score, and its answers, read off the line between two that were scored.

        A score beyond either end of the curve gives that end.
        """
        scores = {alpha: mean_of(answers, terms) for alpha, answers in self.by_alpha.items()}
        if score <= scores[least := min(scores)]:
            return least, self.by_alpha[least]
        for low, high in pairwise(scores):
            if scores[high] >= score:
                share = (score - scores[low]) / (scores[high] - scores[low])
                return low + share * (high - low), mixed([self.by_alpha[low], self.by_alpha[high]], [1 - share, share])
        return self.whole

    @property
    def whole(self):
        return 1.0, self.by_alpha[1.0]


def verdict(target, general):
    """The claim is that the first side keeps more general score, and is no worse on the target."""
    if general.low > -GENERAL_MARGIN and general.high < GENERAL_MARGIN:
        return "no difference"
    if general.high < 0 or target.high < -TARGET_MARGIN:
        return "fails"
    return "holds" if general.low > 0 and target.low > -TARGET_MARGIN else "open"


def contrasts(scorer, curves):
    """A table's rows. A claim's verdict is on both methods together; each method's own row only describes."""
    targets, generals = (scorer.arena.of_role(role) for role in ("target", "general"))
    selection, rest = scorer.terms(targets, "selection"), scorer.terms(targets, "rest")
    plain = {method: curve for (method, anchor), curve in curves.items() if anchor == "none"}
    floors = {method: mean_of(curve.whole[1], selection) - SPARED for method, curve in plain.items()}

    def row(claim, of, pairs, benchmarks=generals, decides=False):
        first, second = (mixed([answers for _, answers in side]) for side in zip(*pairs, strict=True))
        target, general = (difference(first, second, terms) for terms in (rest, scorer.terms(benchmarks)))
        cells = [cell for x in (target, general) for cell in (f"{x.value:+z.1f}", f"[{x.low:+z.1f}, {x.high:+z.1f}]")]
        alphas = "; ".join(f"{a:.2f} against {b:.2f}" for (a, _), (b, _) in pairs)
        return [claim, of, alphas, *cells, verdict(target, general) if decides else ""]

    def best_alpha_against_anchor(method):
        anchored = curves[method, "kl"].whole
        return anchored, plain[method].at_score(min(floors[method], mean_of(anchored[1], selection)), selection)

    level = min(floors.values())
    claims = {
        "SFT overshoots": {x: (curve.at_score(floors[x], selection), curve.whole) for x, curve in plain.items()},
        "OFT forgets less than LoRA": {"": tuple(plain[x].at_score(level, selection) for x in ("oft", "lora"))},
        "An anchor keeps more than the best alpha": {x: best_alpha_against_anchor(x) for x in plain},
    }
    for claim, pairs in claims.items():
        yield row(claim, "all", list(pairs.values()), decides=True)
        yield from (row(claim, method, [pair]) for method, pair in pairs.items() if method)
        yield from (row(claim, benchmark.name, list(pairs.values()), [benchmark]) for benchmark in generals)
