"""What can be said of a sweep's trials from its file and its models' configurations, with no data and no weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from arena_ray.config import grid
from arena_ray.config.grid import Candidate
from arena_ray.methods import Method
from arena_ray.planning.checks import suited
from arena_ray.planning.finder import Finder
from arena_ray.training import memory
from arena_ray.training.settings import Train
from arena_ray.work.train import count_trainable

GPU_BYTES = 79 * 2**30
LONG_ROW_TOKENS = 8192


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
            memory_per_gpu_bytes=memory_needed(finder, model, method, train),
            lr=None if train.lr == "auto" else train.lr,
            steps=None if train.steps == "auto" else train.steps,
            batch_size=train.batch_size,
        )


def memory_needed(finder: Finder, model: str, method: Method, train: Train) -> int:
    """The least that a step needs on each worker, with every layer recomputed."""
    resources, layout, objective = finder.sweep.resources, finder.layout(model), train.objective
    workers = resources.workers if isinstance(resources.workers, int) else resources.workers[1]
    tokens = max(train.micro_batch_tokens, min(objective.row_tokens, LONG_ROW_TOKENS) + objective.sample_tokens)
    count, zero = count_trainable(method, layout), method.zero_stage(resources.zero)
    needs = memory.footprint(layout, method, train, count, tokens, zero, workers)
    if not resources.gpu:
        return needs.least - memory.LOGITS_BYTES
    while_sampling = needs.state + GPU_BYTES // 2 if objective.is_rewarded else 0  # the engine takes half of the GPU
    return max(needs.least + memory.SLACK_BYTES, while_sampling)


def remarks(finder: Finder, candidates: Sequence[Candidate], trials: Sequence[TrialCost]) -> Iterator[str]:
    sweep, variants = finder.sweep, grid.variants(finder.sweep)
    for candidate, trial in zip(candidates, trials, strict=True):
        for name in {x.name for x in variants} - {x.name for x in suited(variants, candidate.method)}:
            yield f"{name} does not apply to {candidate.method_name}, and is left out"
        if sweep.resources.gpu and (needed := trial.memory_per_gpu_bytes or 0) > GPU_BYTES:
            yield f"{trial.label} will not fit: it needs {needed >> 30} GiB on each GPU; use more workers and zero: 3"
        if reason := finder.layout(trial.model).unpackable:
            yield f"{trial.model} runs padded, which is slower than packed and than is assumed here: {reason}"
        if candidate.train.is_quantised:
            yield "an adapter that trains on the NF4 base is merged into the unquantised one, and scored there"
    if sweep.searches:
        yield f"a search runs {sweep.trials} trials; the totals are so many times the mean of the corners listed"
