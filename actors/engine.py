"""An engine as a Ray actor. It reserves nothing: it is lent to whoever holds the slot that it stands on."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ray

from arena_ray.store.files import Store

if TYPE_CHECKING:
    from arena_ray.work.engines import EngineSpec
    from arena_ray.work.serving import Batch, Tables
    from arena_ray.work.work import PointWork


@dataclass(frozen=True)
class Place:
    """Where an engine may run."""

    node: str
    gpus: tuple[str, ...]
    threads: int
    holder: str | None
    """The id of the actor that has reserved it."""

    @classmethod
    def here(cls, threads: int) -> "Place":
        context = ray.get_runtime_context()
        return cls(context.get_node_id(), tuple(sorted(map(str, ray.get_gpu_ids()))), threads, context.get_actor_id())


class Seat:
    """Holds an engine's slots, for as long as the engine has work."""

    def place(self, threads: int) -> Place:
        return Place.here(threads)


class EngineActor:
    """Scores points for the pool, or samples for a trainer."""

    def __init__(self, store: Store, place: Place) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(place.gpus)  # before torch is imported
        os.environ["OMP_NUM_THREADS"] = str(place.threads)
        from arena_ray.work.serving import Serving
        from arena_ray.work.toolbox import Toolbox

        self._store = store
        self._toolbox = Toolbox(store)
        self._serving = Serving(store, self._toolbox)

    def start(self, work: "PointWork[Any]") -> None:
        from arena_ray.cluster.bad_nodes import starting

        with starting(self._store):
            self._toolbox.tools_for(work)

    def serve(self, batch: "Batch") -> "Tables":
        return self._serving.serve(batch)

    def start_sampler(self, spec: "EngineSpec") -> None:
        from arena_ray.cluster.bad_nodes import starting

        with starting(self._store):
            self._sampler = self._toolbox.engine(spec)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._sampler, method)(*arguments)

    def play(self, openings: Any) -> Iterator[Any]:
        yield from self._sampler.play(openings)

    def rest(self) -> None:
        self._toolbox.rest_engine()
