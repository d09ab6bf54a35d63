"""A sweep that lists `stages`. Each method goes through them in turn, as one sweep for each stage."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from arena_ray.config.loading import Config
from arena_ray.errors import ArenaError, InputError
from arena_ray.planning.plan import Plan
from arena_ray.report.naming import full_name
from arena_ray.report.stages import stages_table
from arena_ray.report.terminal import Terminal
from arena_ray.scoring.results import collect
from arena_ray.scoring.stages import stage_rows, standing_for_the_stage
from arena_ray.store.files import Store


def run(config: Config, store: Store, out: Path | None, run_one: Callable[[Config, Path | None], bool]) -> bool:
    """Returns whether every stage succeeded. `run_one` runs an ordinary sweep."""
    labels = list(_labels(config))
    if out and len(labels) > 1:
        raise InputError("--out exports one model, and each method has its own sequence: export a last stage by name")
    stages = len(config.sweep.stages)
    for stage in range(stages):  # a fault in the last stage's settings must not wait for the first to be trained
        config.reloaded(stage, [])
    sequences = {}
    has_succeeded = True
    terminal = Terminal()
    for place, label in enumerate(labels):
        after = None
        for stage in range(stages):
            staged = _stage(config, label, place, stage, after)
            name = staged.sweep.name
            has_succeeded &= run_one(staged, out if stage == stages - 1 else None)
            (results,) = collect(store, Plan.require(store, name))
            row = standing_for_the_stage(results)
            if row is None:
                raise ArenaError(f"{name} has no scored point, so the sequence cannot go on")
            if not results.decision.recommended:
                terminal.say(f"{name} recommends no point, so {full_name(row)}, which gains most, stands for it")
            after = f"{name}:{row.point}"
        sequences[label] = list(stage_rows(name, results, row))
    if table := stages_table(sequences):
        terminal.say(f"\n{table.title}:")
        terminal.table(table)
    return has_succeeded


def last_sweeps(config: Config) -> list[str]:
    """Returns the name of each method's last stage."""
    return [_name(config, label, len(config.sweep.stages) - 1) for label in _labels(config)]


def _name(config: Config, label: str, stage: int) -> str:
    return f"{config.sweep.name[:80]}-{label}-{stage + 1}"


def _labels(config: Config) -> Iterator[str]:
    """Yields a word for each entry of `methods`. Entries of one method are numbered."""
    names = [str(method["name"]).rpartition(":")[2] for method in config.sweep.methods]
    seen = Counter[str]()
    for name in names:
        seen[name] += 1
        yield f"{name}{seen[name]}" if names.count(name) > 1 else name


def _stage(config: Config, label: str, method: int, stage: int, after: str | None) -> Config:
    settings = {"name": _name(config, label, stage), "methods": [config.sweep.methods[method]]}
    overrides = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
    if after:
        overrides += [f"after={json.dumps(after)}", "after.data=[]"]
    return replace(config.reloaded(stage, [*overrides, "stages=[]"]), command=())
