"""The runner on Ray. Tune fans out the training runs, a pool of actors scores, and analysis runs as tasks."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from threading import Event as Flag
from threading import Thread
from typing import Any, Self, cast

import ray
import torch

from actors.keeper import Keeper
from actors.mailboxes import Mailboxes
from actors.pool import EnginePool
from arena_ray.cluster.capacity import fewest, find_slot, most_slots, on_this_node
from arena_ray.cluster.failures import root_cause
from arena_ray.config.schema import Resources
from arena_ray.events import Done, Event, Failed, Note
from arena_ray.runners.ray_tasks import run_tasks
from arena_ray.runners.train_jobs import Site, fit, workers_for
from arena_ray.runners.tuning import Context, TrialErred, Trials
from arena_ray.store.files import Store
from arena_ray.work.graph import Graph
from arena_ray.work.train import Training
from arena_ray.work.work import Work


class RayRunner:
    """One thread, the dispatcher, is told every event in turn, and hands out what has become ready."""

    def __init__(self, store: Store, resources: Resources, tune_folder: str, fit: Callable[..., None] = fit) -> None:
        self._store = store
        self._resources = resources
        self._tune_folder = tune_folder
        self._fit = fit
        self._dispatcher = ThreadPoolExecutor(1)
        self._mail = Mailboxes(on_this_node())
        self._relay = _background(self._relay_events)
        self._keeper = ray.remote(Keeper).options(**on_this_node(), max_restarts=3, max_task_retries=3).remote(store)
        self._pool: Any = None
        self._fault: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._mail.put(None)
        self._relay.join()
        self._dispatcher.shutdown(cancel_futures=True)
        if self._pool:
            ray.kill(self._pool)
        ray.kill(self._keeper)
        self._mail.close()

    def run(self, graph: Graph) -> None:
        trainings: list[Any] = [piece for piece in graph.pending.values() if piece.runs_on == "workers"]
        workers = [fewest(workers_for(training.trained.method, self._resources)) for training in trainings]
        self._choose_slot(graph, max(workers, default=1))
        self._graph = graph
        self._ended = Flag()
        self._tasks: list[Work[Any]] = []
        self._untrained = {piece.name for piece in trainings}
        site = Site(self._store, self._slot, self._resources, self._keeper)
        self._job_slots = max(map(site.slots_of, trainings), default=1)
        self._trials_at_once = self._resources.trials
        if any(map(site.rollout_engines, trainings)):  # or their trainers could take the slots that the engines need
            self._trials_at_once = int(max(1, min(self._trials_at_once, most_slots(self._slot) // self._job_slots)))
        context = Context(site, self._trials_at_once, self._mail, self._fit)
        self._trials = Trials(context, self._tune_folder, self._tell)
        self._leave_room()
        self._tell(None)
        if trainings:
            self._trials.run()
        self._ended.wait()
        self._dispatcher.submit(lambda: None).result()  # Tune's last table may still be on its way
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
        engine_slot = self._slot.times(self._resources.engine_gpus)
        arguments = self._store, engine_slot, self._resources, self._mail, self._keeper
        self._pool = ray.remote(EnginePool).options(**options).remote(*arguments)
        self._pool.keep_announcing.remote()
        if isinstance(self._resources.workers, tuple):
            self._pool.keep_declaring.remote()

    def _relay_events(self) -> None:
        while event := self._mail.take():
            self._tell(event)

    def _tell(self, event: Event | TrialErred | None) -> None:
        """Any thread may call this."""
        self._dispatcher.submit(self._dispatch, event)

    def _dispatch(self, event: Event | TrialErred | None) -> None:
        try:
            if isinstance(event, TrialErred):
                if event.work in self._graph.pending:
                    self._trials.restart(cast(Training, self._graph.pending[event.work]))
            elif event:
                self._graph.tell(event)
            if event is None or isinstance(event, Done | Failed):
                self._hand_out(self._graph.take_ready())
        except Exception as error:
            self._fault = error
        if self._fault or not self._graph:
            self._trials.close()
            self._ended.set()

    def _hand_out(self, ready: Sequence[Work[Any]]) -> None:
        by_point = defaultdict(list)
        for piece in ready:
            if piece.runs_on == "workers":
                self._trials.add(cast(Training, piece))
            elif piece.runs_on == "task":
                self._tasks.append(piece)
            else:
                by_point[piece.point].append(piece)
        for pieces in by_point.values():
            self._pool.run.remote(pieces).future().add_done_callback(partial(self._on_pool_return, pieces))
        if trained := {name for name in self._untrained if name not in self._graph.pending}:
            self._untrained -= trained
            self._leave_room()
        if not self._untrained:
            self._trials.close()
        if self._tasks and not self._untrained:  # they would take the slots of training
            _background(partial(self._analyse, self._tasks))
            self._tasks = []

    def _leave_room(self) -> None:
        """An engine that took one slot of a job's would idle the others, so engines get whole jobs' worth."""
        engines = self._resources.engines
        if self._untrained:
            spare = most_slots(self._slot) - self._job_slots * min(len(self._untrained), self._trials_at_once)
            engines = int(min(engines, max(1, max(self._job_slots, spare) / self._resources.engine_gpus)))
        self._pool.limit.remote(engines)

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
            if self._relay.is_alive():
                for piece in work:
                    self._tell(Failed(piece.name, root_cause(error)))


def _background(work: Callable[[], None]) -> Thread:
    thread = Thread(target=work, daemon=True)
    thread.start()
    return thread
