"""Nodes on which work cannot start, and keeping later work off them."""

import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from arena_ray.cluster.capacity import NODE_LABEL, Slot, live_nodes
from arena_ray.errors import ArenaError, cause
from arena_ray.models.allocator import keep_freed_memory
from arena_ray.store.files import Store


class NodeError(ArenaError):
    """Work failed before it began, so another node may do better."""

    def __init__(self, message: str, node: str) -> None:
        super().__init__(message, node)
        self.message, self.node = message, node

    def __str__(self) -> str:
        return self.message


@contextmanager
def starting(store: Store) -> Iterator[None]:
    """Check the storage, and get the GPU or the CPU ready. What fails here or in the block is laid to this node."""
    try:
        store.require_visible()
        if not os.environ.get("CUDA_VISIBLE_DEVICES"):
            keep_freed_memory()
        elif "torch" in sys.modules:
            from arena_ray.models.decoder import require_gpu

            require_gpu()
        yield
    except Exception as error:
        message = cause(error) if platform.node() in cause(error) else f"{cause(error)} (on {platform.node()})"
        raise NodeError(message, ray.get_runtime_context().get_node_id()) from error


class BadNodes:
    """For work that takes so many slots."""

    def __init__(self, slot: Slot, count: int = 1) -> None:
        self._slot, self._count = slot, count
        self.nodes: set[str] = set()

    def add(self, node: str) -> bool:
        """Returns whether there are nodes left that could do the work."""
        self.nodes.add(node)
        return self.slots_elsewhere() >= self._count

    def slots_elsewhere(self) -> int:
        return int(self._slot.count_in([(amounts, 1) for x, amounts in live_nodes().items() if x not in self.nodes]))

    def selector(self) -> dict[str, str]:
        """Ray's label selector for the other nodes. It is empty if they are too few for the work."""
        if self.nodes and self.slots_elsewhere() >= self._count:
            return {NODE_LABEL: f"!in({','.join(sorted(self.nodes))})"}
        return {}
