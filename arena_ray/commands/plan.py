"""`arena-ray plan`."""

import json
from collections.abc import Callable
from dataclasses import asdict

from arena_ray.commands.opening import opening
from arena_ray.commands.preparing import for_a_plan
from arena_ray.config.loading import Config
from arena_ray.config.schema import Subject
from arena_ray.lab.estimate import Estimate, estimate
from arena_ray.lab.wall_time import WallTime
from arena_ray.models.questions import MARKS
from arena_ray.planning.outline import Totals
from arena_ray.planning.reading import Reading
from arena_ray.report.formats import Table
from arena_ray.report.heartbeat import duration
from arena_ray.report.naming import abridged
from arena_ray.report.terminal import Terminal
from arena_ray.runners import choose_runner
from arena_ray.store.files import Store
from arena_ray.tasks.graders import LIKELIHOOD

MAX_ROWS = 100
EXAMPLE_CHARACTERS = 2000

Columns = dict[str, tuple[str, Callable[[float], str]]]

_COLUMNS: Columns = {
    "trainable_params": ("parameters", "{:,}".format),
    "lr": ("rate", "{:g}".format),
    "steps": ("steps", "{:,}".format),
    "batch_size": ("batch", "{:,}".format),
    "points": ("points", "{:,.0f}".format),
    "stored_points": ("stored", "{:,.0f}".format),
    "train_tokens": ("M tokens trained", lambda tokens: f"{tokens / 1e6:,.2f}"),
    "generated_tokens": ("M generated", lambda tokens: f"{tokens / 1e6:,.2f}"),
    "disk_bytes": ("GiB disk", lambda size: f"{size / 2**30:,.2f}"),
}
_OF_GPUS: Columns = {
    "memory_per_gpu_bytes": ("GiB a GPU", lambda size: f"{size / 2**30:,.1f}"),
    "gpu_hours": ("GPU-hours", "{:,.1f}".format),
    "gpu_hours_left": ("still to run", "{:,.1f}".format),
}
_OF_THIS_MACHINE: Columns = {
    "gpu_hours": ("time here", lambda hours: duration(3600 * hours)),
    "gpu_hours_left": ("still to run", lambda hours: duration(3600 * hours) if hours else "none"),
}


def _cells(totals: Totals, columns: Columns) -> list[str]:
    figures = vars(totals)
    return ["" if figures.get(key) is None else spell(figures[key]) for key, (_, spell) in columns.items()]


def _show_data(terminal: Terminal, readings: list[Reading]) -> None:
    several = len({reading.domain for reading in readings}) > 1
    rows = [
        [
            f"{x.domain}: {x.name}" if several else x.name,
            x.role,
            f"{x.rows:,}",
            f"{x.dropped:,}",
            x.grader or "",
            ", ".join(x.unused),
        ]
        for x in readings
    ]
    terminal.table(Table("data", "Data", ["data", "use", "rows", "dropped", "grader", "unused columns"], rows))
    first_of_each_use = {(reading.domain, reading.role): reading for reading in reversed(readings)}
    for reading in reversed(first_of_each_use.values()):
        if reading.example and reading.role not in ("general", "behaviour", "shown"):
            is_marked = reading.grader in (None, LIKELIHOOD)
            marked = f", with the supervised part in {' '.join(MARKS)}" if is_marked else ""
            what = "question" if reading.role == "target" else "training row"
            example = abridged(reading.example, EXAMPLE_CHARACTERS)
            terminal.say(f"A {what} of {reading.name}, as the model will see it{marked}:\n{example}\n")


def _time_and_money(time: WallTime) -> str:
    where = {0: "here", 1: "on one GPU"}.get(time.gpus, f"on {time.gpus} GPUs")
    parts = {"to train": time.training_seconds, "to score": time.scoring_seconds}
    split = " and ".join(f"{duration(seconds)} {part}" for part, seconds in parts.items() if seconds)
    text = f"it takes about {duration(time.seconds)} {where}: {split}"
    if time.money is None:
        return text
    return f"{text}. At {time.price:g} for a GPU-hour, that costs {time.money:,.2f}"


def estimated(config: Config, store: Store) -> tuple[Config, Estimate]:
    """Of a sweep that lists `stages`, only the first can be priced, since the others follow from its model."""
    stages = len(config.sweep.stages)
    config, remarks, has_data = for_a_plan(config, store)
    if stages > 1:
        remarks.append(f"this is the first of {stages} stages, and the others are not counted")
    return config, estimate(config, store, remarks, has_data)


def run(config: Config, store: Store, as_json: bool) -> None:
    config, estimation = estimated(config, store)
    if as_json:
        return print(json.dumps(asdict(estimation)))
    trials = estimation.trials
    terminal = Terminal()
    columns = _COLUMNS | (_OF_GPUS if config.sweep.resources.gpu else _OF_THIS_MACHINE)
    axes = [key for key in Subject.model_fields if len({getattr(trial, key) for trial in trials}) > 1]
    rows = [
        [" ".join([*(str(getattr(x, key)) for key in axes), x.label]), *_cells(x, columns)] for x in trials[:MAX_ROWS]
    ]
    rows.append(["in all, with the base", *_cells(estimation.totals, columns)])
    terminal.say(opening(config, store, choose_runner(None, config.sweep.resources, config.hardware)))
    if estimation.data:
        _show_data(terminal, estimation.data)
    terminal.table(Table("plan", "Plan", ["trial", *(title for title, _ in columns.values())], rows))
    if estimation.wall_time and estimation.wall_time.seconds:
        terminal.say(_time_and_money(estimation.wall_time))
    for resolution in estimation.resolution:
        domain = f"{resolution.domain}: " if "domain" in axes else ""
        terminal.say(
            f"{domain}with {resolution.questions:,} {resolution.role} questions, "
            f"a difference under about {resolution.points:.1f} percentage points cannot be told from noise"
        )
    if calls := estimation.totals.judge_calls:
        terminal.say(
            f"the judge is called at most {calls:,} times, with about {estimation.totals.judge_tokens:,} tokens"
        )
    for text in estimation.rewards:
        terminal.say(text)
    for text in estimation.choices:
        terminal.say(f"chosen: {text}")
    for text in estimation.warnings:
        terminal.say(f"note: {text}")
    for text in estimation.assumptions:
        terminal.say(f"assumed: {text}")
