"""Runners. Each takes any graph of work, and does it in this process or on Ray."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal, Protocol, cast

from arena_ray.cluster.connection import connect
from arena_ray.cluster.hardware import has_cluster
from arena_ray.config.schema import Resources
from arena_ray.errors import unknown
from arena_ray.hardware import Hardware
from arena_ray.models.decoder import only_the_cpu
from arena_ray.runners.local import LocalRunner
from arena_ray.store.files import Store
from arena_ray.work.graph import Graph

RunnerName = Literal["local", "ray"]


class Runner(Protocol):
    """Does every piece of a graph of work, each after those that it needs."""

    def run(self, graph: Graph) -> None:
        """Return when every piece is done or has failed."""


def choose_runner(asked: str | None, resources: Resources, hardware: Hardware) -> RunnerName:
    """By default, Ray is for a cluster, several GPUs, or a trial that takes more than one slot."""
    if asked not in (None, "local", "ray"):
        raise unknown("runner", asked, ("local", "ray"))
    needs_several_slots = resources.workers != 1 or resources.samples_apart
    needs_ray = has_cluster() or needs_several_slots or (resources.gpu and hardware.gpus != 1)
    return cast(RunnerName, asked or ("ray" if needs_ray else "local"))


@contextmanager
def started(name: RunnerName, store: Store, resources: Resources, tune_folder: str = "ray") -> Iterator[Runner]:
    """On Ray, Tune keeps the trials' settings and metrics under `tune_folder` in the store."""
    with ExitStack() as stack:
        if name == "local":
            if not resources.gpu:
                stack.enter_context(only_the_cpu())
            yield stack.enter_context(LocalRunner(store))
            return
        stack.enter_context(connect())
        from arena_ray.runners.on_ray import RayRunner

        yield stack.enter_context(RayRunner(store, resources, tune_folder))
