"""What can be said of a sweep's trials from its file and its models' configurations, with no data and no weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from arena_ray.config import grid
from arena_ray.config.grid import Candidate
from arena_ray.planning.checks import suited
from arena_ray.planning.finder import Finder
from arena_ray.planning.fitting import H100_BYTES, Load, card_bytes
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


def outlined(finder: Finder, candidates: Sequence[Candidate]) -> Iterator[TrialCost]:
    variants = grid.variants(finder.sweep)
    for candidate in candidates:
        model, method, train = candidate.subject.model, candidate.method, candidate.train
        yield TrialCost(
            **candidate.subject.content(),
            method=candidate.method_name,
            params=candidate.params,
            label=candidate.label,
            trainable_params=count_trainable(method, finder.layout(model)),
            points=candidate.points(len(suited(candidate.variants or variants, method))),
            memory_per_gpu_bytes=Load(finder.layout(model), method, train, finder.sweep).on_long_rows,
            lr=None if train.lr == "auto" else train.lr,
            steps=None if train.steps == "auto" else train.steps,
            batch_size=train.batch_size,
        )


def remarks(finder: Finder, candidates: Sequence[Candidate], trials: Sequence[TrialCost]) -> Iterator[str]:
    sweep, variants = finder.sweep, grid.variants(finder.sweep)
    card = card_bytes(sweep.resources) or H100_BYTES
    for candidate, trial in zip(candidates, trials, strict=True):
        for name in {x.name for x in variants} - {x.name for x in suited(variants, candidate.method)}:
            yield f"{name} does not apply to {candidate.method_name}, and is left out"
        if sweep.resources.gpu and (needed := trial.memory_per_gpu_bytes or 0) > card:
            load = Load(finder.layout(trial.model), candidate.method, candidate.train, sweep)
            advice = load.remedy(card) if load.least() > card else "that is for its longest rows, if it has such"
            yield f"{trial.label} may not fit: it needs {needed >> 30} GiB on each GPU; {advice}"
        if reason := finder.layout(trial.model).unpackable:
            yield f"{trial.model} runs padded, which is slower than packed and than is assumed here: {reason}"
        if candidate.train.is_quantised:
            yield "an adapter that trains on the NF4 base is merged into the unquantised one, and scored there"
    if sweep.searches:
        yield f"a search runs {sweep.trials} trials; the totals are so many times the mean of the corners listed"
