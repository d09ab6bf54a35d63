"""The pool of engine actors. An engine starts when units wait, and gives its resources back when none does."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from actors.grading import GradingPool
from arena_ray.cluster.capacity import Slot, declare_in_use
from arena_ray.cluster.failures import root_cause
from arena_ray.config.schema import Resources
from arena_ray.errors import ArenaError
from arena_ray.evaluation.generation import Generator
from arena_ray.evaluation.units import EngineSpec, Point, Shard, generations_name, verdicts_name
from arena_ray.evaluation.verdicts import grade_shard
from arena_ray.store.files import Store
from arena_ray.tasks.graders import TIME_LIMIT

ATTEMPTS = 4
LINGER_SECONDS = 1.0
DECLARE_SECONDS = 2.0


@dataclass(eq=False)
class _Unit:
    point: Point
    shard: Shard
    done: asyncio.Future[None]
    attempts: int = 0


class EnginePool:
    """An asynchronous actor that takes no resources. Grading runs here, while the engines go on generating."""

    def __init__(self, store: Store, shards: dict[str, list[Shard]], slot: Slot, resources: Resources) -> None:
        self._store, self._shards, self._slot, self._most = store, shards, slot, resources.engines
        self._graders = GradingPool(resources.graders, TIME_LIMIT)
        self._waiting: dict[EngineSpec, list[_Unit]] = defaultdict(list)
        self._engines: dict[asyncio.Task[None], EngineSpec] = {}
        self._started: set[Any] = set()
        self._begun: set[str] = set()
        self._running: dict[str, asyncio.Task[None]] = {}

    async def keep_declaring(self) -> None:
        """Tell elastic jobs which slots the engines hold, for as long as the pool lives."""
        owner = f"engines-{ray.get_runtime_context().get_actor_id()}"
        while True:
            await asyncio.to_thread(declare_in_use, owner, self._slot, len(self._started), 10 * DECLARE_SECONDS)
            await asyncio.sleep(DECLARE_SECONDS)

    async def evaluate(self, arena: str, point: Point) -> str | None:
        """Store every verdict of a point. Returns the cause if that failed."""
        tasks = []
        for shard in self._shards[arena]:
            if (name := verdicts_name(point.key, shard.key)) not in self._running:
                self._running[name] = asyncio.create_task(self._evaluate(point, shard))
                self._running[name].add_done_callback(lambda _, name=name: self._running.pop(name))  # type: ignore[misc]
            tasks.append(self._running[name])
        errors = [error for error in await asyncio.gather(*tasks, return_exceptions=True) if error]
        return root_cause(errors[0]) if errors else None

    async def _evaluate(self, point: Point, shard: Shard) -> None:
        if self._store.has_table(verdicts_name(point.key, shard.key)):
            return
        if not self._store.has_table(generations_name(point, shard)):
            unit = _Unit(point, shard, asyncio.get_running_loop().create_future())
            self._waiting[point.engine].append(unit)
            self._scale()
            await unit.done
        await asyncio.to_thread(grade_shard, self._store, self._graders, point, shard)

    def _scale(self) -> None:
        """An actor that cannot be placed yet is the demand that an autoscaler sees."""
        for spec, units in self._waiting.items():
            while len(self._engines) < self._most and list(self._engines.values()).count(spec) < len(units):
                task = asyncio.create_task(self._run_engine(spec))
                self._engines[task] = spec
                task.add_done_callback(self._ended)

    def _ended(self, task: asyncio.Task[None]) -> None:
        del self._engines[task]
        self._scale()

    async def _run_engine(self, spec: EngineSpec) -> None:
        actor = ray.remote(Generator).options(**self._slot.options()).remote(self._store, spec)
        units, unit = self._waiting[spec], None
        try:
            started = asyncio.wrap_future(actor.start.remote().future())
            while not (await asyncio.wait([started], timeout=0.2))[0]:
                if not units:  # the other engines got through them first
                    started.cancel()
                    return
            started.result()
            self._started.add(actor)
            while unit := await self._take(units, unit):
                await actor.serve.remote(unit.point, unit.shard)
                unit.done.set_result(None)
        except RayError as error:
            self._recover(units, unit, error)
        finally:
            self._started.discard(actor)
            ray.kill(actor)

    async def _take(self, units: list[_Unit], last: _Unit | None) -> _Unit | None:
        """Weights that the engine holds come first, and then those that no other engine has begun on."""
        if not units:
            await asyncio.sleep(LINGER_SECONDS)
        if not units:
            return None
        same = (unit for unit in units if last and unit.point.key == last.point.key)
        unit = next(same, None) or next((unit for unit in units if unit.point.key not in self._begun), units[0])
        units.remove(unit)
        self._begun.add(unit.point.key)
        return unit

    def _recover(self, units: list[_Unit], unit: _Unit | None, error: Any) -> None:
        """A lost actor's unit is served again. An engine that cannot start fails all that wait for it."""
        lost = not isinstance(error, RayTaskError)
        for one in [unit] if unit else list(units):
            one.attempts += 1
            with suppress(ValueError):
                units.remove(one)
            if lost and one.attempts < ATTEMPTS:
                units.append(one)
            else:
                one.done.set_exception(ArenaError(f"the engine failed: {root_cause(error)}"))
