"""The runner that needs no Ray. It does one thing at a time, with every core, and keeps its tools between pieces."""

import errno
import time
import traceback
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

import torch

from arena_ray.errors import cause
from arena_ray.events import Done, Failed, Note, Stepped
from arena_ray.models.allocator import release_freed_memory
from arena_ray.store.files import Store
from arena_ray.work.graph import Graph
from arena_ray.work.train import Training
from arena_ray.work.work import CPU_BATCH_TOKENS, PointWork, Work

ORDER = ("graders", "engine", "workers", "task")
"""Of what is ready. Each point's scores show as early as they can."""
SHORT_SECONDS = 8


class LocalRunner:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._tools: dict[str, tuple[Hashable, Any, ExitStack]] = {}
        self._released = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for kind in list(self._tools):
            self._put_away(kind)
        self._release()

    def run(self, graph: Graph) -> None:
        queues: dict[str, dict[Hashable, list[Work[Any]]]] = {kind: defaultdict(list) for kind in ORDER}
        with torch.random.fork_rng(devices=[]):  # training seeds it
            while graph:
                for piece in graph.take_ready():
                    loaded = piece.point if piece.runs_on == "engine" else ""
                    queues[piece.runs_on][piece.tools_key, loaded].append(piece)
                queue = next(queue for queue in queues.values() if queue)
                batch = _take_batch(queue[first := next(iter(queue))])
                if not queue[first]:
                    del queue[first]
                self._attempt(batch, graph)
        self._put_away("task")

    def _attempt(self, batch: Sequence[Work[Any]], graph: Graph) -> None:
        """A full disk ends the run, as every later piece would fail too."""
        try:
            if lacking := [piece for piece in batch if not piece.is_done(self._store)]:
                self._do(lacking, graph)
        except Exception as error:
            if getattr(error, "errno", None) == errno.ENOSPC:
                raise
            traceback.print_exc()
            for piece in batch:
                graph.tell(Failed(piece.name, cause(error)))
        for piece in batch:
            graph.tell(Done(piece.name))

    def _do(self, batch: Sequence[Any], graph: Graph) -> None:
        if (first := batch[0]).runs_on == "workers":
            self._release()
            self._train(first, graph)
            self._release()
        elif len(batch) == 1:
            first.run(self._store, self._tools_for(first))
        else:
            parts = [(piece, range(piece.division[0])) for piece in batch]
            for piece, table in zip(batch, first.run_parts(self._store, self._tools_for(first), parts), strict=True):
                piece.save(self._store, [table])

    def _train(self, training: Training, graph: Graph) -> None:
        with training.tools(self._store) as tools:
            tools = replace(tools, on_step=lambda *step: graph.tell(Stepped(training.name, *step)))
            try:
                return training.run(self._store, tools)
            except torch.OutOfMemoryError:
                smaller, words = training.with_smaller_passes()
            graph.tell(Note(words, training.name))
            smaller.run(self._store, tools)

    def _tools_for(self, piece: Work[Any]) -> Any:
        kind = piece.runs_on
        if kind not in self._tools or self._tools[kind][0] != piece.tools_key:
            self._put_away(kind)
            tools = (stack := ExitStack()).enter_context(piece.tools(self._store))
            self._tools[kind] = piece.tools_key, tools, stack
        return self._tools[kind][1]

    def _release(self) -> None:
        """It takes a third of a second, and short work leaves little to release."""
        if time.monotonic() - self._released > SHORT_SECONDS:
            release_freed_memory()
            self._released = time.monotonic()

    def _put_away(self, kind: str) -> None:
        if kind in self._tools:
            self._tools.pop(kind)[2].close()


def _take_batch(waiting: list[Work[Any]]) -> list[Work[Any]]:
    """The first piece, with the shards that can join it. Small products gain little from a second core."""
    sizes = [piece.division if isinstance(piece, PointWork) else None for piece in waiting[:64]]
    taken, tokens = [], 0
    for place, size in enumerate(sizes if sizes[0] else ()):
        if size and tokens < CPU_BATCH_TOKENS:
            taken.append(place)
            tokens += size[0] * size[1]
    return [waiting.pop(place) for place in reversed(taken or [0])][::-1]
