"""Anchors on Banking77, against the plain fine-tune at every alpha that keeps as much of its gain.

It takes about two hours on two cores. With ARENA_STORAGE set it resumes.
"""

import os
import tempfile

from arena_ray import load_results, run_sweep
from benchmarks import inputs

KEPT = 0.95
ANCHORS = {"lora": {"weight": [0.1, 0.5]}, "oft": {"weight": 1.0, "rows": 6}}
LESSONS = {"lora": 256, "oft": 768}
SWEEP = {
    "data": {"path": "support/banking77/train.csv", "holdout": 300},
    "general": [{"name": "ifeval", "limit": 64, "max_tokens": 96}, {"name": "nq_open", "limit": 64, "max_tokens": 16}],
    "methods": [
        {"name": "lora", "train": {"lr": 2e-3, "steps": 200}},
        {"name": "oft", "train": {"lr": 1e-3, "steps": 100}},
    ],
    "train": {"batch_size": 16},
    "eval": {"max_tokens": 24, "probe_prompts": 32, "probe_tokens": 24, "probabilities": False},
    "analysis": {"spectra": False},
}
PLAIN = SWEEP | {"name": "unanchored", "variants": [{"name": "interpolate", "alpha": [0.7, 0.8, 0.9, 1.0]}]}


def with_anchor(method):
    name = method["name"]
    train = method["train"] | {"anchor": ANCHORS[name]}
    return SWEEP | {
        "name": f"anchored_{name}",
        "methods": [method | {"train": train}],
        "lessons": {"count": LESSONS[name]},
    }


ANCHORED = {method["name"]: with_anchor(method) for method in SWEEP["methods"]}


def points(sweep, storage):
    """The rows of a stored sweep, each with its change on IFEval."""
    benchmarks = load_results(sweep, storage=storage, table="benchmarks").to_pylist()
    ifeval = {row["point"]: row for row in benchmarks if row["benchmark"] == "ifeval"}
    columns = ("score", "delta", "delta_lo", "delta_hi")
    return [
        row | {f"ifeval_{column}": ifeval[row["point"]][column] for column in columns}
        for row in load_results(sweep, storage=storage).to_pylist()
    ]


def against_rewinding(chosen, plain):
    """`plain` holds one checkpoint's rewound points. The rival is the least drifted of those that keep `KEPT`."""
    whole = next(row for row in plain if row["alpha"] == 1)
    enough = [row for row in plain if row["target_delta"] >= KEPT * whole["target_delta"]]
    rival = min(enough, key=lambda row: row["kl_general"])
    shown = ("alpha", "target", "target_rest", "kl_general", "kept_general")
    shown += tuple(column for column in chosen if column.startswith("ifeval"))
    rows = {"chosen": chosen, "plain": whole, "best_alpha": rival}
    return {name: {column: row[column] for column in shown} for name, row in rows.items()} | {
        "share_of_gain": chosen["target_delta"] / whole["target_delta"],
        "share_of_gain_on_the_other_half": chosen["target_rest_delta"] / whole["target_rest_delta"],
        "share_of_kl": chosen["kl_general"] / rival["kl_general"],
    }


def run(rounds):
    """The weight is the largest that keeps `KEPT` of the gain on the selection half, or else the smallest."""
    with tempfile.TemporaryDirectory() as scratch:
        storage, results = os.environ.get("ARENA_STORAGE", scratch), {}
        for sweep in (*ANCHORED.values(), PLAIN):
            run_sweep(sweep, storage=storage, data_dir=inputs.LOCATIONS.data_dir)
        for method in ("lora", "oft"):
            plain, anchored = (
                [row for row in points(sweep["name"], storage) if row["method"] == method]
                for sweep in (PLAIN, ANCHORED[method])
            )
            gain = next(row for row in plain if row["alpha"] == 1)["target_select_delta"]
            enough = [row for row in anchored if row["target_select_delta"] >= KEPT * gain]
            chosen = enough[-1] if enough else anchored[0]
            results[method] = {"trial": chosen["trial_label"], **against_rewinding(chosen, plain)}
        return {"anchor_vs_rewinding": results}
