"""Work that runs as Ray tasks: one task for each batch that shares its tools."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import ray
import torch
from ray.exceptions import RayError

from arena_ray.cluster.bad_nodes import BadNodes, NodeError, starting
from arena_ray.cluster.capacity import Slot
from arena_ray.cluster.failures import root_error
from arena_ray.errors import cause
from arena_ray.store.files import Store
from arena_ray.work.work import Work, batches, run_batch

Batch = Sequence[Work[Any]]


def _run(threads: int, store: Store, batch: Batch) -> None:
    with starting(store):  # a task is short, so whatever its failure, it is worth a try on another node
        torch.set_num_threads(threads)
        run_batch(store, batch)


def run_tasks(store: Store, slot: Slot, work: Iterable[Work[Any]]) -> Iterator[tuple[Batch, str]]:
    """Yield each batch that fails, with the cause."""
    task, bad_nodes = ray.remote(**slot.options())(_run), BadNodes(slot)

    def start(batch: Batch) -> ray.ObjectRef:
        return task.options(label_selector=bad_nodes.selector()).remote(slot.threads, store, batch)

    waiting = {start(batch): batch for batch in batches(work)}
    while waiting:
        (done,), _ = ray.wait(list(waiting))
        batch = waiting.pop(done)
        try:
            ray.get(done)
        except RayError as failure:
            error = root_error(failure)
            if isinstance(error, NodeError) and bad_nodes.add(error.node):
                waiting[start(batch)] = batch
            else:
                yield batch, cause(error)
