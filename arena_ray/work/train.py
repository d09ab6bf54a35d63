"""Training: from a base and a training set to checkpoints."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.methods import Method
from arena_ray.models.chat import Chat
from arena_ray.models.layout import ModelLayout
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.tasks.task import TrainingSet
from arena_ray.training.job import Job
from arena_ray.training.loop import OnStep, train
from arena_ray.training.memory import footprint
from arena_ray.training.rollout import Sampler
from arena_ray.training.settings import Repair, Train
from arena_ray.updates.merge import rounding_in
from arena_ray.work.cost import CHARACTERS_A_TOKEN, REPLY_SHARE, Cost
from arena_ray.work.engines import EngineSpec
from arena_ray.work.rollout_engine import RolloutEngine
from arena_ray.work.work import Work

RECIPE = 1  # raised by a fix that changes what training computes
_revisions: dict[tuple[str, str], tuple[str, ...]] = {}


def examples_key(data: TrainingSet, chat: Chat, settings: Train) -> str:
    """Of a training set as tokens."""
    if (pair := (data.digest, chat.training_key)) not in _revisions:
        _revisions[pair] = chat.revision_for((row.messages for row in data.rows), with_replies=not data.grader)
    rendering = chat.key if data.grader else chat.training_key
    return key_of(RECIPE, data.digest, rendering, settings.algorithm, settings.objective.row_tokens, *_revisions[pair])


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
    served = *rounding_in(engine.dtype), *engine.keyed_options
    sampling = (engine.kind, engine.dtype, data.grader.reward_key, *served) if data.grader else None
    examples = examples_key(data, chat, settings)
    parts = base_digest, examples, method_code, method.content(), content, seed, sampling, start_key
    return key_of(RECIPE, *parts, *filter(None, [anchor_key]))


def repair_key(start_key: str, lessons_key: str, anchor_key: str | None, settings: Repair, seed: int | None) -> str:
    return key_of(RECIPE, start_key, lessons_key, anchor_key, settings.content(), seed)


def training_cost(job: Job, layout: ModelLayout, rows: int, row_characters: float, anchor_tokens: float) -> Cost:
    """`anchor_tokens` is the length of one of the anchor's rows."""
    settings, objective = job.settings, job.settings.objective
    seen = settings.total_steps(rows) * settings.batch_size
    sampled = seen * objective.samples * objective.sample_tokens * REPLY_SHARE
    anchored = settings.total_steps(rows) * job.anchor_rows * anchor_tokens
    tokens = seen * row_characters / CHARACTERS_A_TOKEN + sampled + anchored
    disk = 4 * count_trainable(job.method, layout) * (1 + len(settings.eval_steps))
    flops = tokens * job.method.flops_per_weight * layout.parameters
    return Cost(tokens, sampled, disk, flops, 2 * layout.parameters * sampled)


@cache
def count_trainable(method: Method, layout: ModelLayout) -> int:
    return method.count(layout)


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
    """The run that it starts from, and its distillation rows."""
    expected: Cost = field(default_factory=Cost)

    runs_on = "workers"

    @property
    def name(self) -> str:
        return self.job.checkpoint_name()

    @property
    def needs(self) -> tuple[Work[Any], ...]:
        return self.prerequisites

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.job.examples, self.job.validation or "", self.job.trunk or "", *self.job.anchor

    def rollout_engine(self, zero: int = 0, workers: int = 1) -> EngineSpec | None:
        method, settings, objective = self.job.method, self.job.settings, self.job.settings.objective
        if not objective.is_rewarded:
            return None
        layout = ModelLayout.of_config(self.job.base.config())
        held = footprint(layout, method, settings, count_trainable(method, layout), 0, method.zero_stage(zero), workers)
        return replace(self.engine, max_length=objective.row_tokens + objective.sample_tokens, trainer_bytes=held.state)

    @property
    def cost(self) -> Cost:
        return self.expected

    def with_smaller_passes(self) -> "tuple[Training, str]":
        """The one further try after running out of memory, and the words for it."""
        job = replace(self.job, settings=self.job.settings.with_smaller_passes())
        words = f"ran out of memory, and goes on with passes of {job.settings.micro_batch_tokens} tokens"
        return replace(self, job=job), words

    def is_done(self, store: Store) -> bool:
        return self.job.is_done()

    @contextmanager
    def tools(self, store: Store) -> Iterator[TrainingTools]:
        """For one process that does it all."""
        spec = self.rollout_engine()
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

    def digest(self, store: Store) -> str | None:
        """Training need not repeat bit for bit, so results record the weights that they came from.

        If a lost checkpoint is trained again and differs, they then count as missing.
        """
        return store.weights_digest(self.stored) if self.stored else None
