"""A training run from its start to its checkpoint. This is the one loop of every method and objective."""

import gc
import math
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import torch

from arena_ray.models.chat import Transcript
from arena_ray.models.decoder import default_device, remove_dropout
from arena_ray.models.layout import ModelLayout
from arena_ray.store.files import Store
from arena_ray.store.keys import seed_of
from arena_ray.training import fusion
from arena_ray.training.examples import transcripts_of
from arena_ray.training.learner import Learner
from arena_ray.training.run import Run
from arena_ray.training.sft import Batch, measure
from arena_ray.training.snapshots import Snapshots
from arena_ray.training.steps import Rollout
from arena_ray.training.terms import Samplers

VALIDATIONS = 4
GPU_KERNELS = "fla", "causal_conv1d", "mamba_ssm"  # for hybrids, transformers takes them wherever they are installed

OnStep = Callable[[int, int, dict[str, float], Sequence[Rollout]], None]
"""Takes the step, the number of steps, the step's metrics and the rollouts that it keeps."""


def train(run: Run, store: Store, on_step: OnStep, zero: int = 0, sampler: Samplers = None) -> None:
    """Trains a run, going on from its last state in the store. Every rank calls this.

    If a step that the user did not ask to compile cannot be compiled, the run goes on without.
    """
    try:
        return _train(run, store, on_step, zero, sampler)
    except fusion.compiler_errors():
        if run.settings.compile != "auto":
            raise
        traceback.print_exc()
    gc.collect()
    eager = run.settings.model_copy(update={"compile": False})
    _train(replace(run, settings=eager), store, on_step, zero, sampler)


def _train(run: Run, store: Store, on_step: OnStep, zero: int, sampler: Samplers) -> None:
    settings, first_term = run.settings, run.objective[0]
    rows = len(store.required_table(first_term.tables(run.steps)[0]))
    steps = settings.total_steps(rows)
    learner = new_learner(run, store, steps * settings.updates_per_step, zero)
    held_out = _held_out(run, store)
    validated = {math.ceil(steps * part / VALIDATIONS) for part in range(1, VALIDATIONS + 1)}
    with (
        first_term.stepper(run, store, learner, sampler) as stepper,
        Snapshots(run, store, learner, stepper, rows) as snapshots,
    ):
        history = snapshots.resume(steps)
        for step in range(len(history) + 1, steps + 1):
            started = time.perf_counter()
            rate = settings.rate(step, steps)
            torch.manual_seed(seed_of("dropout", run.seed, step, learner.ranks.rank))  # no random state to save
            metrics, rollouts = stepper.step(step, rate)
            metrics |= {"lr": rate, "seconds": time.perf_counter() - started}
            if held_out and step in validated:
                metrics |= measure(learner, Batch.of(held_out, "validation_loss"))
            history.append(metrics)
            snapshots.rollouts += rollouts
            snapshots.after_step(history, steps)
            if learner.ranks.rank == 0:
                on_step(step, steps, metrics, rollouts)
            first_term.require_progress(run, history)
    snapshots.save_checkpoint(history)
    snapshots.discard_states()


def _held_out(run: Run, store: Store) -> list[Transcript]:
    """Returns the texts for a validation loss during the run. A pilot is validated only once it has ended."""
    if run.held_out is None or run.held_out.are_prompts or run.pilot_of:
        return []
    table = store.required_table(run.held_out.name)
    return [transcript for row in range(len(table)) for transcript in transcripts_of(table, row)]


def new_learner(run: Run, store: Store, updates: int, zero: int = 0) -> Learner:
    """Under ZeRO-3 the model stays on the host until it is sharded, unless its layers run only on a GPU."""
    needs_gpu = any(map(find_spec, GPU_KERNELS)) and ModelLayout.of_config(run.base.config()).unpackable
    device = torch.device("cpu") if run.method.zero_stage(zero) == 3 and not needs_gpu else default_device()
    model = run.load_base(run.method.weights_dtype(run.settings.dtype), device)
    if not run.settings.has_dropout:
        remove_dropout(model)
    set_first_values = None
    if run.start:
        start = run.start.final_checkpoint(store)
        set_first_values = partial(run.method.start_from, source=start.source, base=start.base_weights())
    torch.manual_seed(seed_of("start", run.seed))  # the same on every rank
    tokens = run.steps * sum(term.trained_tokens for term in run.objective)
    return Learner(model, run.method, run.settings, updates, zero, set_first_values, tokens)
