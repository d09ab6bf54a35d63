"""Training: from a base and a training set to checkpoints."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.methods import Method
from arena_ray.models.chat import Chat
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.tasks.task import TrainingSet
from arena_ray.training.examples import length_limit
from arena_ray.training.job import Job
from arena_ray.training.loop import OnStep, train
from arena_ray.training.rollout import Sampler
from arena_ray.training.settings import Grpo, Repair, Train
from arena_ray.updates.merge import rounding_in
from arena_ray.work.engines import EngineSpec
from arena_ray.work.rollout_engine import RolloutEngine
from arena_ray.work.work import Work

RECIPE = 1  # raised by a fix that changes what training computes


def examples_key(data: TrainingSet, chat: Chat, settings: Train) -> str:
    """Of a training set as tokens."""
    revision = () if data.grader else chat.revision_for(row.messages for row in data.rows)
    return key_of(RECIPE, data.digest, chat.key, settings.algorithm, length_limit(settings), *revision)


def validation_key(data: TrainingSet, chat: Chat, settings: Train) -> str:
    return examples_key(data.held_out(), chat, settings)


def training_key(
    base_digest: str,
    chat: Chat,
    data: TrainingSet,
    method_code: object,
    method: Method,
    settings: Train,
    engine: EngineSpec,
    seed: int | None,
    start_key: str | None,
    anchor_key: str | None = None,
) -> str:
    """`start`, `reward` and an anchor's data count by their content, and the engine only where it samples."""
    content = {name: value for name, value in settings.content().items() if name not in ("start", "reward")}
    sampling = (engine.kind, engine.dtype, data.grader.key, *rounding_in(engine.dtype)) if data.grader else None
    examples = examples_key(data, chat, settings)
    parts = base_digest, examples, method_code, method.content(), content, seed, sampling, start_key
    return key_of(RECIPE, *parts, *filter(None, [anchor_key]))


def repair_key(start_key: str, lessons_key: str, anchor_key: str | None, settings: Repair, seed: int | None) -> str:
    return key_of(RECIPE, start_key, lessons_key, anchor_key, settings.content(), seed)


@dataclass(frozen=True)
class TrainingTools:
    on_step: OnStep
    zero: int = 0
    sampler: Sampler | None = None


@dataclass(frozen=True)
class Training(Work[TrainingTools]):
    job: Job
    engine: EngineSpec
    prerequisites: tuple[Work[Any], ...] = ()
    """The run that it starts from, and its lessons."""

    runs_on = "workers"

    @property
    def name(self) -> str:
        return self.job.checkpoint_name()

    @property
    def needs(self) -> tuple[Work[Any], ...]:
        return self.prerequisites

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.job.examples, self.job.validation or ""

    @property
    def rollout_engine(self) -> EngineSpec | None:
        settings = self.job.settings
        if not isinstance(settings, Grpo):
            return None
        return replace(self.engine, max_length=settings.max_prompt_tokens + settings.max_response_tokens)

    def is_done(self, store: Store) -> bool:
        return self.job.is_done()

    @contextmanager
    def tools(self, store: Store) -> Iterator[TrainingTools]:
        """For one process that does it all."""
        spec = self.rollout_engine
        yield TrainingTools(lambda *_: None, sampler=RolloutEngine(spec) if spec else None)

    def run(self, store: Store, tools: TrainingTools) -> None:
        train(self.job, tools.on_step, tools.zero, tools.sampler)


@dataclass(frozen=True)
class KeyedCheckpoint:
    """A checkpoint as the work that starts from it knows it."""

    key: str
    checkpoint: Checkpoint
    made_by: tuple[Training, ...] = ()
    """Empty for one from elsewhere, whose key is its content."""
    stored: str | None = None

    @classmethod
    def of_step(cls, training: Training, step: int | None) -> "KeyedCheckpoint":
        stored = training.job.checkpoint_name(step)
        return cls(stored.rpartition("/")[2], training.job.checkpoint(step), (training,), stored)

    def stamp(self, store: Store) -> str | None:
        """Training need not repeat bit for bit, so results record the weights that they came from.

        If a lost checkpoint is trained again and differs, they then count as missing.
        """
        return store.stamp_of(self.stored) if self.stored else None
