"""An engine as a Ray actor. Whatever it imports comes with the work that it is given."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import pyarrow as pa

from arena_ray.cluster.bad_nodes import starting
from arena_ray.store.files import Store
from arena_ray.work.work import PointWork


class EngineActor:
    def __init__(self, store: Store) -> None:
        self._store, self._stack = store, ExitStack()

    def ping(self) -> None:
        """Returns once it has its slot."""

    def start(self, work: PointWork[Any]) -> None:
        with starting(self._store):
            self._tools = self._stack.enter_context(work.tools(self._store))

    def serve(self, batch: Sequence[tuple[PointWork[Any], range]]) -> list[pa.Table]:
        """Work that is done whole stores its own result. Of parts, the tables are returned."""
        first, _ = batch[0]
        if first.division:
            return first.run_parts(self._store, self._tools, batch)
        first.run(self._store, self._tools)
        return []
