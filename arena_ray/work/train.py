"""Training as a piece of work: a run, with what must be stored before it and what it costs."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import torch

from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.methods import Method
from arena_ray.models.layout import ModelLayout
from arena_ray.store.files import Store
from arena_ray.training.learner import FutileError
from arena_ray.training.loop import OnStep, train
from arena_ray.training.run import Run
from arena_ray.training.terms import Samplers
from arena_ray.work.cost import Cost
from arena_ray.work.engines import EngineSpec
from arena_ray.work.work import Work

CHECKPOINT_BYTES_A_PARAMETER = 4


@cache
def count_trainable(method: Method, layout: ModelLayout) -> int:
    return method.count(layout)


@dataclass(frozen=True)
class TrainingTools:
    """What a runner gives to each rank of a run."""

    on_step: OnStep
    zero: int = 0
    sampler: Samplers = None


@dataclass(frozen=True)
class Training(Work[TrainingTools]):
    """Trains a run. Its result is its checkpoints, or else the record that it diverged or had no reward."""

    trained: Run
    engine: EngineSpec

    runs_on = "workers"

    @property
    def name(self) -> str:
        return self.trained.checkpoint_name()

    @property
    def needs(self) -> tuple[Work[Any], ...]:
        run = self.trained
        start = [Training(run.start, self.engine)] if isinstance(run.start, Run) else []
        return *start, *(page for term in run.objective for page in term.needs(run.steps))

    @property
    def inputs(self) -> tuple[str, ...]:
        run = self.trained
        held_out = [run.held_out.name] if run.held_out else []
        return *held_out, *(name for term in run.objective for name in term.tables(run.steps))

    @property
    def cost(self) -> Cost:
        run, parameters = self.trained, self.engine.parameters
        trained = run.steps * sum(term.trained_tokens for term in run.objective)
        sampled = run.steps * sum(term.sampled_tokens for term in run.objective)
        checkpoints = 1 + len(run.settings.eval_steps)
        return Cost(
            train_tokens=trained,
            generated_tokens=sampled,
            disk_bytes=CHECKPOINT_BYTES_A_PARAMETER * run.trainable_params * checkpoints,
            pass_flops=trained * run.method.flops_per_weight * parameters,
            decoding_flops=2 * parameters * sampled,
            runs=1,
            steps=run.steps,
        )

    @property
    def config(self) -> dict[str, Any]:
        """The run's name and settings, flat and plain, as a trial of Ray Tune has them."""
        run = self.trained
        settings: dict[str, Any] = run.settings.content() | {"steps": run.steps}
        anchor = settings.pop("anchor", None) or {}
        settings |= {f"anchor_{name}": value for name, value in anchor.items()}
        named = {"name": run.label, "model": run.base.name, "algorithm": run.algorithm, "method": run.method_name}
        return run.method.content() | settings | named | {"seed": run.seed, "checkpoint": run.key}

    def rollout_engine(self) -> EngineSpec | None:
        """Returns the engine that samples for the run, if it samples. As a rule it is the one that scores."""
        settings = self.trained.settings
        if not settings.sample_tokens:
            return None
        return replace(self.engine, max_length=max(self.engine.max_length, settings.row_limit + settings.sample_tokens))

    def is_done(self, store: Store) -> bool:
        return self.trained.is_done(store)

    def stored_failure(self, store: Store) -> str | None:
        record = store.read_json(self._divergence_name)
        return record["cause"] if record else None

    @property
    def _divergence_name(self) -> str:
        return f"diverged/{self.trained.key}.json"

    @contextmanager
    def tools(self, store: Store) -> Iterator[TrainingTools]:
        """A runner adds its own `on_step`, and a sampler if the run needs one."""
        yield TrainingTools(lambda *_: None)

    def run(self, store: Store, tools: TrainingTools) -> None:
        try:
            train(self.trained, store, tools.on_step, tools.zero, tools.sampler)
        except FutileError as error:
            store.write_json(self._divergence_name, {"cause": str(error)})
            store.remove(f"resume/{self.trained.key}")
            raise

    def within_memory(self, attempt: Callable[["Training"], None], say: Callable[[str], None]) -> None:
        """Makes an attempt at this training. If memory runs out, it makes one more with smaller passes."""
        try:
            return attempt(self)
        except torch.OutOfMemoryError:
            settings = self.trained.settings.with_smaller_passes()
        gc.collect()  # the failed attempt's model lies in a cycle
        say(f"ran out of memory, and goes on with passes of {settings.micro_batch_tokens} tokens")
        attempt(replace(self, trained=replace(self.trained, settings=settings)))


@dataclass(frozen=True)
class KeyedCheckpoint:
    """A checkpoint as the work that starts from it knows it."""

    key: str
    checkpoint: Checkpoint
    made_by: tuple[Training, ...] = ()
    """Empty for one from elsewhere, whose key is its content."""
    stored: str | None = None
    is_continued: bool = False
    """Whether its update is to an earlier tuned model, and not to the base that engines hold."""

    @classmethod
    def of(cls, training: Training, store: Store, step: int | None = None) -> Self:
        stored = training.trained.checkpoint_name(step)
        checkpoint = training.trained.checkpoint(store, step)
        is_continued = training.trained.base != training.engine.base
        return cls(stored.rpartition("/")[2], checkpoint, (training,), stored, is_continued)

    def digest(self, store: Store) -> str | None:
        """Training need not repeat bit for bit, so results record the weights that they came from.

        If a lost checkpoint is trained again and differs, they then count as missing.
        """
        return store.weights_digest(self.stored) if self.stored else None
