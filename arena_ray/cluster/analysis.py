"""Spectra and probes as Ray tasks."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import ray
import torch
from ray.exceptions import RayError

from arena_ray.cluster.capacity import Slot
from arena_ray.cluster.failures import root_cause
from arena_ray.store.files import Store

Call = tuple[Callable[..., None], *tuple[Any, ...]]
"""A function that takes the store first, and its other arguments."""


def _call(threads: int, store: Store, function: Callable[..., None], *arguments: Any) -> None:
    store.require_visible()
    torch.set_num_threads(threads)
    function(store, *arguments)


def run_tasks(store: Store, slot: Slot, calls: Iterable[tuple[str, Call]]) -> Iterator[tuple[str, str | None]]:
    """Yield each call's owner as it ends, with the cause if it failed."""
    task = ray.remote(**slot.options())(_call)
    waiting = {task.remote(max(1, int(slot.cpus)), store, *call): owner for owner, call in calls}
    while waiting:
        (done,), _ = ray.wait(list(waiting))
        try:
            failure = ray.get(done)
        except RayError as error:
            failure = root_cause(error)
        yield waiting.pop(done), failure
