"""`arena-ray plan`."""

import json
from typing import Any

from arena_ray.config.loading import Config
from arena_ray.planning.estimate import Estimate
from arena_ray.planning.planner import Planner
from arena_ray.report.formats import Table
from arena_ray.report.terminal import Terminal
from arena_ray.store.files import Store

MAX_ROWS = 100

_COLUMNS = {
    "trainable_params": ("parameters", 1, ",.0f"),
    "points": ("points", 1, ",.0f"),
    "stored_points": ("stored", 1, ",.0f"),
    "memory_per_gpu_bytes": ("GiB a GPU", 2**30, ",.1f"),
    "train_tokens": ("M tokens trained", 1e6, ",.2f"),
    "generated_tokens": ("M generated", 1e6, ",.2f"),
    "disk_bytes": ("GiB disk", 2**30, ",.2f"),
    "gpu_hours": ("GPU-hours", 1, ",.1f"),
}


def _cells(figures: dict[str, Any]) -> list[str]:
    return [
        "" if key not in figures else "?" if figures[key] is None else format(figures[key] / unit, form)
        for key, (_, unit, form) in _COLUMNS.items()
    ]


def run(config: Config, store: Store, as_json: bool) -> None:
    plan = Estimate(Planner(config, store)).of_sweep()
    if as_json:
        return print(json.dumps(plan))
    trials, terminal = plan["trials"], Terminal()
    axes = [key for key in ("model", "domain", "algorithm", "seed") if len({trial[key] for trial in trials}) > 1]
    rows = [[" ".join([*(str(x[key]) for key in axes), x["label"]]), *_cells(x)] for x in trials[:MAX_ROWS]]
    rows.append([f"all {len(trials)} trials", *_cells(plan["totals"])])
    terminal.say(f"profile {config.profile}: sweep {config.sweep.name}, in {store.uri}")
    terminal.table(Table("plan", "Plan", ["trial", *(title for title, *_ in _COLUMNS.values())], rows))
    for text in plan["warnings"]:
        terminal.say(f"note: {text}")
    for text in plan["assumptions"]:
        terminal.say(f"assumed: {text}")
