"""An engine as a Ray actor. Whatever it imports comes with the work that it is given."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from arena_ray.cluster.bad_nodes import starting
from arena_ray.store.files import Store
from arena_ray.work.backlog import serve
from arena_ray.work.toolbox import Toolbox
from arena_ray.work.work import PointWork


class EngineActor:
    """Holds one engine in one slot, and serves the batches that the pool hands it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._toolbox = Toolbox(store)

    def ping(self) -> None:
        """Returns once it has its slot."""

    def start(self, work: PointWork[Any]) -> None:
        with starting(self._store):
            self._toolbox.tools_for(work)

    def serve(self, batch: Sequence[tuple[PointWork[Any], range]]) -> list[pa.Table]:
        return serve(self._store, self._toolbox, batch)
