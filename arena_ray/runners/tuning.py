"""Ray Tune fans out the training runs. A trial's config is its run's settings, and its results are its steps' metrics.

A trial's driver takes no resources, so it never holds what its training waits for.
"""

import re
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from threading import Thread
from typing import Any
from uuid import uuid4

import ray
from ray import tune
from ray.tune.search import Searcher

from actors.mailboxes import DRIVER, Mailboxes
from arena_ray.cluster.connection import environment
from arena_ray.cluster.failures import root_cause
from arena_ray.cluster.ray_internals import keep_credentials_out_of_tune, own_node_resource
from arena_ray.errors import ArenaError
from arena_ray.events import Done, Event, Failed, Note, Starting, Stepped, TrialsTable, TrialStatus
from arena_ray.runners.train_jobs import Site
from arena_ray.training.steps import Rollout
from arena_ray.work.train import Training

DRIVER_RESTARTS = 3
TABLE_SECONDS = 30


@dataclass(frozen=True)
class Context:
    """What every trial of a sweep shares."""

    site: Site
    trials_at_once: int
    mail: Mailboxes
    fit: Callable[..., None]
    """Runs a training, as `train_jobs.fit` does."""


@dataclass(frozen=True)
class TrialErred:
    """Tune has seen a trial end in an error. If its training has told of no failure, its driver was lost."""

    work: str


def _drive(context: Context) -> None:
    """Runs in a trial's own process. The driver has left its training in a mailbox."""
    mail = context.mail
    box = tune.get_context().get_trial_id()
    training = ray.get(*mail.take(box))
    name = training.name

    def on_step(step: int, steps: int, metrics: dict[str, float], rollouts: Sequence[Rollout] = ()) -> None:
        mail.put(Stepped(name, step, steps, metrics, rollouts), [DRIVER, box])

    def say(text: str) -> None:
        mail.put(Note(text, name))

    def report_steps() -> None:
        while stepped := mail.take(box):
            tune.report({"step": stepped.step, **stepped.metrics})

    reporter = Thread(target=report_steps, daemon=True)
    reporter.start()
    try:
        mail.put(Starting(name, "a training job"))
        context.fit(training, context.site, on_step, say)
        if not training.is_done(context.site.store):
            raise ArenaError("training ended without its checkpoint")
        mail.put(Done(name))
    except Exception as error:
        mail.put(Failed(name, root_cause(error)))
        raise
    finally:
        mail.put(None, [box])
        reporter.join()


class Trials(Searcher):
    """Tune's source of trials, which the runner fills from another thread as runs become ready."""

    def __init__(self, context: Context, folder: str, tell: Callable[[Event], None]) -> None:
        """Tune keeps its files under `folder` in the store."""
        super().__init__()
        self._context, self._folder, self._tell = context, folder, tell
        self._waiting: deque[Training] = deque()
        self._is_complete = False
        self._names: dict[str, str] = {}
        self._references: list[ray.ObjectRef] = []
        self._restarts: Counter[str] = Counter()

    def add(self, training: Training) -> None:
        self._waiting.append(training)

    def restart(self, training: Training) -> None:
        """Gives another trial to a training whose driver was lost. It goes on from its last stored state."""
        self._restarts[training.name] += 1
        if self._restarts[training.name] <= DRIVER_RESTARTS:
            self.add(training)
        else:
            self._context.mail.put(Failed(training.name, f"its driver was lost {DRIVER_RESTARTS + 1} times"))

    def close(self) -> None:
        """Starts no more trials."""
        self._is_complete = True

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        if self._is_complete:
            return Searcher.FINISHED
        if not self._waiting:
            return None
        training = self._waiting.popleft()
        self._names[trial_id] = training.name
        self._references.append(ray.put(training))
        self._context.mail.put(self._references[-1:], [trial_id])  # in a list, so that the mailbox does not open it
        return training.config

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        if error:
            self._context.mail.put(TrialErred(self._names[trial_id]))

    def save(self, checkpoint_path: str) -> None:
        """A sweep resumes from the store, so Tune need keep no copy of this searcher."""

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def run(self) -> None:
        """Returns when every trial has ended."""
        shared = ray.put(self._context)
        store = self._context.site.store
        at_once = self._context.trials_at_once
        experiment = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid4().hex[:4]}"

        def train(config: dict[str, Any]) -> None:
            _drive(ray.get(shared))

        keep_credentials_out_of_tune()
        tuner = tune.Tuner(
            # A sliver of the node's own resource keeps each driver beside this process without taking a CPU.
            tune.with_resources(train, tune.PlacementGroupFactory([{own_node_resource(): 0.001}])),
            tune_config=tune.TuneConfig(
                search_alg=self,
                num_samples=-1,
                max_concurrent_trials=at_once,
                reuse_actors=True,
                trial_name_creator=_trial_name,
                trial_dirname_creator=_trial_folder,
            ),
            run_config=tune.RunConfig(
                name=experiment,
                storage_path=f"{store.root}/{self._folder}",
                storage_filesystem=store.fs,
                callbacks=[_Tables(self._tell, store.address(f"{self._folder}/{experiment}"))],
                verbose=0,
            ),
        )
        with environment({"TUNE_MAX_PENDING_TRIALS_PG": str(at_once)}):  # or they start one by one
            tuner.fit()


def _trial_name(trial: Any) -> str:
    return trial.config["name"]


def _trial_folder(trial: Any) -> str:
    return re.sub(r"[^\w.=-]+", "_", trial.config["name"])[:80] + f"_{trial.trial_id}"


class _Tables(tune.Callback):
    """Sends the driver a table of the trials from time to time. Tune's own output goes to the log with the rest."""

    def __init__(self, tell: Callable[[Event], None], address: str) -> None:
        self._tell, self._address = tell, address
        self._sent_at = time.monotonic()

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        if trials and time.monotonic() > self._sent_at + TABLE_SECONDS:
            self._send(trials, is_last=False)

    def on_experiment_end(self, trials: list[Any], **info: Any) -> None:
        if trials:
            self._send(trials, is_last=True)

    def _send(self, trials: list[Any], is_last: bool) -> None:
        self._sent_at = time.monotonic()
        rows = [TrialStatus(str(trial), trial.status, trial.config, _numbers(trial.last_result)) for trial in trials]
        self._tell(TrialsTable(rows, self._address, is_last))


def _numbers(result: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in result.items() if isinstance(value, int | float)}
