"""The runner that needs no Ray. It does one thing at a time, with every core, and keeps its tools between pieces."""

import errno
import gc
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch

from arena_ray.errors import cause
from arena_ray.events import Done, Failed, Note, Starting, Stepped
from arena_ray.models.allocator import release_freed_memory
from arena_ray.models.decoder import default_device
from arena_ray.store.files import Store
from arena_ray.work.backlog import Backlog, Order
from arena_ray.work.graph import Graph
from arena_ray.work.serving import Feed, Serving
from arena_ray.work.toolbox import Toolbox
from arena_ray.work.train import Training
from arena_ray.work.work import PointWork, Work

SHORT_SECONDS = 8


class LocalRunner:
    """Of what is ready, it grades first, then generates, then trains, then analyses. So scores show early.

    It has one engine, which sleeps while anything else uses the GPU, and which also samples for GRPO. Work for another
    engine, such as a judge's, waits until nothing is left to train.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._toolbox = Toolbox(store)
        self._serving = Serving(store, self._toolbox)
        self._released = time.monotonic()

    def __enter__(self) -> Self:
        gc.freeze()  # the libraries and the sweep's rows need no search at each release of memory
        return self

    def __exit__(self, *_: object) -> None:
        gc.unfreeze()
        self._toolbox.__exit__()
        self._release()

    def run(self, graph: Graph) -> None:
        queues: dict[str, dict[Hashable, list[Any]]] = defaultdict(lambda: defaultdict(list))
        feeds: dict[Hashable, Feed] = defaultdict(lambda: Feed(Backlog(default_device().type == "cuda")))
        with torch.random.fork_rng(devices=[]):  # training seeds it
            while graph:
                for piece in graph.take_ready():
                    if isinstance(piece, PointWork):
                        feeds[piece.tools_key].backlog.add(Order(piece).whole())
                    else:
                        queues[piece.runs_on][piece.tools_key].append(piece)
                feed = self._next_feed(feeds, has_training=bool(queues["workers"]))
                if piece := _take(queues["graders"]):
                    self._do(piece, partial(self._toolbox.run, piece), graph)
                elif feed:
                    self._serve(feed, graph)
                elif training := _take(queues["workers"]):
                    self._do(training, partial(self._train, training, graph), graph)
                    self._release()
                else:
                    piece = _take(queues["task"])
                    self._toolbox.rest_engine()
                    self._do(piece, partial(self._toolbox.run, piece), graph)
        self._serving.cancel()
        self._toolbox.put_away("task")
        self._release()

    def _next_feed(self, feeds: dict[Hashable, Feed], has_training: bool) -> Feed | None:
        waiting = {key: feed for key, feed in feeds.items() if feed.begun or feed.backlog}
        running = self._toolbox.engine_key
        if running in waiting:
            return waiting[running]
        if running is not None and has_training:
            return None
        return next(iter(waiting.values()), None)

    def _do(self, piece: Work[Any], action: Callable[[], None], graph: Graph) -> None:
        """Another driver may have stored the piece meanwhile."""
        try:
            if not piece.is_done(self._store):
                action()
        except Exception as error:
            _fail([piece], error, graph)
        graph.tell(Done(piece.name))

    def _serve(self, feed: Feed, graph: Graph) -> None:
        parts = feed.take(engines=1)
        try:
            for piece in (part.order.work for part in parts):
                if piece.is_done(self._store):
                    graph.tell(Done(piece.name))
            batch = feed.begin([part for part in parts if part.order.work.name in graph.pending])
            if batch:
                with self._announced(batch[0][1].tools_key, graph):
                    self._toolbox.tools_for(batch[0][1])
            answered = feed.deliver(self._serving.serve(batch)) if feed.begun else []
        except Exception as error:
            self._serving.cancel()
            return _fail([part.order.work for part in (*parts, *feed.abandon())], error, graph)
        for order in answered:
            self._do(order.work, partial(order.save, self._store), graph)

    @contextmanager
    def _announced(self, engine_key: Hashable, graph: Graph) -> Iterator[None]:
        """Around the first use of an engine."""
        is_new = engine_key != self._toolbox.engine_key
        if is_new:
            graph.tell(Starting("engine", "an engine"))
        try:
            yield
        finally:
            if is_new:
                graph.tell(Starting("engine", None))

    def _train(self, training: Training, graph: Graph) -> None:
        sampler = None
        if spec := training.rollout_engine():
            with self._announced(spec, graph):
                sampler = self._toolbox.engine(spec)
        self._toolbox.rest_engine()
        self._release()
        with training.tools(self._store) as tools:
            tools = replace(tools, on_step=lambda *step: graph.tell(Stepped(training.name, *step)), sampler=sampler)
            training.within_memory(
                lambda attempt: attempt.run(self._store, tools), lambda text: graph.tell(Note(text, training.name))
            )

    def _release(self) -> None:
        """It takes a third of a second, and short work leaves little to release. On a GPU, none can be spared."""
        if default_device().type == "cuda" or time.monotonic() - self._released > SHORT_SECONDS:
            release_freed_memory()
            self._released = time.monotonic()


def _take(by_tools: dict[Hashable, list[Any]]) -> Any:
    """Returns the next piece, or None. Those that share their tools come one after another."""
    for key, pieces in by_tools.items():
        if len(pieces) == 1:
            del by_tools[key]
        return pieces.pop(0)
    return None


def _fail(pieces: Sequence[Work[Any]], error: Exception, graph: Graph) -> None:
    """A full disk ends the run, as every later piece would fail too."""
    if getattr(error, "errno", None) == errno.ENOSPC:
        raise error
    traceback.print_exc()
    for piece in pieces:
        graph.tell(Failed(piece.name, cause(error)))
