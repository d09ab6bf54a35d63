"""The study in `docs/study.md`. It needs DATA_DIR, and with ARENA_STORAGE set it resumes."""

import os
import tempfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from arena_ray import run_sweep
from arena_ray.planning.plan import Plan
from arena_ray.scoring.scorer import Scorer
from arena_ray.store.files import Store
from benchmarks.inputs import LOCATIONS
from benchmarks.study_design import GENERAL, TARGET, at_equal_gain, contrast, verdict

PICTURE = Path(__file__).parents[1] / "docs/study.png"
LARGER = {"name": "study-360m", "model": "HuggingFaceTB/SmolLM2-360M-Instruct", "seed": 0}
GREY, ORANGE, BLUE = "#444444", "#D55E00", "#0072B2"


def measured(storage, overrides):
    rows = run_sweep("study", overrides=overrides, storage=storage, data_dir=LOCATIONS.data_dir).to_pylist()
    assert all(row["status"] == "ok" for row in rows)
    store, seeds = Store(storage), {}
    scorer = Scorer(store, *Plan.load(store, overrides["name"]).arenas)
    base, *tuned = rows
    for row in sorted(tuned, key=lambda row: (row["alpha"], row["seed"])):
        seeds.setdefault("anchored" if row["anchor"] == "kl" else row["alpha"], []).append(row)
    seeds = {0.0: [base] * len(seeds["anchored"])} | seeds
    answers = {point: scorer.by_question(*(row["point"] for row in own)) for point, own in seeds.items()}
    points = {point: described(answers[point], own) for point, own in seeds.items()}
    anchored = answers.pop("anchored")
    rewound, alphas = at_equal_gain(anchored, answers)
    scores = {"general": GENERAL, "target": [TARGET]} | {name: [name] for name in GENERAL}
    differences = {score: contrast(anchored, rewound, names) for score, names in scores.items()}
    found = {"points": points, "best_alphas": alphas, "differences": {x: asdict(d) for x, d in differences.items()}}
    return found, verdict(differences["general"])


def described(answers, rows):
    """As means over the seeds."""
    columns = {name: np.mean([row[name] for row in rows]) for name in ("general", "general_truncated", "broken")}
    return {name: float(answers[name].mean()) for name in (TARGET, *GENERAL)} | columns


def draw(points):
    figure = Figure((7, 3.6), layout="constrained")
    axes, places = figure.subplots(), {point: (x["general"], x[TARGET]) for point, x in points.items()}
    anchored = places.pop("anchored")
    axes.plot(*zip(*places.values(), strict=True), "o-", color=ORANGE)
    axes.plot(*places[0.0], "o", color=GREY, markersize=9)
    axes.plot(*anchored, "*", color=BLUE, markersize=16)
    names = {0.0: "the base model", 1.0: "plain LoRA"}
    for alpha, place in places.items():
        text, offset = names.get(alpha, f"{alpha:.0%} of its update"), (9, 5 if alpha == 1 else -3)
        axes.annotate(text, place, offset, textcoords="offset points", color=ORANGE if alpha else GREY)
    axes.annotate("LoRA with an anchor", anchored, (12, -3), textcoords="offset points", color=BLUE)
    axes.margins(x=0.3, y=0.12)
    axes.set(xlabel="general score: SciQ and NQ-open (%)", ylabel="task score: Banking77 (%)", xlim=(0, None))
    axes.set_title("Up gains more. Right forgets less.")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PICTURE, dpi=130)


def run(rounds):
    with tempfile.TemporaryDirectory() as scratch:
        storage = os.environ.get("ARENA_STORAGE", scratch)
        small, outcome = measured(storage, {"name": "study"})
        draw(small["points"])
        larger, _ = measured(storage, LARGER)
    return {"study": {"verdict": outcome, "135M": small, "360M": larger}}
