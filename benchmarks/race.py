"""The recommendation, simulated on questions whose true scores are known.

A question has an ease, and a point gets it right if that is within its true score. On a few questions each point has
an ease of its own, so that points disagree both ways, about as often as real ones do.
"""

import numpy as np

from arena_ray.analysis.contest import Entrant
from arena_ray.analysis.intervals import Term, difference
from arena_ray.analysis.race import race, rungs_up_to
from arena_ray.analysis.rules import CHURN, Limit, Rules, resolves

RUNS, SHARD_SIZE = 1000, 32
ALPHAS = np.arange(1, 11) / 10
BASE = {"target": 30, "facts": 70, "instructions": 45, "puzzles": 40}
GENERAL = list(BASE)[1:]
SIZES = {"target": 300, "facts": 450, "instructions": 480, "puzzles": 244}
"""About those of a default holdout and of the whole built-in suite."""


def draw(generator, changes, sizes=SIZES):
    """The base, and an entrant for each row of `changes`, which gives each benchmark's true changes."""
    answers = {}
    for name, size in sizes.items():
        true = (BASE[name] + np.concatenate([[0], changes[name]]))[:, None] / 100
        shared, own, strays = generator.random(size), *generator.random((2, len(true), size))
        answers[name] = 100.0 * (np.where(strays < CHURN, own, shared) < true)
    base, *points = ({name: values[[place]] for name, values in answers.items()} for place in range(len(true)))
    alphas = np.resize(ALPHAS, len(points))
    entrants = [Entrant(x, sizes, alphas[place], place // len(ALPHAS)) for place, x in enumerate(points)]
    return Entrant(base, sizes), entrants


def terms(names, sizes=SIZES):
    return [Term(name, np.ones(sizes[name])) for name in names]


def decide(base, entrants, max_drop=None, races=True):
    sizes = base.answered
    limits = [] if max_drop is None else [Limit(terms(GENERAL, sizes), max_drop)]
    rules, halves = (
        Rules(terms(["target"], sizes), terms(GENERAL, sizes), (), limits),
        {x: sizes[x] // 2 for x in sizes},
    )
    return race(rules, rungs_up_to(halves, SHARD_SIZE) if races else [halves], base, entrants)


def curve(generator, gain, loss):
    """True changes along the alphas: the gain levels off, and each benchmark's loss grows at its own pace."""
    shares, bend = generator.dirichlet([4] * len(GENERAL)) * len(GENERAL), generator.uniform(1, 3)
    losses = {name: -loss * share * ALPHAS**bend for name, share in zip(GENERAL, shares, strict=True)}
    return {"target": gain * (1 - (1 - ALPHAS) ** 2)} | losses


def without_a_gain(runs):
    """The share of runs that recommend one of twenty points that all equal the base."""
    generator, changes = np.random.default_rng(0), dict.fromkeys(BASE, np.zeros(20))
    return float(np.mean([decide(*draw(generator, changes)).recommended is not None for _ in range(runs)]))


def under_a_limit(runs, sizes=SIZES):
    """At the tightest limit that these questions are said to hold, on curves that lose up to six times as much."""
    limit = next(x / 10 for x in range(1, 1000) if resolves(terms(GENERAL, sizes), x / 10))
    generator, exceeds, is_exported = np.random.default_rng(0), [], []
    for _ in range(runs):
        changes = curve(generator, 50, limit * generator.uniform(0.5, 6))
        drops = -np.mean([changes[name] for name in GENERAL], axis=0)
        recommended = decide(*draw(generator, changes, sizes), limit).recommended
        if recommended is not None:
            exceeds.append(drops[recommended] > limit)
        if (drops <= limit / 2).any():
            is_exported.append(recommended is not None)
    lone = {"target": [50.0]} | {name: [-limit / 2] for name in GENERAL}
    alone = [decide(*draw(generator, lone, sizes), limit).recommended is not None for _ in range(runs)]
    figures = {"exceed_it": exceeds, "exported": is_exported, "exported_alone_at_half": alone}
    return {"limit": limit} | {name: float(np.mean(values)) for name, values in figures.items()}


def raced_and_full(runs):
    """Four trials of ten alphas, from gentle to ruinous, on ten times the questions."""
    generator, sizes = np.random.default_rng(0), {name: 10 * size for name, size in SIZES.items()}
    curves = [curve(generator, gain, loss) for gain, loss in ((20, 1), (48, 5), (50, 12), (55, 25))]
    changes = {name: np.concatenate([one[name] for one in curves]) for name in BASE}
    (test_half,), found = [x.between(sizes["target"] // 2) for x in terms(["target"], sizes)], []
    for _ in range(runs):
        base, entrants = draw(generator, changes, sizes)
        raced, full = (decide(base, entrants, races=races) for races in (True, False))
        quoted = difference(entrants[raced.recommended].by_question, base.by_question, [test_half])
        share = sum(sum(rung.values()) for rung in raced.asked) / (len(entrants) * sum(sizes.values()))
        covers = quoted.low <= changes["target"][raced.recommended] <= quoted.high
        found.append((share, raced.recommended == full.recommended, covers))
    return dict(zip(("ratio", "same_pick", "gain_covered"), np.mean(found, axis=0).tolist(), strict=True))


def run(rounds):
    """Nothing is timed. `ratio` is the share of a full grid's replies that a race asks for."""
    rule = {"recommends_without_a_gain": without_a_gain(RUNS), "max_drop": under_a_limit(RUNS)}
    return {"race_share": raced_and_full(RUNS // 5), "recommendation": rule}
