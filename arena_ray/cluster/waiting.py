"""Saying that work waits for slots, and what holds them."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, Thread

import ray

from arena_ray.cluster import ray_internals
from arena_ray.cluster.capacity import Slot
from arena_ray.cluster.ray_internals import Amounts

LOOK_SECONDS = 5
REPEAT_SECONDS = 60


def holders() -> str:
    """Such as `this sweep's engines hold 2 CPU; job 01000000 (process 71 on 10.0.0.5) holds 8 CPU and 1 GPU`."""
    own = ray.get_runtime_context().get_job_id()
    jobs = ray_internals.jobs()
    held: dict[str, Counter[str]] = defaultdict(Counter)

    def add(job: str, ours: str, amounts: Amounts) -> None:
        held[ours if job == own else f"job {job} ({jobs[job].driver}) holds"].update(amounts)

    for group in ray_internals.groups():
        if group.placed:
            add(group.job, "this sweep's training holds", group.amounts)
    for actor in ray_internals.actors().values():
        add(actor.job, "this sweep's engines hold", actor.amounts)
    in_use = Counter(ray.cluster_resources()) - Counter(ray.available_resources())
    held["short tasks and starting processes hold"] = in_use - sum(held.values(), Counter())
    clauses = [f"{holder} {_amounts(amounts)}" for holder, amounts in sorted(held.items()) if _amounts(amounts)]
    return "; ".join(clauses) or "no node has room for that yet"


def _amounts(amounts: Counter[str]) -> str:
    return " and ".join(f"{amounts[name]:g} {name}" for name in ("CPU", "GPU") if amounts[name] > 0)


def training_waits(slot: Slot, fewest: int) -> bool:
    """Whether the Train job that this process started is without its slots. An elastic one asks once they are free."""
    me = ray.get_runtime_context().get_worker_id()
    actors = ray_internals.actors()
    own = [group for group in ray_internals.groups() if group.creator in actors and actors[group.creator].owner == me]
    if own:
        return not any(group.placed for group in own)
    return slot.count_in([(ray.available_resources(), 1)]) < fewest


@contextmanager
def announcing(waits: Callable[[], bool], wanted: str, say: Callable[[str], None]) -> Iterator[None]:
    """Within the block, a wait that lasts from one look to the next is announced, and again if its cause changes."""
    ended = Event()

    def watch() -> None:
        waited = False
        said = ""
        said_at = -float(REPEAT_SECONDS)
        while not ended.wait(LOOK_SECONDS):
            if not waits():
                waited, said = False, ""
            elif not waited:
                waited = True
            elif (cause := holders()) != said and (not said or time.monotonic() > said_at + REPEAT_SECONDS):
                said = cause
                said_at = time.monotonic()
                say(f"waits for {wanted}: {cause}")

    Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
