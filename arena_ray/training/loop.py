"""A training run from its job to its checkpoint: the one loop of every method and both algorithms."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any, Protocol, cast

import pyarrow as pa
import torch
from torch import Tensor

from arena_ray.models.chat import Renderer, Transcript
from arena_ray.models.decoder import default_device, load_decoder, remove_dropout
from arena_ray.models.layout import ModelLayout
from arena_ray.models.weights import Weights
from arena_ray.store.keys import seed_of
from arena_ray.tasks.graders import TIME_LIMIT
from arena_ray.tasks.grading_pool import GradingPool
from arena_ray.training.batches import rows_of_step
from arena_ray.training.distillation import DistillationRow
from arena_ray.training.distillation_tables import distillation_row
from arena_ray.training.examples import GradedPrompts, transcripts_of
from arena_ray.training.grpo import GrpoObjective, PolicyUpdate
from arena_ray.training.head import use_chunked_head
from arena_ray.training.job import PAGE_STEPS, Job
from arena_ray.training.learner import Learner
from arena_ray.training.rollout import Rollouts, Sampler
from arena_ray.training.settings import Grpo
from arena_ray.training.sft import AnchorTerm, SftObjective, validation_loss
from arena_ray.training.snapshots import Snapshots

VALIDATIONS = 4
GPU_KERNELS = "fla", "causal_conv1d", "mamba_ssm"  # for hybrids, transformers takes them wherever they are installed

OnStep = Callable[[int, int, dict[str, float]], None]
"""Takes the step, the number of steps and the step's metrics."""


class Stepper(Protocol):
    def step(self, step: int, rows: Sequence[int], rate: float) -> dict[str, float]: ...


def train(job: Job, on_step: OnStep, zero: int = 0, sampler: Sampler | None = None) -> None:
    """Every rank calls this. It goes on from the last state in the store."""
    settings = job.settings
    examples = job.store.required_table(job.examples)
    steps = settings.total_steps(len(examples))
    learner = new_learner(job, steps * settings.updates_per_step, zero)
    snapshots, held_out = Snapshots(job, learner, len(examples)), _held_out(job)
    validated = {math.ceil(steps * part / VALIDATIONS) for part in range(1, VALIDATIONS + 1)}
    with snapshots, stepper_of(job, learner, examples, sampler) as stepper:
        history = snapshots.resume(steps)
        for step in range(len(history) + 1, steps + 1):
            started, rate = time.perf_counter(), settings.rate(step, steps)
            torch.manual_seed(seed_of("dropout", job.seed, step, learner.ranks.rank))  # no random state to save
            metrics = stepper.step(step, rows_of_step(step, len(examples), settings.batch_size, job.seed), rate)
            history.append(metrics | {"lr": rate, "seconds": time.perf_counter() - started})
            if held_out and step in validated:
                history[-1]["validation_loss"] = validation_loss(learner, held_out)
            if step in settings.eval_steps:
                snapshots.save_checkpoint(history, step)
            if job.trunk and step == settings.stable_steps(steps):
                snapshots.save_state(history, job.trunk)
            elif step % settings.checkpoint_every == 0 and step < steps:
                snapshots.save_state(history, job.key)
            if learner.ranks.rank == 0:
                on_step(step, steps, history[-1])
    snapshots.save_checkpoint(history)
    snapshots.discard_states()


def _held_out(job: Job) -> list[Transcript]:
    """A pilot is validated once it has ended."""
    table = job.store.read_table(job.validation) if job.validation and not job.trunk else None
    return [] if table is None else [one for row in range(len(table)) for one in transcripts_of(table, row)]


def _load_base(job: Job, dtype: str, device: torch.device) -> Any:
    return load_decoder(str(job.base.folder()), getattr(torch, dtype), device, job.settings.is_quantised)


def new_learner(job: Job, updates: int, zero: int = 0) -> Learner:
    """Under ZeRO-3 the model stays on the host until it is sharded, unless its layers run only on a GPU."""
    needs_gpu = any(map(find_spec, GPU_KERNELS)) and ModelLayout.of_config(job.base.config()).unpackable
    device = torch.device("cpu") if job.method.zero_stage(zero) == 3 and not needs_gpu else default_device()
    model = _load_base(job, job.method.weights_dtype(job.settings.dtype), device)
    if not job.settings.objective.has_dropout:
        remove_dropout(model)
    start = (
        partial(job.method.start_from, source=job.start.source, base=job.start.base_weights()) if job.start else None
    )
    torch.manual_seed(seed_of("start", job.seed))  # the same on every rank
    return Learner(model, job.method, job.settings, updates, zero, start)


@contextmanager
def stepper_of(job: Job, learner: Learner, examples: pa.Table, sampler: Sampler | None) -> Iterator[Stepper]:
    match job.settings.objective.source:
        case "replies":
            yield SftObjective(learner, partial(transcripts_of, examples), _anchor(job))
        case "teacher":
            yield SftObjective(learner, lambda row: [distillation_row(examples, row)], _anchor(job))
        case "rewards":
            assert sampler and job.grader
            settings, dtype = cast(Grpo, job.settings), getattr(torch, job.engine_dtype)
            update = PolicyUpdate(learner, settings, dtype != torch.float32, _reference(job, learner, settings))
            rollouts = Rollouts(learner, sampler, Weights.of_model(job.base.folder()), dtype)
            with GradingPool(torch.get_num_threads(), TIME_LIMIT) as pool:
                prompts = GradedPrompts(examples, Renderer(job.chat), job.grader, pool)
                yield GrpoObjective(learner, settings, prompts, rollouts, update, job.seed)


def _anchor(job: Job) -> AnchorTerm | None:
    if (anchor := job.settings.objective.anchor) is None or not job.anchor:
        return None
    pages, seed = list(map(job.store.required_table, job.anchor)), seed_of("anchor", job.seed)

    def rows_of_anchor(step: int) -> list[DistillationRow]:
        page = pages[(step - 1) // PAGE_STEPS % len(pages)]
        rows = rows_of_step(step, len(page), job.anchor_rows, seed)
        return [distillation_row(page, row, with_teacher=anchor.kind == "kl") for row in rows]

    return AnchorTerm(rows_of_anchor, anchor.weight)


def _reference(job: Job, learner: Learner, settings: Grpo) -> Callable[[Sequence[Transcript]], Tensor] | None:
    """The policy before the first update. It is the first values of what trains, or under ZeRO a second model."""
    if not settings.kl:
        return None
    if learner.zero:
        model = _load_base(job, settings.dtype, default_device()).requires_grad_(False)
        for name, tensor in learner.optimizer.weights():
            model.get_parameter(name).copy_(tensor)
        use_chunked_head(model)
        return partial(learner.logprobs, model=model)
    first = {name: tensor.clone() for name, tensor in learner.optimizer.weights()}

    def reference(batch: Sequence[Transcript]) -> Tensor:
        with learner.swapped(first):
            return learner.logprobs(batch)

    return reference
