"""What a run leaves in the store: checkpoints to evaluate, and states to resume from."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Self

from torch import Tensor

from arena_ray.checkpoints.checkpoint import MANIFEST
from arena_ray.checkpoints.prompting import save_chat
from arena_ray.models.source import read_json, write_json
from arena_ray.models.weights import TensorFiles, save_model
from arena_ray.store.files import FORMAT, Store
from arena_ray.training.job import Job
from arena_ray.training.learner import Learner

History = list[dict[str, float]]
"""The metrics of each step so far."""


def _follow(tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Take part in gathering tensors that the first rank writes."""
    deque(tensors, maxlen=0)


def history_so_far(store: Store, job_key: str) -> History:
    """Of a run that has not ended, up to its last whole state."""
    states = (f"resume/{job_key}/{name}" for name in reversed(store.names(f"resume/{job_key}")))
    return next((found["history"] for name in states if (found := store.read_json_in(name, "progress.json"))), [])


class Snapshots:
    """Leaving its block waits for the state that is being uploaded."""

    def __init__(self, job: Job, learner: Learner, rows: int) -> None:
        self._job, self._learner, self._rows = job, learner, rows
        self._writes = learner.ranks.rank == 0
        self._uploader = ThreadPoolExecutor(1)
        self._upload: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._uploader.shutdown()

    def save_checkpoint(self, history: History, step: int | None = None) -> None:
        job, learner = self._job, self._learner
        if not self._writes:
            return _follow(learner.optimizer.weights())
        with job.store.new_folder(job.checkpoint_name(step)) as folder:
            job.method.write_checkpoint(learner.model, learner.optimizer.weights(), job.base, folder)
            save_chat(job.chat, folder)
            manifest = {
                "format": FORMAT,
                "base": job.base.name,
                "base_digest": job.base_digest,
                "algorithm": job.algorithm,
                "method": job.method_name,
                "params": job.method.content(),
                "train": job.settings.content(),
                "seed": job.seed,
                "rows": self._rows,
                "chat": job.chat.settings(),
                "instruction": vars(job.instruction),
                "engine_dtype": job.engine_dtype,
                "step": len(history),
                "trainable_params": learner.trainable_params,
                "history": history,
            }
            write_json(manifest, folder / MANIFEST)

    def save_state(self, history: History, key: str) -> None:
        """It is written to this node's disk. To an object store it then goes while the next steps run."""
        store = self._job.store
        if not self._writes:
            return _follow(self._learner.state())
        if self._upload:
            self._upload.result()
        with ExitStack() as writing:
            folder = writing.enter_context(store.new_folder(f"resume/{key}/{len(history):09}"))
            save_model(self._learner.state(), folder)
            write_json({"updates": self._learner.updates, "history": history}, folder / "progress.json")
            self._upload = self._uploader.submit(self._publish, writing.pop_all(), key, len(history))
        if store.is_local:
            self._upload.result()

    def _publish(self, written: ExitStack, key: str, step: int) -> None:
        written.close()
        store = self._job.store
        older = [name for name in store.names(f"resume/{key}") if int(name) <= step]
        for name in older[: -self._job.settings.keep_checkpoints]:
            store.remove(f"resume/{key}/{name}")

    def resume(self, steps: int) -> History:
        """Restore the last whole state that leaves out no checkpoint still to be written."""
        job, store = self._job, self._job.store
        owed = [step for step in job.settings.eval_steps if not store.has_folder(job.checkpoint_name(step))]
        states = {int(name): f"resume/{job.key}/{name}" for name in store.names(f"resume/{job.key}")}
        for name in store.names(f"resume/{job.trunk}") if job.trunk else ():
            if int(name) <= job.settings.stable_steps(steps):
                states[int(name)] = f"resume/{job.trunk}/{name}"
        usable = [states[step] for step in sorted(states, reverse=True) if all(step < later for later in owed)]
        last = next(filter(store.has_folder, usable), None)
        if (last := self._learner.ranks.gather(last)[0]) is None:
            return []
        folder = store.folder(last)
        progress = read_json(folder / "progress.json")
        self._learner.restore(TensorFiles(folder.glob("*.safetensors")), progress["updates"])
        return progress["history"]

    def discard_states(self) -> None:
        if self._writes:
            self._job.store.remove(f"resume/{self._job.key}")
