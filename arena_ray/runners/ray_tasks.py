"""Work that runs as Ray tasks, in batches that share their tools."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import ray
import torch
from ray.exceptions import RayError

from arena_ray.cluster.bad_nodes import BadNodes, NodeError, starting
from arena_ray.cluster.capacity import Slot
from arena_ray.cluster.failures import root_error
from arena_ray.errors import cause
from arena_ray.events import Done, Failed
from arena_ray.store.files import Store
from arena_ray.work.toolbox import Toolbox
from arena_ray.work.work import Work

CPU_TASK_PIECES = 8


def _run(threads: int, store: Store, work: Sequence[Work[Any]]) -> None:
    # A task is short, so whatever its failure, it is worth a try on another node.
    with starting(store), Toolbox(store) as toolbox:
        torch.set_num_threads(threads)
        for piece in work:
            if not piece.is_done(store):
                toolbox.run(piece)


def run_tasks(store: Store, slot: Slot, work: Iterable[Work[Any]]) -> Iterator[Done | Failed]:
    """Ray starts a new process for every task that takes a GPU, so there each slot gets one long task."""
    task = ray.remote(**slot.options())(_run)
    bad_nodes = BadNodes(slot)
    by_tools = defaultdict(list)
    waiting: dict[ray.ObjectRef, Sequence[Work[Any]]] = {}

    def start(pieces: Sequence[Work[Any]]) -> None:
        waiting[task.options(label_selector=bad_nodes.selector()).remote(slot.threads, store, pieces)] = pieces

    for piece in work:
        by_tools[piece.tools_key].append(piece)
    for group in by_tools.values() if not slot.gpus else [[piece for x in by_tools.values() for piece in x]]:
        size = -(-len(group) // max(1, bad_nodes.slots_elsewhere())) if slot.gpus else CPU_TASK_PIECES
        for first in range(0, len(group), size):
            start(group[first : first + size])
    while waiting:
        (done,), _ = ray.wait(list(waiting))
        pieces = waiting.pop(done)
        try:
            ray.get(done)
            yield from (Done(piece.name) for piece in pieces)
        except RayError as failure:
            error = root_error(failure)
            if len(pieces) > 1:  # in halves, to learn which of them fails
                start(pieces[: len(pieces) // 2])
                start(pieces[len(pieces) // 2 :])
            elif isinstance(error, NodeError) and bad_nodes.add(error.node):
                start(pieces)
            else:
                yield Failed(pieces[0].name, cause(error))
