"""Successive halving over LoRA and OFT at four rates each, against training all eight to the end.

Both are scored on 200 rows that are in neither's file. It needs DATA_DIR, and takes about 40 minutes on two cores.
With ARENA_STORAGE set it resumes.
"""

import json
import os
import tempfile

from arena_ray import load_results, run_sweep
from benchmarks.automatic import flops, write_files

RATES = {"lora": [2e-4, 7e-4, 2e-3, 6e-3], "oft": [9e-5, 3e-4, 8e-4, 2e-3]}
"""Those that `lr: auto` tries on this model."""
METHODS = [{"name": "lora", "dropout": 0}, {"name": "oft"}]


def test_scores(sweep, storage):
    """Returns each trial's score on the unseen rows, by its method and rate."""
    rows = run_sweep(sweep, storage=storage).to_pylist()[1:]
    benchmarks = load_results(sweep["name"], storage=storage, table="benchmarks").to_pylist()
    scores = {row["point"]: row["score"] for row in benchmarks if row["benchmark"] == "test"}
    return {f"{row['method']} {json.loads(row['params'])['lr']:g}": scores[row["point"]] for row in rows}


def run(rounds):
    with tempfile.TemporaryDirectory() as scratch:
        storage = os.environ.get("ARENA_STORAGE", scratch)
        data, test = write_files("labels", storage)
        common = {
            "data": {"path": data, "holdout": "auto"},
            "target": [{"path": test, "name": "test"}],
            "general": [{"name": "facts", "limit": 2}],
            "train": {"steps": 128, "schedule": "wsd", "warmup": 4},
            "variants": ["interpolate"],
            "unanchored_run": False,
            "eval": {"everyday": False, "race": False, "probe_prompts": 0},
        }
        halving = common | {"name": "halving", "methods": METHODS, "halving": True}
        grid = common | {"name": "grid", "methods": [x | {"train": {"lr": RATES[x["name"]]}} for x in METHODS]}
        figures = {"picked": test_scores(halving, storage), "grid": test_scores(grid, storage)}
        figures["share_of_flop"] = flops(halving) / flops(grid)
        figures["share_of_flop_without_scoring"] = flops(halving, scoring=False) / flops(grid, scoring=False)
    return {"halving": figures}
