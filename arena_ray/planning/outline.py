"""What can be said of a sweep's trials from its file and its models' configurations, with no data and no weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from arena_ray.config import grid
from arena_ray.config.cell import Cell
from arena_ray.hardware import H100
from arena_ray.planning.checks import suited
from arena_ray.planning.finder import Finder
from arena_ray.planning.fitting import Load
from arena_ray.work.train import count_trainable


@dataclass(frozen=True, kw_only=True)
class Totals:
    """None where the data is out of reach. The hours are those of one GPU, or of this machine's processor."""

    points: float
    stored_points: float | None = None
    train_tokens: float | None = None
    generated_tokens: float | None = None
    judge_calls: float | None = None
    judge_tokens: float | None = None
    disk_bytes: float | None = None
    gpu_hours: float | None = None
    gpu_hours_left: float | None = None
    """Of the work that the store lacks."""


@dataclass(frozen=True, kw_only=True)
class TrialCost(Totals):
    """One trial of a plan, with its settings and what it will cost."""

    model: str
    domain: str
    algorithm: str
    seed: int | None
    method: str
    params: dict[str, Any]
    label: str
    trainable_params: int | None
    memory_per_gpu_bytes: int | None = None
    trained: bool | None = None
    lr: float | None = None
    steps: int | None = None
    batch_size: int | None = None


def outlined(finder: Finder, cells: Sequence[Cell]) -> Iterator[TrialCost]:
    variants = grid.variants(finder.sweep)
    for cell in cells:
        model, method, train = cell.subject.model, cell.method, cell.train
        yield TrialCost(
            **cell.subject.content(),
            method=cell.method_name,
            params=cell.params,
            label=cell.label,
            trainable_params=count_trainable(method, finder.layout(model)),
            points=cell.points(len(suited(cell.variants or variants, method))),
            memory_per_gpu_bytes=Load.of(finder, cell).on_long_rows,
            lr=None if train.lr == "auto" else train.lr,
            steps=None if train.steps == "auto" else train.steps,
            batch_size=train.batch_size,
        )


def remarks(finder: Finder, cells: Sequence[Cell], trials: Sequence[TrialCost]) -> Iterator[str]:
    sweep = finder.sweep
    variants = grid.variants(finder.sweep)
    card = (finder.config.card or H100).memory
    for cell, trial in zip(cells, trials, strict=True):
        for name in {x.name for x in variants} - {x.name for x in suited(variants, cell.method)}:
            yield f"{name} does not apply to {cell.method_name}, and is left out"
        if sweep.resources.gpu and (needed := trial.memory_per_gpu_bytes or 0) > card:
            load = Load.of(finder, cell)
            advice = load.remedy(card) if load.least() > card else "that is for its longest rows, if it has such"
            yield f"{trial.label} may not fit: it needs {needed >> 30} GiB on each GPU; {advice}"
        if reason := finder.layout(trial.model).unpackable:
            yield f"{trial.model} runs padded, which is slower than packed and than is assumed here: {reason}"
        if cell.train.is_quantised:
            yield "an adapter that trains on the NF4 base is merged into the unquantised one, and scored there"
