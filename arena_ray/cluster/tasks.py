"""Work that runs as Ray tasks, in batches that share their tools."""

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
from arena_ray.work.work import Work, batches, missing, run_batch

Batch = Sequence[Work[Any]]


def _run(threads: int, store: Store, group: Sequence[Batch]) -> None:
    with starting(store):  # a task is short, so whatever its failure, it is worth a try on another node
        torch.set_num_threads(threads)
        for batch in group:
            run_batch(store, batch)


def run_tasks(store: Store, slot: Slot, work: Iterable[Work[Any]]) -> Iterator[tuple[Batch, str]]:
    """Yield each batch that fails, with the cause.

    Ray starts a new process for every task that takes a GPU, so there each slot gets one task with many batches.
    """
    task, bad_nodes = ray.remote(**slot.options())(_run), BadNodes(slot)
    waiting: dict[ray.ObjectRef, Sequence[Batch]] = {}

    def start(group: Sequence[Batch]) -> None:
        waiting[task.options(label_selector=bad_nodes.selector()).remote(slot.threads, store, group)] = group

    every = batches(work)
    count = min(len(every), max(1, bad_nodes.slots_elsewhere())) if slot.gpus else len(every)
    for first in range(count):
        start(every[first::count])
    while waiting:
        (done,), _ = ray.wait(list(waiting))
        group = waiting.pop(done)
        try:
            ray.get(done)
        except RayError as failure:
            error = root_error(failure)
            if len(group) > 1:  # one at a time, to learn which of them fails
                for batch in filter(None, (missing(store, batch) for batch in group)):
                    start([batch])
            elif isinstance(error, NodeError) and bad_nodes.add(error.node):
                start(group)
            else:
                yield group[0], cause(error)
