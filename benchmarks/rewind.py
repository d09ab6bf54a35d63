"""`arena-ray rewind` on adapters that stock peft over-trained, against scoring every candidate in full."""

import subprocess
import sys
import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM

from arena_ray import load_results
from arena_ray.commands import rewind, sweep
from arena_ray.planning.plan import Plan
from arena_ray.scoring.results import collect
from arena_ray.store.files import Store
from arena_ray.tasks.task import DataSettings
from benchmarks import stock
from benchmarks.orchestration import PROGRAM

RATES, STEPS = {"lora": 3e-3, "oft": 6e-4}, 24
TARGET, GENERAL = "word_problems", "facts,instructions,puzzles"


def generations(name, storage):
    """The questions put to each candidate of a stored sweep."""
    store, counts = Store(storage), {}
    (results,) = collect(store, Plan.load(store, name))
    for row in results.benchmarks:
        if row.labels.algorithm != "base":
            counts[row.point] = counts.get(row.point, 0) + row.questions
    return counts


def compare(adapter, folder):
    out, storage = folder / "rewound", str(folder / "store")
    options = ["--target", TARGET, "--general", GENERAL, "--out", out, "--storage", storage]
    subprocess.run([PROGRAM, "rewind", adapter, *options], check=True, stdout=sys.stderr)
    _, loading = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(loading.values()), loading
    (final,) = Store(storage).names("sweeps")
    spent = generations(final, storage)
    grid = rewind.describe(adapter, None, [TARGET], [GENERAL], 5, None, ["name=grid", "eval.race=false"], None)
    sweep.run(grid, Store(storage))
    picked, full = (load_results(name, storage=storage).to_pylist() for name in (final, "grid"))
    points = {
        "checkpoint": next(row for row in full if row["alpha"] == 1),
        "rewound": next(row for row in picked if row["recommended"]),
        "best_of_grid": next(row for row in full if row["recommended"]),
    }
    columns = ("point_label", "target_delta", "general_delta", "target_select_delta", "general_select_delta")
    return {name: {column: row[column] for column in columns} for name, row in points.items()} | {
        "share_of_generations": sum(spent.values()) / sum(generations("grid", storage).values())
    }


def run(rounds):
    """Nothing is timed, so each is run once."""
    results = {}
    for method in RATES:
        with tempfile.TemporaryDirectory() as folder:
            stock.train(method, DataSettings(name=TARGET), adapter := f"{folder}/adapter", STEPS, RATES[method])
            results[method] = compare(adapter, Path(folder))
    return {"rewind_vs_grid": results}
