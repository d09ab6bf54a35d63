"""Three unlike tasks in turn on the 135M model, by LoRA and by OFT, with an anchor and without."""

import os
import tempfile

from arena_ray import load_results, run_sweep
from benchmarks import user_tasks

METHODS = {"lora": {"name": "lora", "dropout": 0, "sft": {"lr": 2e-3}}, "oft": {"name": "oft", "sft": {"lr": 8e-4}}}
"""The rates are those that `lr: auto` tries first."""
SWEEP = {
    "train": {"steps": 96, "dtype": "bfloat16", "schedule": "wsd", "warmup": 4},
    "variants": ["interpolate"],
    "general": ["facts"],
    "eval": {"rivals": False, "race": False, "probe_prompts": 0, "task_only": True},
}
"""Each stage hands on its whole update, whatever that has lost."""


def stages(folder):
    restaurants = user_tasks.restaurants()
    return [
        user_tasks.sentiment().write(folder, "sentiment"),
        user_tasks.sql().write(folder, "sql"),
        {"data": {"path": restaurants.write(folder, "restaurants"), "columns": restaurants.settings["data.columns"]}},
    ]


def run(rounds):
    figures = {}
    with tempfile.TemporaryDirectory() as scratch:
        storage = os.environ.get("ARENA_STORAGE", scratch)
        for anchor in ("kl", "none"):
            for method, entry in METHODS.items():
                name = f"anchor_{anchor}"
                sweep = SWEEP | {"name": name, "stages": stages(scratch), "methods": [entry]}
                run_sweep(sweep, overrides={"train.anchor": anchor}, storage=storage)
                rows = load_results(f"{name}-{method}-3", storage=storage, table="stages").to_pylist()
                figures[f"{method}_{name}"] = {f"{x['benchmark']} after {x['stage']}": x["score"] for x in rows}
    return {"sequence": figures}
