"""One job on Ray Train."""

import traceback
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any
from uuid import uuid4

import ray.train
import torch
from ray.train.torch import TorchConfig, TorchTrainer

from arena_ray.cluster.capacity import Slot
from arena_ray.cluster.rollout import RolloutActor
from arena_ray.config.schema import Resources
from arena_ray.errors import ArenaError, cause
from arena_ray.evaluation.units import EngineSpec
from arena_ray.methods import Method
from arena_ray.training.job import Job
from arena_ray.training.learner import StoppedError
from arena_ray.training.loop import OnStep, train
from arena_ray.training.settings import Grpo

RESTARTS = 5
COLLECTIVE_SECONDS = 6 * 3600  # a rank waits in a collective for as long as another's rollout takes
RESIZE_SECONDS = 10


def _work(config: dict[str, Any]) -> str | None:
    """Returns the cause of a failure that another try would only repeat. Ray Train restarts the workers on the rest."""
    job: Job = config["job"]
    try:
        with ExitStack() as stack:
            if job.is_done():
                return None
            job.store.require_visible()
            torch.set_num_threads(config["threads"])
            sampler = stack.enter_context(closing(RolloutActor(config["engine"]))) if job.algorithm == "grpo" else None
            if sampler and torch.cuda.is_available():
                sampler.sleep()  # vLLM sizes its cache by the GPU's free memory, which the trainer must not be changing
            train(job, config["on_step"], config["zero"], sampler)
    except Exception as error:
        traceback.print_exc()
        if isinstance(error, StoppedError) or (ray.train.get_context().get_world_size() == 1 and not job.is_done()):
            return cause(error)
        raise
    return None


def workers_for(method: Method, resources: Resources) -> int | tuple[int, int]:
    """A range is for adapters. Restarting a whole model at every change of size would cost more than it gains."""
    workers = resources.workers
    return workers[1] if isinstance(workers, tuple) and method.whole_model else workers


def fit(job: Job, engine: EngineSpec, slot: Slot, resources: Resources, on_step: OnStep) -> None:
    """A run's states are in the store under its key, so whoever starts the job next goes on from them."""
    if isinstance(job.settings, Grpo):
        engine = replace(engine, max_length=job.settings.max_prompt_tokens + job.settings.max_response_tokens)
    name = f"{job.key}-{uuid4().hex[:8]}"
    config = {
        "job": job,
        "engine": engine,
        "zero": resources.zero,
        "on_step": on_step,
        "threads": max(1, int(slot.cpus)),
    }
    trainer = TorchTrainer(
        _work,
        train_loop_config=config,
        torch_config=TorchConfig(timeout_s=COLLECTIVE_SECONDS),
        scaling_config=ray.train.ScalingConfig(
            num_workers=workers_for(job.method, resources),
            use_gpu=resources.gpu,
            resources_per_worker=slot.resources(),
            elastic_resize_monitor_interval_s=RESIZE_SECONDS,
        ),
        run_config=ray.train.RunConfig(
            name=name,
            storage_path=f"{job.store.root}/ray",
            storage_filesystem=job.store.fs,
            failure_config=ray.train.FailureConfig(max_failures=RESTARTS),
        ),
    )
    try:
        failure = trainer.fit().return_value
    finally:
        job.store.remove(f"ray/{name}")
    if failure:
        raise ArenaError(failure)
