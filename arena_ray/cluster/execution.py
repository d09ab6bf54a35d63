"""A sweep's missing work on a connected cluster: the bases, the trials, and then the analysis."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import Thread

import ray
import torch
from ray.util.queue import Queue

from arena_ray.analysis.stored_spectra import analyse_weight
from arena_ray.cluster.analysis import Call, run_tasks
from arena_ray.cluster.capacity import Slot, fewest, find_slot, on_this_node
from arena_ray.cluster.pool import EnginePool
from arena_ray.cluster.training import workers_for
from arena_ray.cluster.trial import Context
from arena_ray.cluster.tuning import run_grid, run_search
from arena_ray.evaluation.probing import probe_points
from arena_ray.events import Event, Failed, Note
from arena_ray.planning import backlog
from arena_ray.planning.planner import Planner
from arena_ray.planning.search import Search
from arena_ray.planning.trial import Trial

ANALYSIS = "analysis"


def execute(
    planner: Planner,
    trials: Sequence[Trial],
    search: Search | None,
    prepare: Callable[[Trial], None],
    notify: Callable[[Event], None],
) -> None:
    resources = planner.sweep.resources
    sizes = [workers_for(x.method, resources) for x in planner.candidates] if trials or search else []
    slot, remark = find_slot(resources, max(map(fewest, sizes), default=1))
    if remark:
        notify(Note(remark))
    if slot.gpus and not torch.version.cuda:
        notify(Note("warning: this torch is a CPU build, so the GPUs that the sweep reserves will not be used"))
    with _context(planner, slot, notify) as context:
        unscored = [arena for arena in planner.arenas.values() if not arena.is_scored(planner.store, arena.base)]
        bases = [_background(lambda x=x: list(context.score(x.key, x.key, [x.base]))) for x in unscored]  # type: ignore[misc]
        if trials:
            run_grid(context, trials)
        if search:
            run_search(context, search, prepare)
        for thread in bases:
            thread.join()
    _analyse(planner, slot, notify)


def _background(work: Callable[[], object]) -> Thread:
    def run() -> None:
        try:
            work()
        except Exception:
            if ray.is_initialized():  # otherwise the sweep was interrupted under it
                raise

    thread = Thread(target=run, daemon=True)
    thread.start()
    return thread


@contextmanager
def _context(planner: Planner, slot: Slot, notify: Callable[[Event], None]) -> Iterator[Context]:
    sweep, arenas = planner.sweep, planner.arenas
    events = Queue(actor_options=on_this_node())
    shards = {key: arena.shards for key, arena in arenas.items()}
    options = on_this_node() | {"max_restarts": 3, "max_task_retries": 3, "max_concurrency": 100_000}
    pool = ray.remote(EnginePool).options(**options).remote(planner.store, shards, slot, sweep.resources, events)
    pool.keep_announcing.remote()
    if isinstance(sweep.resources.workers, tuple):
        pool.keep_declaring.remote()

    def relay() -> None:
        while event := events.get():
            notify(event)

    thread = _background(relay)
    try:
        records, bases = {k: x.record for k, x in arenas.items()}, {k: x.base for k, x in arenas.items()}
        yield Context(planner.store, records, bases, slot, sweep.resources, sweep.eval.max_drop, pool, events)
    finally:
        ray.kill(pool)
        events.put(None)
        thread.join()
        events.shutdown(force=True)


def _analyse(planner: Planner, slot: Slot, notify: Callable[[Event], None]) -> None:
    probes: list[tuple[str, Call]] = [(x.key, (probe_points, *rest)) for x, *rest in backlog.probes(planner)]
    spectra: list[tuple[str, Call]] = [(ANALYSIS, (analyse_weight, *work)) for work in backlog.spectra(planner)]
    if probes or spectra:
        notify(Note(f"analysing: probes of {len(probes)} trials, spectra of {len(spectra)} weights"))
    for owner, failure in run_tasks(planner.store, slot, probes + spectra):
        if failure:
            notify(Failed(owner, f"analysis: {failure}"))
