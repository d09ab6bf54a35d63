"""What a run leaves in the store: checkpoints to evaluate, and states to resume from."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import pyarrow.parquet as pq
from torch import Tensor

from arena_ray.checkpoints.checkpoint import MANIFEST
from arena_ray.checkpoints.prompting import save_chat
from arena_ray.models.source import read_json, write_json
from arena_ray.models.weights import TensorFiles, save_model
from arena_ray.store.files import FORMAT, Store
from arena_ray.training.learner import Learner
from arena_ray.training.run import Run
from arena_ray.training.steps import History, Rollout, Stepper

ROLLOUTS = "rollouts.json"
AHEAD = "ahead.parquet"


def _follow(tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Take part in gathering tensors that the first rank writes."""
    deque(tensors, maxlen=0)


def history_so_far(store: Store, run_key: str) -> History:
    """Returns the history of a run that has not ended, up to its last whole state."""
    for name in reversed(store.names(f"resume/{run_key}")):
        if progress := store.read_json_in(f"resume/{run_key}/{name}", "progress.json"):
            return progress["history"]
    return []


def stored_rollouts(store: Store, checkpoint: str) -> list[Rollout]:
    """Returns the rollouts that a run has kept. For a run that has not ended, they go up to its last whole state."""
    states = f"resume/{checkpoint.rpartition('/')[2]}"
    for folder in (checkpoint, *(f"{states}/{name}" for name in reversed(store.names(states)))):
        if stored := store.read_json_in(folder, ROLLOUTS):
            return [Rollout(**fields) for fields in stored["rollouts"]]
    return []


class Snapshots:
    """Writes and reads a run's checkpoints and states. Leaving its block waits for a state that is being uploaded."""

    def __init__(self, run: Run, store: Store, learner: Learner, stepper: Stepper, rows: int) -> None:
        self._run, self._store, self._rows = run, store, rows
        self._learner, self._stepper = learner, stepper
        self._writes = learner.ranks.rank == 0
        self.rollouts: list[Rollout] = []
        """Those that the run has kept so far. They go with each state, and with its last checkpoint."""
        self._uploader = ThreadPoolExecutor(1)
        self._upload: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._uploader.shutdown()

    def after_step(self, history: History, steps: int) -> None:
        """Saves whatever is due after the last step of the history, in a run of so many steps."""
        run = self._run
        step = len(history)
        if step in run.settings.eval_steps:
            self.save_checkpoint(history, step)
        has_a_longer_run = run.pilot_of is not None and run.pilot_of > steps
        if has_a_longer_run and run.shared_key and step == run.settings.stable_steps(steps):
            self._save_state(history, run.shared_key)
        elif step % run.settings.checkpoint_every == 0 and step < steps:
            self._save_state(history, run.key)

    def save_checkpoint(self, history: History, step: int | None = None) -> None:
        run, learner = self._run, self._learner
        if not self._writes:
            return _follow(learner.optimizer.weights())
        with self._store.new_folder(run.checkpoint_name(step)) as folder:
            run.method.write_checkpoint(learner.model, learner.optimizer.weights(), run.base, folder)
            save_chat(run.chat, folder)
            manifest = {
                "format": FORMAT,
                "base": run.base.name,
                "base_digest": run.base_digest,
                "algorithm": run.algorithm,
                "method": run.method_name,
                "params": run.method.content(),
                "train": run.settings.content(),
                "seed": run.seed,
                "rows": self._rows,
                "chat": run.chat.settings(),
                "instruction": vars(run.instruction),
                "engine_dtype": run.engine_dtype,
                "step": len(history),
                "trainable_params": learner.trainable_params,
                "history": history,
            }
            write_json(manifest, folder / MANIFEST)
            if step is None:
                self._write_rollouts(folder)

    def _write_rollouts(self, folder: Path) -> None:
        if self.rollouts:
            write_json({"format": FORMAT, "rollouts": list(map(vars, self.rollouts))}, folder / ROLLOUTS)

    def _save_state(self, history: History, key: str) -> None:
        """It is written to this node's disk. To an object store it then goes while the next steps run."""
        ahead = self._stepper.ahead()
        if not self._writes:
            return _follow(self._learner.state())
        if self._upload:
            self._upload.result()
        with ExitStack() as writing:
            folder = writing.enter_context(self._store.new_folder(f"resume/{key}/{len(history):09}"))
            save_model(self._learner.state(), folder)
            write_json({"updates": self._learner.updates, "history": history}, folder / "progress.json")
            self._write_rollouts(folder)
            if ahead:
                pq.write_table(ahead, folder / AHEAD)
            self._upload = self._uploader.submit(self._publish, writing.pop_all(), key, len(history))
        if self._store.is_local:
            self._upload.result()

    def _publish(self, written: ExitStack, key: str, step: int) -> None:
        written.close()
        so_far = [name for name in self._store.names(f"resume/{key}") if int(name) <= step]
        for name in so_far[: -self._run.settings.keep_checkpoints]:
            self._store.remove(f"resume/{key}/{name}")

    def resume(self, steps: int) -> History:
        """Restores the last whole state that leaves out no checkpoint still to be written. A pilot's may serve."""
        run, store = self._run, self._store
        owed = [step for step in run.settings.eval_steps if not store.has_folder(run.checkpoint_name(step))]
        states = {int(name): f"resume/{run.key}/{name}" for name in store.names(f"resume/{run.key}")}
        if run.shared_key:
            of_pilots = {
                int(name): f"resume/{run.shared_key}/{name}" for name in store.names(f"resume/{run.shared_key}")
            }
            states |= {step: name for step, name in of_pilots.items() if step <= run.settings.stable_steps(steps)}
        usable = [states[step] for step in sorted(states, reverse=True) if all(step < later for later in owed)]
        last = self._learner.ranks.gather(next(filter(store.has_folder, usable), None))[0]
        if last is None:
            return []
        folder = store.folder(last)
        progress = read_json(folder / "progress.json")
        self._learner.restore(TensorFiles(folder.glob("*.safetensors")), progress["updates"])
        if (folder / ROLLOUTS).exists():
            self.rollouts = [Rollout(**fields) for fields in read_json(folder / ROLLOUTS)["rollouts"]]
        if (folder / AHEAD).exists():
            self._stepper.restore(pq.read_table(folder / AHEAD))
        return progress["history"]

    def discard_states(self) -> None:
        if self._writes:
            self._store.remove(f"resume/{self._run.key}")
