"""A plan's missing work on a connected cluster: the bases and the trials, and then whatever runs as tasks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from threading import Semaphore, Thread

import ray
import torch
from ray.util.queue import Queue

from arena_ray.cluster.capacity import Slot, fewest, find_slot, most_slots, on_this_node
from arena_ray.cluster.pool import EnginePool
from arena_ray.cluster.tasks import run_tasks
from arena_ray.cluster.training import fit, workers_for
from arena_ray.cluster.trial import Context, grade, grade_if_trained
from arena_ray.cluster.tuning import run_trials
from arena_ray.config.schema import Resources
from arena_ray.events import Event, Failed, Note
from arena_ray.methods import Method
from arena_ray.planning.plan import Arena, Trial
from arena_ray.store.files import Store
from arena_ray.work.work import missing, ready

Notify = Callable[[Event], None]
_MARK = "caught up"


def choose_slot(resources: Resources, to_train: Iterable[Method], notify: Notify) -> Slot:
    slot, remark = find_slot(resources, max((fewest(workers_for(x, resources)) for x in to_train), default=1))
    if remark:
        notify(Note(remark))
    if slot.gpus and not torch.version.cuda:
        notify(Note("warning: this torch is a CPU build, so the GPUs that the sweep reserves will not be used"))
    return slot


class Execution:
    """Scoring runs in the background, beside whatever stage comes next. `wait` returns when all of it is told."""

    def __init__(self, context: Context, notify: Notify) -> None:
        self._context, self._notify, self._caught_up = context, notify, Semaphore(0)
        self._scoring: list[Thread] = []

    def relay(self) -> None:
        try:
            while event := self._context.events.get():
                if event == _MARK:
                    self._caught_up.release()
                else:
                    self._notify(event)
        finally:  # if telling fails, nobody is left waiting for it
            self._caught_up.release(2**20)

    def wait(self) -> None:
        while self._scoring:
            self._scoring.pop().join()
        self._context.events.put(_MARK)
        self._caught_up.acquire()

    def score(self, owners: Sequence[Arena | Trial]) -> None:
        """Arenas' bases, and trials that have their checkpoints."""
        self._scoring.append(_background(partial(grade, owners, self._context)))

    def train_and_score(self, trials: Sequence[Trial], bases: Sequence[Arena] = ()) -> None:
        """Returns when all are trained. A trial gives up its place to the next while it is being scored."""
        store = self._context.store
        lacking = {piece.name for piece in missing(store, (piece for trial in trials for piece in trial.trainings))}
        untrained = {trial.key: trial for trial in trials if any(x.name in lacking for x in trial.trainings)}

        def on_trained(trial: Trial) -> None:
            del untrained[trial.key]
            self._leave_room_for(len(untrained))
            self._scoring.append(_background(partial(grade_if_trained, trial, self._context)))

        self._leave_room_for(len(untrained))
        self.score([*bases, *(trial for trial in trials if trial.key not in untrained)])
        if untrained:
            run_trials(self._context, iter(list(untrained.values())), on_trained)

    def _leave_room_for(self, trials: int) -> None:
        """An engine that took one slot of a job's would idle the others, so engines get whole jobs' worth."""
        resources = self._context.resources
        workers = fewest(resources.workers)
        spare = most_slots(self._context.slot) - workers * min(trials, resources.trials)
        self._context.pool.limit.remote(
            int(min(resources.engines, max(workers, spare))) if trials else resources.engines
        )

    def search(self, trials: Iterator[Trial], bases: Sequence[Arena]) -> None:
        """Each trial keeps its place until it is scored, so that the next is suggested from its scores."""
        self.score(bases)
        if first := next(trials, None):
            run_trials(self._context, chain([first], trials), None)

    def analyse(self, trials: Sequence[Trial]) -> None:
        """The work that runs as tasks, of the trials that have their checkpoints."""
        store = self._context.store
        owned = [(trial.key, piece) for trial in trials for piece in trial.work if piece.runs_on == "task"]
        if work := ready(store, missing(store, (piece for _, piece in owned))):
            self._notify(Note(f"measurements of drift or spectra to take: {len(work)}"))
        owners = {piece.name: owner for owner, piece in owned}
        for batch, failure in run_tasks(store, self._context.slot, work):
            self._notify(Failed(owners[batch[0].name], f"analysis: {failure}", tuple(x.name for x in batch)))

    def grade_rounds(self, rounds: Iterator[Sequence[Trial]]) -> None:
        """The engines stay up between rounds."""
        ray.get(self._context.pool.expect_more.remote())
        self.wait()
        for trials in rounds:
            self.score(trials)
            self.wait()


def _background(work: Callable[[], None]) -> Thread:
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
def start(
    store: Store, slot: Slot, resources: Resources, notify: Notify, fit: Callable[..., None] = fit
) -> Iterator[Execution]:
    events = Queue(actor_options=on_this_node())
    options = on_this_node() | {"max_restarts": 3, "max_task_retries": 3, "max_concurrency": 100_000}
    pool = ray.remote(EnginePool).options(**options).remote(store, slot, resources, events)
    pool.keep_announcing.remote()
    if isinstance(resources.workers, tuple):
        pool.keep_declaring.remote()
    execution = Execution(Context(store, slot, resources, pool, events, fit), notify)
    thread = _background(execution.relay)
    try:
        yield execution
    finally:
        ray.kill(pool)
        events.put(None)
        thread.join()
        events.shutdown(force=True)
