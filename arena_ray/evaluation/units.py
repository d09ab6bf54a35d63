"""The unit of evaluation: a point, and a fixed shard of one benchmark's questions."""

from dataclasses import dataclass
from functools import cached_property

import torch

from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.config.schema import Evaluation
from arena_ray.models.chat import Chat
from arena_ray.models.source import Source
from arena_ray.models.weights import Weights
from arena_ray.store.keys import key_of
from arena_ray.tasks.graders import Grader
from arena_ray.tasks.task import Benchmark, Example
from arena_ray.updates.merge import Merge
from arena_ray.updates.variants import Variant

RECIPE = 1  # raised by a fix that changes what an engine generates or how updates are merged


@dataclass(frozen=True)
class EngineSpec:
    """Points with equal specs can take turns in one engine."""

    kind: str
    dtype: str
    base: Source
    tied: bool
    max_length: int


@dataclass(frozen=True)
class Point:
    """One set of weights to score. It is small: an engine merges it for itself, from the untouched base."""

    key: str
    engine: EngineSpec
    chat: Chat
    checkpoint: Checkpoint | None = None
    """None for the base."""
    variant: Variant | None = None
    step: int | None = None
    """Of an intermediate checkpoint."""

    @property
    def label(self) -> str:
        return f"step={self.step}" if self.step else self.variant.label if self.variant else "base"

    def merge(self, dtype: torch.dtype, device: torch.device) -> Merge:
        if self.checkpoint and self.variant:
            return self.checkpoint.merge(self.variant, dtype, device)
        return Merge(Weights.of_model(self.engine.base.folder()), {}, dtype, device)


@dataclass(frozen=True)
class Shard:
    questions: tuple[Example, ...]
    grader: Grader | None
    samples: int
    temperature: float
    max_tokens: int
    bare_for_base: bool
    seed: int

    @cached_property
    def prompts_key(self) -> str:
        decoding = (self.samples, self.temperature, self.max_tokens, self.seed if self.temperature else 0)
        return key_of([x.messages for x in self.questions], self.bare_for_base, decoding if self.grader else None)

    @cached_property
    def key(self) -> str:
        return key_of(self.prompts_key, self.grader and self.grader.key, [x.gold for x in self.questions])


def shards_of(benchmark: Benchmark, settings: Evaluation) -> list[Shard]:
    how = (
        benchmark.grader,
        benchmark.samples,
        float(benchmark.temperature),
        benchmark.max_tokens,
        benchmark.bare_for_base,
    )
    starts = range(0, len(benchmark.questions), settings.shard_size)
    return [Shard(benchmark.questions[start : start + settings.shard_size], *how, settings.seed) for start in starts]


def generations_name(point: Point, shard: Shard) -> str:
    return f"generations/{point.key}/{shard.prompts_key}.parquet"


def verdicts_name(point_key: str, shard_key: str) -> str:
    return f"verdicts/{point_key}/{shard_key}.parquet"
