"""One training job, started again after whatever another try can mend."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from ray.exceptions import RayError
from ray.train import TrainingFailedError

from actors.sampler_proxy import SamplerProxy
from arena_ray.cluster.bad_nodes import BadNodes, NodeError, starting
from arena_ray.cluster.capacity import Slot, Workers, fewest, most_slots
from arena_ray.cluster.failures import root_error
from arena_ray.cluster.waiting import announcing, training_waits
from arena_ray.cluster.workers import run_on_workers
from arena_ray.config.schema import Resources
from arena_ray.errors import InputError, cause
from arena_ray.methods import Method
from arena_ray.store.files import Store
from arena_ray.training.fleet import NoEngineError
from arena_ray.training.learner import StoppedError
from arena_ray.training.loop import OnStep
from arena_ray.training.ranks import Ranks
from arena_ray.training.sampler import Sampler
from arena_ray.training.terms import Samplers
from arena_ray.work.engines import EngineSpec
from arena_ray.work.train import Training, TrainingTools

RESTARTS = 5


@dataclass(frozen=True)
class Site:
    """What every training job of a sweep has at hand."""

    store: Store
    slot: Slot
    resources: Resources
    keeper: Any

    def rollout_engines(self, training: Training) -> int:
        """Returns how many engines on slots of their own sample for a run. By default, no more than can fit."""
        resources, settings = self.resources, training.trained.settings
        wanted = resources.engines_beside(settings)
        workers = fewest(workers_for(training.trained.method, resources))
        room = (most_slots(self.slot) - workers) // resources.engine_gpus
        if wanted and room < 1 and resources.samples_apart:
            raise InputError(
                f"a GRPO trial needs {workers} x ({self.slot}) to train, and beside them {resources.engine_gpus} for "
                "each rollout engine. This cluster cannot grow to that: lower resources.workers"
            )
        return wanted if resources.rollout_engines else int(max(0, min(wanted, room)))

    def slots_of(self, training: Training) -> int:
        """Returns how many it holds at the least, with its engines."""
        workers = fewest(workers_for(training.trained.method, self.resources))
        return workers + self.rollout_engines(training) * self.resources.engine_gpus


def _on_worker(training: Training, site: Site, engines: int, on_step: OnStep) -> None:
    with ExitStack() as stack:

        def proxy(spec: EngineSpec, slot: Slot | None = None) -> Sampler:
            return cast(Sampler, stack.enter_context(closing(SamplerProxy(site.keeper, spec, slot))))

        sampler: Samplers = None
        with starting(site.store):
            training.trained.base.folder()
            spec = training.rollout_engine()
            if spec and engines:
                sampler = [proxy(spec, site.slot.times(spec.gpus)) for _ in range(engines if Ranks().rank == 0 else 0)]
            elif spec:
                sampler = proxy(spec)
                sampler.sleep()  # vLLM sizes its cache by the GPU's free memory, which the trainer must not be changing
        training.run(site.store, TrainingTools(on_step, site.resources.zero, sampler))


def workers_for(method: Method, resources: Resources) -> Workers:
    workers = resources.workers
    return workers[1] if isinstance(workers, tuple) and not method.elastic else workers


def fit(training: Training, site: Site, on_step: OnStep, say: Callable[[str], None]) -> None:
    """Trains a run as a Ray Train job. Its states are in the store, so each try goes on from the last of them."""
    store, slot, resources = site.store, site.slot, site.resources
    engines = site.rollout_engines(training)
    if resources.engines_beside(training.trained.settings) and not engines:
        say("samples and trains in turn, since the cluster has no slot for an engine beside its workers")
    workers = workers_for(training.trained.method, resources)
    bad_nodes = BadNodes(slot, fewest(workers))

    def attempt(training: Training) -> None:
        nonlocal workers
        restarts = 0
        while not training.is_done(store):
            try:
                work = partial(_on_worker, training, site, engines, on_step)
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
    return isinstance(error, RayError | TrainingFailedError | NoEngineError) or workers != 1
