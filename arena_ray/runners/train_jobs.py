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
from arena_ray.store.files import Store
from arena_ray.training.learner import StoppedError
from arena_ray.training.loop import OnStep
from arena_ray.work.train import Training, TrainingTools

RESTARTS = 5


def _on_worker(training: Training, store: Store, zero: int, on_step: OnStep) -> None:
    sampler = None
    with ExitStack() as stack:
        with starting(store):
            training.trained.base.folder()
            if spec := training.rollout_engine():
                sampler = stack.enter_context(closing(RolloutActor(spec)))
            if sampler and torch.cuda.is_available():
                sampler.sleep()  # vLLM sizes its cache by the GPU's free memory, which the trainer must not be changing
        training.run(store, TrainingTools(on_step, zero, sampler))


def workers_for(method: Method, resources: Resources) -> Workers:
    workers = resources.workers
    return workers[1] if isinstance(workers, tuple) and not method.elastic else workers


def fit(
    training: Training, store: Store, slot: Slot, resources: Resources, on_step: OnStep, say: Callable[[str], None]
) -> None:
    """Trains a run as a Ray Train job. Its states are in the store, so each try goes on from the last of them."""
    workers = workers_for(training.trained.method, resources)
    bad_nodes = BadNodes(slot, fewest(workers))

    def attempt(training: Training) -> None:
        nonlocal workers
        restarts = 0
        while not training.is_done(store):
            try:
                work = partial(_on_worker, training, store, resources.zero, on_step)
                return run_on_workers(work, store, slot, workers, bad_nodes.selector())
            except TrainingFailedError as failure:
                error = root_error(failure)
            if isinstance(error, NodeError) and bad_nodes.add(error.node):
                say(f"moves to another node: {error}")
                if isinstance(workers, tuple):  # Ray Train would still count the bad node's slots
                    workers = workers[0], min(workers[1], bad_nodes.slots_elsewhere())
            elif _may_pass(error, workers) and restarts < RESTARTS:
                restarts += 1
                say(f"restarts after {cause(error)}")
            elif not training.is_done(store):
                raise error

    with announcing(partial(training_waits, slot, fewest(workers)), f"{fewest(workers)} x ({slot})", say):
        training.within_memory(attempt, say)


def _may_pass(error: BaseException, workers: Workers) -> bool:
    """A worker's death may, and so may an error among several workers, which can be the echo of one's death."""
    if isinstance(error, NodeError | InputError | StoppedError | torch.OutOfMemoryError):
        return False
    return isinstance(error, RayError | TrainingFailedError) or workers != 1
