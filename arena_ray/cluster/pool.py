"""The pool of engine actors. An engine starts when units wait, and gives its resources back when none does."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, cast

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.queue import Queue

from actors.grading import GradingPool
from arena_ray.cluster.bad_nodes import BadNodes, starting
from arena_ray.cluster.capacity import Slot, live_nodes
from arena_ray.cluster.failures import root_cause
from arena_ray.cluster.ray_internals import declare_in_use, node_of
from arena_ray.cluster.waiting import announcing
from arena_ray.config.schema import Resources
from arena_ray.errors import ArenaError
from arena_ray.events import Note
from arena_ray.store.files import Store
from arena_ray.tasks.graders import TIME_LIMIT
from arena_ray.work.engines import EngineSpec
from arena_ray.work.generate import EngineWork
from arena_ray.work.work import Work

ATTEMPTS = 4
LINGER_SECONDS = 1.0
DECLARE_SECONDS = 2.0


@dataclass(eq=False)
class _Unit:
    work: EngineWork
    done: asyncio.Future[None]
    attempts: int = 0


class EngineActor:
    def __init__(self, store: Store) -> None:
        self._store, self._stack = store, ExitStack()

    def ping(self) -> None:
        """Returns once it has its slot."""

    def start(self, work: EngineWork) -> None:
        with starting(self._store):
            self._tools = self._stack.enter_context(work.tools(self._store))

    def serve(self, work: EngineWork) -> None:
        work.run(self._store, self._tools)


class EnginePool:
    """An asynchronous actor that takes no resources. Grading runs here, while the engines go on generating."""

    def __init__(self, store: Store, slot: Slot, resources: Resources, events: Queue) -> None:
        self._store, self._slot, self._most = store, slot, resources.engines
        self._graders = GradingPool(resources.graders, TIME_LIMIT)
        self._waiting: dict[EngineSpec, list[_Unit]] = defaultdict(list)
        self._engines: dict[asyncio.Task[None], EngineSpec] = {}
        self._placed: set[Any] = set()
        self._bad_nodes, self._failed_starts = BadNodes(slot), Counter[EngineSpec]()
        self._say = lambda text: events.put(Note(f"scoring {text}"))
        self._expects_more = False
        self._begun: set[str] = set()
        self._running: dict[str, asyncio.Task[None]] = {}

    async def keep_announcing(self) -> None:
        """Say when units wait and no engine has a slot, for as long as the pool lives."""
        with announcing(lambda: bool(self._engines) and not self._placed, f"1 x ({self._slot})", self._say):
            await asyncio.Future()

    async def keep_declaring(self) -> None:
        """Tell elastic jobs which slots the engines hold, for as long as the pool lives."""
        owner = f"engines-{ray.get_runtime_context().get_actor_id()}"
        while True:
            await asyncio.to_thread(
                declare_in_use, owner, [self._slot.resources()] * len(self._placed), 10 * DECLARE_SECONDS
            )
            await asyncio.sleep(DECLARE_SECONDS)

    async def expect_more(self) -> None:
        """From now on nothing else needs the slots, so an idle engine waits for the next round of a race."""
        self._expects_more = True

    async def finish(self, work: Sequence[Work[Any]]) -> str | None:
        """Do what the store lacks of some gradings, and the generations that they need. Returns a failure's cause."""
        errors = [error for error in await asyncio.gather(*map(self._once, work), return_exceptions=True) if error]
        return root_cause(errors[0]) if errors else None

    def _once(self, work: Work[Any]) -> asyncio.Task[None]:
        name = work.name
        if name not in self._running:
            self._running[name] = asyncio.create_task(self._do(work))
            self._running[name].add_done_callback(lambda _: self._running.pop(name))
        return self._running[name]

    async def _do(self, work: Work[Any]) -> None:
        if work.is_done(self._store):
            return
        if isinstance(work, EngineWork):
            unit = _Unit(work, asyncio.get_running_loop().create_future())
            self._waiting[work.batch].append(unit)
            self._scale()
            await unit.done
        else:
            await asyncio.gather(*map(self._once, work.needs))
            await asyncio.to_thread(work.run, self._store, self._graders)

    def _scale(self) -> None:
        """An actor that cannot be placed yet is the demand that an autoscaler sees."""
        for spec, units in self._waiting.items():
            wanted = len(units) if self._failed_starts[spec] < ATTEMPTS else 0
            while len(self._engines) < self._most and list(self._engines.values()).count(spec) < wanted:
                self._engines[asyncio.create_task(self._run_engine(spec))] = spec

    async def _run_engine(self, spec: EngineSpec) -> None:
        options = self._slot.options() | {"label_selector": self._bad_nodes.selector()}
        actor, failure = ray.remote(EngineActor).options(**options).remote(self._store), None
        try:
            failure = await self._start_and_serve(actor, spec)
        finally:
            self._placed.discard(actor)
            ray.kill(actor)
            del self._engines[cast(asyncio.Task[None], asyncio.current_task())]
        if spec not in self._engines.values() and self._failed_starts[spec] >= ATTEMPTS:
            del self._failed_starts[spec]
            while failure and self._waiting[spec]:  # no engine is left to serve them, and none can be started
                self._waiting[spec].pop().done.set_exception(ArenaError(f"the engine did not start: {failure}"))
        self._scale()

    async def _start_and_serve(self, actor: Any, spec: EngineSpec) -> str | None:
        """Returns the cause if the engine did not start."""
        units = self._waiting[spec]
        try:
            if not await _ends_while_needed(placed := actor.ping.remote(), units):
                return None
            await placed
            self._placed.add(actor)
            if not units or not await _ends_while_needed(started := actor.start.remote(units[0].work), units):
                return None
            await started
        except RayError as error:
            if (node := node_of(actor)) in live_nodes() and self._bad_nodes.add(node):
                self._say(f"moves to another node: {root_cause(error)}")
            else:
                self._failed_starts[spec] += 1
            return root_cause(error)
        self._failed_starts[spec] = 0
        await self._serve(actor, units)
        return None

    async def _serve(self, actor: Any, units: list[_Unit]) -> None:
        """Until none is left or the engine fails. A lost engine's unit is served again."""
        unit = None
        while unit := await self._take(units, unit):
            try:
                await actor.serve.remote(unit.work)
            except RayError as error:
                unit.attempts += 1
                if isinstance(error, RayTaskError) or unit.attempts == ATTEMPTS:
                    unit.done.set_exception(ArenaError(f"the engine failed: {root_cause(error)}"))
                else:
                    units.append(unit)
                return
            unit.done.set_result(None)

    async def _take(self, units: list[_Unit], last: _Unit | None) -> _Unit | None:
        """Weights that the engine holds come first, and then those that no other engine has begun on."""
        if not units:
            await asyncio.sleep(LINGER_SECONDS)
        while self._expects_more and not any(self._waiting.values()):
            await asyncio.sleep(0.05)
        if not units:
            return None
        same = (unit for unit in units if last and unit.work.model.key == last.work.model.key)
        unit = next(same, None) or next((unit for unit in units if unit.work.model.key not in self._begun), units[0])
        units.remove(unit)
        self._begun.add(unit.work.model.key)
        return unit


async def _ends_while_needed(call: ray.ObjectRef, units: list[_Unit]) -> bool:
    """Wait for a call to end, unless the other engines get through the units first."""
    ending = asyncio.wrap_future(call.future())
    while units and not ending.done():
        await asyncio.wait([ending], timeout=0.2)
    return not ending.cancel()
