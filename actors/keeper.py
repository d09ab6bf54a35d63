"""Keeping engines between their uses, so that each starts once. One that is not lent sleeps, and holds no slot."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from actors.engine import EngineActor, Place
from arena_ray.cluster import ray_internals
from arena_ray.store.files import Store

RESTING_SECONDS = 300
"""An engine that has slept so long on an idle node is ended, since it keeps an autoscaler from removing that."""
LOOK_SECONDS = 2


@dataclass
class _Kept:
    """The keeper's record of one engine: what it serves, where it stands, and since when it has been idle."""

    kind: str
    place: Place
    rests_since: float | None = None
    """None while it is lent."""


class Keeper:
    """An asynchronous actor that owns a sweep's engines. They end with it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._engines: dict[Any, _Kept] = {}
        self._watch = asyncio.create_task(self._keep_watching())

    async def borrow(self, kind: str, place: Place) -> tuple[Any, bool]:
        """Returns an `EngineActor` at that place, and whether it is new. `kind` stands for the engine's spec."""
        self._end_the_abandoned()
        resting = {x: kept for x, kept in self._engines.items() if kept.rests_since and kept.place.node == place.node}
        for engine, kept in resting.items():
            if (kept.kind, kept.place.gpus, kept.place.threads) == (kind, place.gpus, place.threads):
                self._engines[engine] = _Kept(kind, place)
                return engine, False
        for engine, kept in resting.items():
            if not place.gpus or not set(place.gpus).isdisjoint(kept.place.gpus):
                self._end(engine)
        options = {"num_cpus": 0, "label_selector": {"ray.io/node-id": place.node}}
        engine = ray.remote(EngineActor).options(**options).remote(self._store, place)
        self._engines[engine] = _Kept(kind, place)
        return engine, True

    async def give_back(self, engine: Any) -> None:
        """Returns once the engine has freed its GPU's memory."""
        try:
            await engine.rest.remote()
        except RayError:
            self._end(engine)
        if engine in self._engines:
            self._engines[engine].rests_since = time.monotonic()

    async def discard(self, engine: Any) -> None:
        self._end(engine)

    async def resting_nodes(self, kind: str) -> list[str]:
        return [kept.place.node for kept in self._engines.values() if kept.rests_since and kept.kind == kind]

    def _end(self, engine: Any) -> None:
        self._engines.pop(engine, None)
        ray.kill(engine)

    async def _keep_watching(self) -> None:
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            if self._engines:
                self._end_the_abandoned()

    def _end_the_abandoned(self) -> None:
        """An engine whose holder has died may be awake, on a GPU that Ray will give to other work."""
        alive = ray_internals.actors()
        for engine, kept in list(self._engines.items()):
            if kept.rests_since is None:
                is_over = kept.place.holder is not None and kept.place.holder not in alive
            else:
                has_died = ray_internals.id_of(engine) not in alive
                is_late = time.monotonic() > kept.rests_since + RESTING_SECONDS
                is_over = has_died or (is_late and _is_idle(kept.place.node))
            if is_over:
                self._end(engine)


def _is_idle(node: str) -> bool:
    cpus = next(entry["Resources"].get("CPU", 0) for entry in ray.nodes() if entry["NodeID"] == node)
    return ray_internals.free_by_node().get(node, {}).get("CPU", 0) >= cpus
