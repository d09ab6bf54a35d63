"""The engines that score. An engine gets a seat when work waits, and goes back to the keeper when none does."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, cast

import ray
from ray.exceptions import RayError, RayTaskError

from actors.engine import Seat
from actors.mailboxes import Mailboxes
from arena_ray.cluster.bad_nodes import BadNodes
from arena_ray.cluster.capacity import Slot, fullest_node, live_nodes
from arena_ray.cluster.failures import root_cause
from arena_ray.cluster.ray_internals import declare_in_use, node_of, preferring
from arena_ray.cluster.waiting import announcing
from arena_ray.config.schema import Resources
from arena_ray.errors import ArenaError
from arena_ray.events import Done, Failed, Note, Starting
from arena_ray.store.files import Store
from arena_ray.work.backlog import Backlog, Order, Part
from arena_ray.work.serving import Feed
from arena_ray.work.toolbox import Toolbox
from arena_ray.work.work import PointWork, Work

ATTEMPTS = 4
LINGER_SECONDS = 1.0
DECLARE_SECONDS = 2.0


class EnginePool:
    """An asynchronous actor that takes no resources. Grading runs here, while the engines go on generating."""

    def __init__(self, store: Store, slot: Slot, resources: Resources, events: Mailboxes, keeper: Any) -> None:
        """`slot` is that of one engine."""
        self._keeper = keeper
        self._store = store
        self._slot = slot
        self._events = events
        self._most = resources.engines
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

    async def limit(self, engines: int) -> None:
        """Start no engine while there are so many."""
        self._most = engines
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
        if home := self._home(await self._keeper.resting_nodes.remote(repr(kind))):
            options["scheduling_strategy"] = preferring(home)
        seat = ray.remote(Seat).options(**options).remote()
        failure = None
        self._homes[seat] = home
        try:
            failure = await self._start_and_serve(seat, kind)
        finally:
            self._placed.discard(seat)
            del self._homes[seat]
            ray.kill(seat)
            del self._engines[cast(asyncio.Task[None], asyncio.current_task())]
        if kind not in self._engines.values() and self._failed_starts[kind] >= ATTEMPTS:
            del self._failed_starts[kind]
            if failure:  # no engine is left to serve them, and none can be started
                self._fail(self._backlogs[kind].take_all(), f"the engine did not start: {failure}")
        self._scale()

    def _home(self, resting: Sequence[str]) -> str | None:
        """Returns the node for one more seat. One on which an engine sleeps spares a start."""
        claimed = Counter(home for seat, home in self._homes.items() if home and seat not in self._placed)
        unclaimed = Counter(resting) - claimed
        homes = Counter(filter(None, self._homes.values()))
        return next(iter(unclaimed), None) or fullest_node(self._slot, homes, self._bad_nodes.nodes)

    async def _start_and_serve(self, seat: Any, kind: Hashable) -> str | None:
        """Returns the cause if the engine did not start. The keeper ends an engine that is not given back."""
        backlog = self._backlogs[kind]
        try:
            placed = seat.place.remote(self._slot.threads)
            if not await _ends_while_needed(placed, backlog):
                return None
            place = await placed
            self._placed.add(seat)
            self._homes[seat] = place.node
            if not backlog:
                return None
            work = backlog.any_work
            engine, is_new = await self._keeper.borrow.remote(repr(kind), place)
            if is_new and not await self._has_started(engine, work, backlog):
                return None
        except RayError as error:
            if (node := node_of(seat)) in live_nodes() and self._bad_nodes.add(node):
                self._say(f"moves to another node: {root_cause(error)}")
            else:
                self._failed_starts[kind] += 1
            return root_cause(error)
        self._failed_starts[kind] = 0
        is_sound = await self._serve(engine, Feed(backlog))
        await (self._keeper.give_back if is_sound else self._keeper.discard).remote(engine)
        return None

    async def _has_started(self, engine: Any, work: PointWork[Any], backlog: Backlog) -> bool:
        """It is given up if the other engines get through the backlog first."""
        await self._events.put_async(Starting(repr(engine), "an engine"))
        try:
            started = engine.start.remote(work)
            if await _ends_while_needed(started, backlog):
                await started
                return True
            return False
        finally:
            await self._events.put_async(Starting(repr(engine), None))

    async def _serve(self, engine: Any, feed: Feed) -> bool:
        """Returns True when no work is left, and False if the engine fails. A lost engine's parts are served again."""
        while feed.begun or await _has_work(feed.backlog):
            parts = feed.take(len(self._placed))
            batch = feed.begin([part for part in parts if part.order in self._awaited])  # others' orders have failed
            if not feed.begun:
                continue
            try:
                tables = await engine.serve.remote(batch)
            except RayError as error:
                for part in (replace(part, attempts=part.attempts + 1) for part in feed.abandon()):
                    if isinstance(error, RayTaskError) or part.attempts == ATTEMPTS:
                        self._fail([part], f"the engine failed: {root_cause(error)}")
                    else:
                        feed.backlog.add(part)
                return False
            for order in feed.deliver(tables):
                if order in self._awaited:
                    self._awaited.pop(order).set_result(None)
        return True


async def _has_work(backlog: Backlog) -> bool:
    """An idle engine keeps its seat for a moment, in which the next point's work may come."""
    deadline = time.monotonic() + LINGER_SECONDS
    while not backlog and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
    return bool(backlog)


async def _ends_while_needed(call: ray.ObjectRef, backlog: Backlog) -> bool:
    """Wait for a call to end, unless the other engines get through the backlog first."""
    ending = asyncio.wrap_future(call.future())
    while backlog and not ending.done():
        await asyncio.wait([ending], timeout=0.2)
    return not ending.cancel()
