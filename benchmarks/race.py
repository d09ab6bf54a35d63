"""Races and full grids, simulated on real verdicts whose means are the truth.

`race_verdicts.npz` holds the verdicts of 40 points of `banking77.yaml`: two methods at twenty alphas. Delete it to
score them again, which takes an hour on two cores.
"""

import os
from pathlib import Path

import numpy as np

from arena_ray.analysis.contest import Entrant, Rules
from arena_ray.analysis.intervals import Term, difference
from arena_ray.analysis.race import looks_at, race

VERDICTS = Path(__file__).with_name("race_verdicts.npz")
TARGET, SHARD_SIZE, RUNS, TIED = "train_holdout", 64, 1000, 8
SIZES = {TARGET: 3080, "facts": 1000, "instructions": 1000, "puzzles": 1000}
"""Of the simulated benchmarks. The target's is that of Banking77's test set."""


def score_the_grid():
    from arena_ray import run_sweep
    from arena_ray.commands.storage import open_store
    from arena_ray.planning.plan import Plan
    from arena_ray.scoring.scorer import Scorer

    overrides = {"name": "banking77_grid", "eval.race": False, "eval.probe_prompts": 0, "eval.probabilities": False}
    overrides["variants.0.alpha"] = [step / 20 for step in range(1, 21)]
    run_sweep(Path(__file__).with_name("banking77.yaml"), overrides=overrides, data_dir=os.environ["DATA_DIR"])
    (arena,) = Plan.load(store := open_store(None), "banking77_grid").arenas
    answers = Scorer(store, arena).answers(arena.base.key, *(x.key for trial in arena.trials for x in trial.points))
    np.savez_compressed(VERDICTS, **{name: values.astype(np.uint8) for name, values in answers.items()})


def grids():
    """By benchmark, [the base and then the points, questions]. The tied are the closest eight of the better half."""
    if not VERDICTS.exists():
        score_the_grid()
    spread = {name: values.astype(float) for name, values in np.load(VERDICTS).items()}
    leading = 1 + np.argsort(-merits(spread)[1:], kind="stable")[:20]
    windows = [leading[start : start + TIED] for start in range(len(leading) - TIED + 1)]
    leaders = min(windows, key=lambda places: np.ptp(merits(spread)[places]))
    return {"spread": spread, "tied": {name: values[[0, *np.sort(leaders)]] for name, values in spread.items()}}


def role_means(verdicts):
    general = [values.mean(1) for name, values in verdicts.items() if name != TARGET]
    return verdicts[TARGET].mean(1), np.mean(general, axis=0)


def merits(verdicts):
    return sum(role_means(verdicts))


def terms(in_selection):
    """Of the target and of the general score, on one half of the questions."""
    halves = {name: 1.0 * ((np.arange(size) < size // 2) == in_selection) for name, size in SIZES.items()}
    general = [Term(name, half, 1 / (len(halves) - 1)) for name, half in halves.items() if name != TARGET]
    return [Term(TARGET, halves[TARGET])], general


def one_run(verdicts, generator):
    """With and without a race, on the same questions."""
    drawn = {name: x[:, generator.integers(x.shape[1], size=SIZES[name])] for name, x in verdicts.items()}
    base, *points = ({name: x[place, None] for name, x in drawn.items()} for place in range(len(drawn[TARGET])))
    truth, selections = merits(verdicts)[1:], {name: size // 2 for name, size in SIZES.items()}
    for mode, looks in (("race", looks_at(selections, SHARD_SIZE)), ("grid", [selections])):
        outcome = race(Rules(*terms(True)), looks, base, list(map(Entrant, points)))
        shards = [
            min(SIZES[x], -(-count // SHARD_SIZE) * SHARD_SIZE) for look in outcome.asked for x, count in look.items()
        ]
        found = {
            "holds_the_best": truth[outcome.survivors].max() == truth.max(),
            "contenders": len(outcome.survivors),
            "regret": truth.max() - truth[outcome.recommended],
            "share": (sum(shards) / sum(SIZES.values()) + 1) / (len(points) + 1) if mode == "race" else 1,
        }
        for role, of_role, means in zip(("target", "general"), terms(False), role_means(verdicts), strict=True):
            quoted = difference(points[outcome.recommended], base, of_role)
            found[f"{role}_covered"] = quoted.low <= means[1 + outcome.recommended] - means[0] <= quoted.high
            found[f"{role}_width"] = quoted.high - quoted.low
        yield mode, found


def simulate(verdicts, runs):
    """The mean of each figure, by mode."""
    generator = np.random.default_rng(0)
    found = [dict(one_run(verdicts, generator)) for _ in range(runs)]
    return {
        mode: {x: float(np.mean([run[mode][x] for run in found])) for x in figures}
        for mode, figures in found[0].items()
    }


def run(rounds):
    """Nothing is timed. `ratio` is the race's share of the spread grid's generations, the base's included."""
    found = {name: simulate(verdicts, RUNS) for name, verdicts in grids().items()}
    return {"race_share": {"ratio": found["spread"]["race"]["share"], **found}}
