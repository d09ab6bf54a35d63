"""The runner on Ray. Tune fans out the training runs, a pool of actors scores, and analysis runs as tasks."""

import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from threading import Event as Flag
from threading import Thread
from typing import Any, Self

import ray
import torch
from ray.util.queue import Queue

from actors.pool import EnginePool
from arena_ray.cluster.capacity import fewest, find_slot, most_slots, on_this_node
from arena_ray.cluster.failures import root_cause
from arena_ray.config.schema import Resources
from arena_ray.events import Done, Event, Failed, Note
from arena_ray.runners.ray_tasks import run_tasks
from arena_ray.runners.train_jobs import fit, workers_for
from arena_ray.runners.tuning import Context, Trials
from arena_ray.store.files import Store
from arena_ray.work.graph import Graph, trainings_behind
from arena_ray.work.work import Work


class RayRunner:
    """One thread, the dispatcher, is told every event in turn, and hands out what has become ready."""

    def __init__(
        self,
        store: Store,
        resources: Resources,
        scores_of: Callable[[str], dict[str, float]],
        fit: Callable[..., None] = fit,
    ) -> None:
        self._store, self._resources, self._scores_of, self._fit = store, resources, scores_of, fit
        self._dispatcher, self._events = ThreadPoolExecutor(1), Queue(actor_options=on_this_node())
        self._relay = _background(self._relay_events)
        self._pool: Any = None
        self._fault: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._events.put(None)
        self._relay.join()
        self._dispatcher.shutdown(cancel_futures=True)
        if self._pool:
            ray.kill(self._pool)
        self._events.shutdown(force=True)

    def run(self, graph: Graph) -> None:
        trainings: list[Any] = [piece for piece in graph.pending.values() if piece.runs_on == "workers"]
        self._choose_slot(
            graph, max((fewest(workers_for(x.job.method, self._resources)) for x in trainings), default=1)
        )
        self._graph, self._ended, self._tasks = graph, Flag(), list[Work[Any]]()
        self._untrained = {piece.name for piece in trainings}
        self._scoring = defaultdict[str | None, set[str]](set)  # by the run that it scores; the bases' under None
        for name, piece in graph.pending.items():
            if piece.runs_on in ("engine", "graders"):
                self._scoring[next(trainings_behind(piece), None)].add(name)
        self._trials = Trials(Context(self._store, self._slot, self._resources, self._events, self._fit), self._tell)
        self._has_analysis = any(piece.runs_on == "task" for piece in graph.pending.values())
        self._leave_room()
        self._tell(None)
        if trainings:
            self._trials.run()
        self._ended.wait()
        if self._fault:
            raise self._fault

    def _choose_slot(self, graph: Graph, workers: int) -> None:
        self._slot, remark = find_slot(self._resources, workers)
        if self._pool:
            return
        if remark:
            graph.tell(Note(remark))
        if self._slot.gpus and not torch.version.cuda:
            graph.tell(Note("warning: this torch is a CPU build, so the GPUs that the sweep reserves will not be used"))
        options = on_this_node() | {"max_restarts": 3, "max_task_retries": 3, "max_concurrency": 100_000}
        self._pool = (
            ray.remote(EnginePool).options(**options).remote(self._store, self._slot, self._resources, self._events)
        )
        self._pool.keep_announcing.remote()
        if isinstance(self._resources.workers, tuple):
            self._pool.keep_declaring.remote()

    def _relay_events(self) -> None:
        while event := self._events.get():
            self._tell(event)

    def _tell(self, event: Event | None) -> None:
        """From any thread."""
        self._dispatcher.submit(self._dispatch, event)

    def _dispatch(self, event: Event | None) -> None:
        try:
            if event:
                self._graph.tell(event)
            if event is None or isinstance(event, Done | Failed):
                self._hand_out(self._graph.take_ready())
                self._follow_trials()
        except Exception as error:
            self._fault = error
        if self._fault or not self._graph:
            self._trials.close()
            self._ended.set()

    def _hand_out(self, ready: Sequence[Work[Any]]) -> None:
        by_point = defaultdict(list)
        for piece in ready:
            if piece.runs_on == "workers":
                self._trials.add(piece)
            elif piece.runs_on == "task":
                self._tasks.append(piece)
            else:
                by_point[piece.point].append(piece)
        for pieces in by_point.values():
            self._pool.run.remote(pieces).future().add_done_callback(partial(self._on_pool_return, pieces))
        if trained := {name for name in self._untrained if name not in self._graph.pending}:
            self._untrained -= trained
            self._trials.give_up_places(trained, is_last=not self._untrained)
            self._leave_room()
        if self._tasks and not self._untrained:  # they would take the slots of training
            _background(partial(self._analyse, self._tasks))
            self._tasks = []

    def _follow_trials(self) -> None:
        """A trial ends once its points and the bases are scored."""
        for name in self._trials.awaiting_scores():
            if not any(piece in self._graph.pending for run in (name, None) for piece in self._scoring[run]):
                try:
                    scores = self._scores_of(name)
                except Exception:
                    traceback.print_exc()
                    scores = {}
                self._trials.report(name, scores)

    def _leave_room(self) -> None:
        """An engine that took one slot of a job's would idle the others, so engines get whole jobs' worth."""
        resources, workers = self._resources, fewest(self._resources.workers)
        spare = most_slots(self._slot) - workers * min(len(self._untrained), resources.trials)
        if self._untrained:
            self._pool.limit.remote(int(min(resources.engines, max(workers, spare))), spare >= workers)
        else:
            self._pool.limit.remote(resources.engines, spare > resources.engines or not self._has_analysis)

    def _on_pool_return(self, pieces: Sequence[Work[Any]], call: Future[None]) -> None:
        """The pool tells of each piece itself, unless it is lost."""
        if (error := call.exception()) and self._relay.is_alive():
            for piece in pieces:
                self._tell(Failed(piece.name, root_cause(error)))

    def _analyse(self, work: Sequence[Work[Any]]) -> None:
        try:
            for event in run_tasks(self._store, self._slot, work):
                self._tell(event)
        except Exception as error:
            for piece in work if self._relay.is_alive() else ():
                self._tell(Failed(piece.name, root_cause(error)))


def _background(work: Callable[[], None]) -> Thread:
    (thread := Thread(target=work, daemon=True)).start()
    return thread
