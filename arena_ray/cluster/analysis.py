"""Spectra and probes as Ray tasks."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import ray
import torch
from ray.exceptions import RayError

from arena_ray.cluster.bad_nodes import BadNodes, NodeError, starting
from arena_ray.cluster.capacity import Slot
from arena_ray.cluster.failures import root_error
from arena_ray.errors import cause
from arena_ray.store.files import Store

Call = tuple[Callable[..., None], *tuple[Any, ...]]
"""A function that takes the store first, and its other arguments."""


def _call(threads: int, store: Store, function: Callable[..., None], *arguments: Any) -> None:
    with starting(store):  # a task is short, so whatever its failure, it is worth a try on another node
        torch.set_num_threads(threads)
        function(store, *arguments)


def run_tasks(store: Store, slot: Slot, calls: Iterable[tuple[str, Call]]) -> Iterator[tuple[str, str | None]]:
    """Yield each call's owner as it ends, with the cause if it failed."""
    task, bad_nodes = ray.remote(**slot.options())(_call), BadNodes(slot)

    def start(call: Call) -> ray.ObjectRef:
        return task.options(label_selector=bad_nodes.selector()).remote(slot.threads, store, *call)

    waiting = {start(call): (owner, call) for owner, call in calls}
    while waiting:
        (done,), _ = ray.wait(list(waiting))
        owner, call = waiting.pop(done)
        try:
            yield owner, ray.get(done)
        except RayError as failure:
            error = root_error(failure)
            if isinstance(error, NodeError) and bad_nodes.add(error.node):
                waiting[start(call)] = owner, call
            else:
                yield owner, cause(error)
