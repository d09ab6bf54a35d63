"""What a LoRA on the upper half of the layers saves in time, and what it costs in gain.

Each side trains for the same steps with no anchor, and is scored on rows that are not in its file. The upper half also
gets a higher rate, since it has half as many weights to move. It needs DATA_DIR, and takes about 12 minutes.
"""

import json
import tempfile
from pathlib import Path

from arena_ray import run_sweep
from arena_ray.checkpoints.checkpoint import MANIFEST
from arena_ray.models.allocator import keep_freed_memory
from arena_ray.models.layout import ModelLayout
from arena_ray.models.source import read_json
from benchmarks import inputs, user_tasks
from benchmarks.model import long_replies

ROWS, STEPS, TEST_ROWS = 500, 64, 100
RATE = 2e-3


def upper_modules():
    layout = ModelLayout.of_config(read_json(Path(inputs.folder(), "config.json")))
    return [linear.name for linear in layout.linears[len(layout.linears) // 2 :]]


def pairs_of_the_tasks():
    """Yields each task's name, with its training pairs and its test pairs."""
    yield "labels", inputs.tickets(every=4), inputs.tickets(every=4, split="test")[: 2 * TEST_ROWS]
    restaurants = long_replies()
    yield "long_replies", restaurants.pool, restaurants.test
    sql = user_tasks.sql()
    pool, test = ([(row["question"], row["sql"]) for row in rows] for rows in (sql.rows, sql.test_rows))
    yield "sql", pool, test[:TEST_ROWS]


def scores(name, pool, test, storage):
    """Returns each trial's score and its seconds of training."""
    lora = {"name": "lora", "dropout": 0}
    upper = lora | {"target_modules": upper_modules()}
    header = "prompt", "response"
    sweep = {
        "name": name,
        "data": inputs.write_csv(storage / f"{name}.csv", header, pool[:ROWS]),
        "target": [{"path": inputs.write_csv(storage / f"{name}_test.csv", header, test)}],
        "general": [{"name": "facts", "limit": 2}],
        "methods": [lora | {"train": {"lr": RATE}}, upper | {"train": {"lr": [RATE, 2 * RATE]}}],
        "train": {"steps": STEPS, "anchor": "none", "schedule": "wsd", "warmup": 4},
        "variants": ["interpolate"],
        "eval": {"everyday": False, "race": False, "rivals": False, "probe_prompts": 0},
    }
    figures = {}
    for row in run_sweep(sweep, storage=storage).to_pylist()[1:]:
        settings = json.loads(row["params"])
        side = "upper half" if settings.get("target_modules") else "all layers"
        seconds = sum(step["seconds"] for step in read_json(Path(row["checkpoint"], MANIFEST))["history"])
        figures[f"{side} at {settings['lr']:g}"] = {"score": row["target"], "seconds": seconds}
    return figures


def run(rounds):
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as storage:
        return {"upper_layers": {task[0]: scores(*task, Path(storage)) for task in pairs_of_the_tasks()}}
