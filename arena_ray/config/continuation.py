"""What a sweep with `after` takes over from the model that it goes on from."""

from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict

from arena_ray.models.message import Message
from arena_ray.models.source import Source
from arena_ray.tasks.task import Benchmark


class StageRecord(BaseModel):
    """An earlier stage, as a plan stores it."""

    model_config = ConfigDict(frozen=True)

    name: str
    benchmarks: list[str]
    """The names of those that measure its task."""
    rows: str
    """The key under which its training rows are stored."""
    scores: dict[str, float] = {}
    """Of the model that this stage gave: on each task so far by its benchmark, and `general` and `broken`."""


@dataclass(frozen=True)
class EarlierStage:
    """An earlier stage, with its held-out questions and its training rows."""

    record: StageRecord
    benchmarks: tuple[Benchmark, ...]
    chats: tuple[tuple[Message, ...], ...]


@dataclass(frozen=True)
class Continuation:
    """The model that runs start from, with every stage that led to it."""

    stored: str
    """The store's name for that model, whose earlier updates are merged into it."""
    source: Source | None
    """None if the store lacks it, since `plan` writes nothing."""
    stages: tuple[EarlierStage, ...]
    dtype: str
    """That of the stored model."""

    @property
    def benchmarks(self) -> list[Benchmark]:
        return [benchmark for stage in self.stages for benchmark in stage.benchmarks]
