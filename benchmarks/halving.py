"""Successive halving over LoRA and OFT at four rates each, against training all eight to the end.

Both are scored on 200 rows that are in neither's file. It needs DATA_DIR, and takes about 40 minutes on two cores.
With ARENA_STORAGE set it resumes.
"""

import json
import os
import random
import tempfile
from pathlib import Path

from arena_ray import load_results, run_sweep
from arena_ray.config.loading import load_config
from arena_ray.lab.pricing import price
from arena_ray.lab.schedule import Deadline, Schedule
from arena_ray.planning.checks import checked_cells
from arena_ray.planning.finder import Finder
from arena_ray.planning.inputs import read_inputs
from arena_ray.store.files import Store
from arena_ray.work.generate import ShardWork
from benchmarks import inputs

RATES = {"lora": [2e-4, 7e-4, 2e-3, 6e-3], "oft": [9e-5, 3e-4, 8e-4, 2e-3]}
"""Those that `lr: auto` tries on this model."""
METHODS = [{"name": "lora", "dropout": 0}, {"name": "oft"}]


def write_files(folder):
    """Returns a file of 1,000 tickets with 20 intents, and one of 200 others."""
    tickets = inputs.tickets(every=4)
    random.Random(0).shuffle(tickets)
    parts = {"labels": tickets[:1000], "labels_test": tickets[1000:1200]}
    return [
        inputs.write_csv(Path(folder, f"{name}.csv"), ("customer_message", "queue"), x) for name, x in parts.items()
    ]


def flops(sweep, scoring=True):
    """Returns the FLOP of a whole sweep by its own reckoning."""
    finder = Finder(load_config(sweep, "cpu"))
    with tempfile.TemporaryDirectory() as empty:
        store = Store(empty)
        schedule = Schedule(alphas=0)
        lab = price(read_inputs(finder, checked_cells(finder), store), store, Deadline(schedule))
    costs = [cost for piece, cost in lab.asked.values() if scoring or not isinstance(piece, ShardWork)]
    return sum(cost.pass_flops + cost.decoding_flops for cost in costs)


def test_scores(sweep, storage):
    """Returns each trial's score on the unseen rows, by its method and rate."""
    rows = run_sweep(sweep, storage=storage).to_pylist()[1:]
    benchmarks = load_results(sweep["name"], storage=storage, table="benchmarks").to_pylist()
    scores = {row["point"]: row["score"] for row in benchmarks if row["benchmark"] == "test"}
    return {f"{row['method']} {json.loads(row['params'])['lr']:g}": scores[row["point"]] for row in rows}


def run(rounds):
    with tempfile.TemporaryDirectory() as scratch:
        storage = os.environ.get("ARENA_STORAGE", scratch)
        data, test = write_files(storage)
        common = {
            "data": {"path": data, "holdout": "auto"},
            "target": [{"path": test, "name": "test"}],
            "general": [{"name": "facts", "limit": 2}],
            "train": {"steps": 128, "schedule": "wsd", "warmup": 4},
            "variants": ["interpolate"],
            "eval": {"everyday": False, "race": False, "rivals": False, "probe_prompts": 0},
        }
        halving = common | {"name": "halving", "methods": METHODS, "halving": True}
        grid = common | {"name": "grid", "methods": [x | {"train": {"lr": RATES[x["name"]]}} for x in METHODS]}
        figures = {"picked": test_scores(halving, storage), "grid": test_scores(grid, storage)}
        figures["share_of_flop"] = flops(halving) / flops(grid)
        figures["share_of_flop_without_scoring"] = flops(halving, scoring=False) / flops(grid, scoring=False)
    return {"halving": figures}
