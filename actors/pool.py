"""The pool of engine actors. An engine starts when work waits, beside the others, and ends when none does."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, cast

import ray
from ray.exceptions import RayError, RayTaskError

from actors.engine import EngineActor
from actors.mailboxes import Mailboxes
from arena_ray.cluster.bad_nodes import BadNodes
from arena_ray.cluster.capacity import Slot, fullest_node, live_nodes
from arena_ray.cluster.failures import root_cause
from arena_ray.cluster.ray_internals import declare_in_use, node_of, preferring
from arena_ray.cluster.waiting import announcing
from arena_ray.config.schema import Resources
from arena_ray.errors import ArenaError
from arena_ray.events import Done, Failed, Note
from arena_ray.store.files import Store
from arena_ray.work.backlog import Backlog, Order, Part, deliver
from arena_ray.work.toolbox import Toolbox
from arena_ray.work.work import PointWork, Work

ATTEMPTS = 4
LINGER_SECONDS = 1.0
DECLARE_SECONDS = 2.0


class EnginePool:
    """An asynchronous actor that takes no resources. Grading runs here, while the engines go on generating."""

    def __init__(self, store: Store, slot: Slot, resources: Resources, events: Mailboxes) -> None:
        self._store, self._slot, self._events, self._most = store, slot, events, resources.engines
        self._toolbox = Toolbox(store)
        self._awaited: dict[Order, asyncio.Future[None]] = {}
        self._gradings = ThreadPoolExecutor(resources.graders + 1)  # their own, so that no reply waits to be saved
        self._backlogs: dict[Hashable, Backlog] = defaultdict(lambda: Backlog(bool(slot.gpus)))
        self._engines: dict[asyncio.Task[None], Hashable] = {}
        self._placed: set[Any] = set()
        self._bad_nodes = BadNodes(slot)
        self._failed_starts = Counter[Hashable]()
        self._say = lambda text: events.put(Note(f"scoring {text}"))
        self._homes: dict[Any, str | None] = {}
        self._may_linger = False

    async def keep_announcing(self) -> None:
        """Say when work waits and no engine has a slot, for as long as the pool lives."""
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

    async def limit(self, engines: int, may_linger: bool) -> None:
        """Start no engine while there are so many. They may linger if no other work needs their slots."""
        self._most, self._may_linger = engines, may_linger
        self._scale()

    async def run(self, work: Sequence[Work[Any]]) -> None:
        """Each piece has what it needs. Its end is told as an event."""
        await asyncio.gather(*map(self._do, work))

    async def _do(self, work: Work[Any]) -> None:
        try:
            if await asyncio.to_thread(work.is_done, self._store):
                pass
            elif isinstance(work, PointWork):
                await self._on_engines(work)
            else:
                await asyncio.wrap_future(self._gradings.submit(self._toolbox.run, work))
        except Exception as error:
            await self._events.put_async(Failed(work.name, root_cause(error)))
        else:
            await self._events.put_async(Done(work.name))

    async def _on_engines(self, work: PointWork[Any]) -> None:
        order = Order(work)
        answered = self._awaited[order] = asyncio.get_running_loop().create_future()
        self._backlogs[work.tools_key].add(order.whole())
        self._scale()
        await answered
        await asyncio.to_thread(order.save, self._store)

    def _fail(self, parts: Sequence[Part], cause: str) -> None:
        for part in parts:
            if part.order in self._awaited:
                self._awaited.pop(part.order).set_exception(ArenaError(cause))

    def _scale(self) -> None:
        """An actor that cannot be placed yet is the demand that an autoscaler sees."""
        for kind, backlog in self._backlogs.items():
            wanted = backlog.engines_wanted if self._failed_starts[kind] < ATTEMPTS else 0
            while len(self._engines) < self._most and list(self._engines.values()).count(kind) < wanted:
                self._engines[asyncio.create_task(self._run_engine(kind))] = kind

    async def _run_engine(self, kind: Hashable) -> None:
        options = self._slot.options() | {"label_selector": self._bad_nodes.selector()}
        if home := fullest_node(self._slot, Counter(filter(None, self._homes.values())), self._bad_nodes.nodes):
            options["scheduling_strategy"] = preferring(home)
        actor = ray.remote(EngineActor).options(**options).remote(self._store)
        failure = None
        self._homes[actor] = home
        try:
            failure = await self._start_and_serve(actor, kind)
        finally:
            self._placed.discard(actor)
            del self._homes[actor]
            ray.kill(actor)
            del self._engines[cast(asyncio.Task[None], asyncio.current_task())]
        if kind not in self._engines.values() and self._failed_starts[kind] >= ATTEMPTS:
            del self._failed_starts[kind]
            if failure:  # no engine is left to serve them, and none can be started
                self._fail(self._backlogs[kind].take_all(), f"the engine did not start: {failure}")
        self._scale()

    async def _start_and_serve(self, actor: Any, kind: Hashable) -> str | None:
        """Returns the cause if the engine did not start."""
        backlog = self._backlogs[kind]
        try:
            placed = actor.ping.remote()
            if not await _ends_while_needed(placed, backlog):
                return None
            await placed
            self._placed.add(actor)
            self._homes[actor] = node_of(actor)
            began = time.monotonic()
            if not backlog:
                return None
            started = actor.start.remote(backlog.any_work)
            if not await _ends_while_needed(started, backlog):
                return None
            await started
        except RayError as error:
            if (node := node_of(actor)) in live_nodes() and self._bad_nodes.add(node):
                self._say(f"moves to another node: {root_cause(error)}")
            else:
                self._failed_starts[kind] += 1
            return root_cause(error)
        self._failed_starts[kind] = 0
        await self._serve(actor, backlog, time.monotonic() - began)
        return None

    async def _serve(self, actor: Any, backlog: Backlog, start_seconds: float) -> None:
        """Until no work is left or the engine fails. A lost engine's batch is served again."""
        held = None
        while await self._has_work(backlog, start_seconds):
            batch = [part for part in backlog.take(held, len(self._placed)) if part.order in self._awaited]
            if not batch:  # another part of each order has failed
                continue
            held = batch[0].order.work.point
            try:
                tables = await actor.serve.remote([(part.order.work, part.questions) for part in batch])
            except RayError as error:
                for part in (replace(part, attempts=part.attempts + 1) for part in batch):
                    if isinstance(error, RayTaskError) or part.attempts == ATTEMPTS:
                        self._fail([part], f"the engine failed: {root_cause(error)}")
                    else:
                        backlog.add(part)
                return
            for order in deliver(batch, tables):
                if order in self._awaited:
                    self._awaited.pop(order).set_result(None)

    async def _has_work(self, backlog: Backlog, start_seconds: float) -> bool:
        """An idle engine waits for work as long as two starts would take, unless its slot is wanted."""
        idle_since = time.monotonic()
        while not backlog:
            is_wanted = not self._may_linger or len(self._engines) > self._most or any(self._backlogs.values())
            if time.monotonic() - idle_since > LINGER_SECONDS + (0 if is_wanted else 2 * start_seconds):
                return False
            await asyncio.sleep(0.05)
        return True


async def _ends_while_needed(call: ray.ObjectRef, backlog: Backlog) -> bool:
    """Wait for a call to end, unless the other engines get through the backlog first."""
    ending = asyncio.wrap_future(call.future())
    while backlog and not ending.done():
        await asyncio.wait([ending], timeout=0.2)
    return not ending.cancel()
