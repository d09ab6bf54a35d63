"""One training job, started again after whatever another try can mend."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

import torch
from ray.exceptions import RayError
from ray.train import TrainingFailedError

from actors.rollout import RolloutActor
from arena_ray.cluster.bad_nodes import BadNodes, NodeError, starting
from arena_ray.cluster.capacity import Slot, Workers, fewest
from arena_ray.cluster.failures import root_error
from arena_ray.cluster.waiting import announcing, training_waits
from arena_ray.cluster.workers import run_on_workers
from arena_ray.config.schema import Resources
from arena_ray.errors import InputError, cause
from arena_ray.methods import Method
from arena_ray.training.learner import StoppedError
from arena_ray.training.loop import OnStep
from arena_ray.work.train import Training, TrainingTools

RESTARTS = 5


def _on_worker(training: Training, zero: int, on_step: OnStep) -> None:
    store, sampler = training.job.store, None
    with ExitStack() as stack:
        with starting(store):
            training.job.base.folder()
            if spec := training.rollout_engine(zero, torch.distributed.get_world_size()):
                sampler = stack.enter_context(closing(RolloutActor(spec)))
            if sampler and torch.cuda.is_available():
                sampler.sleep()  # vLLM sizes its cache by the GPU's free memory, which the trainer must not be changing
        training.run(store, TrainingTools(on_step, zero, sampler))


def workers_for(method: Method, resources: Resources) -> Workers:
    workers = resources.workers
    return workers[1] if isinstance(workers, tuple) and not method.elastic else workers


def fit(training: Training, slot: Slot, resources: Resources, on_step: OnStep, say: Callable[[str], None]) -> None:
    """A run's states are in the store under its key, so each try goes on from the last of them."""
    job = training.job
    workers = workers_for(job.method, resources)
    bad_nodes, restarts, shrunk = BadNodes(slot, fewest(workers)), 0, False
    with announcing(partial(training_waits, slot, fewest(workers)), f"{fewest(workers)} x ({slot})", say):
        while not job.is_done():
            try:
                work = partial(_on_worker, training, resources.zero, on_step)
                return run_on_workers(work, job.store, slot, workers, bad_nodes.selector())
            except TrainingFailedError as failure:
                error = root_error(failure)
            if isinstance(error, NodeError) and bad_nodes.add(error.node):
                say(f"moves to another node: {error}")
                if isinstance(workers, tuple):  # Ray Train would still count the bad node's slots
                    workers = workers[0], min(workers[1], bad_nodes.slots_elsewhere())
            elif isinstance(error, torch.OutOfMemoryError) and not shrunk:
                (training, words), shrunk = training.with_smaller_passes(), True
                say(words)
            elif _may_pass(error, workers) and (restarts := restarts + 1) <= RESTARTS:
                say(f"restarts after {cause(error)}")
            elif not job.is_done():
                raise error


def _may_pass(error: BaseException, workers: Workers) -> bool:
    """A worker's death may, and so may an error among several workers, which can be the echo of one's death."""
    if isinstance(error, NodeError | InputError | StoppedError | torch.OutOfMemoryError):
        return False
    return isinstance(error, RayError | TrainingFailedError) or workers != 1
