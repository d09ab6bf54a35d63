"""A step of training, and what it leaves behind."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

History = list[dict[str, float]]
"""The metrics of each step so far."""


@dataclass(frozen=True)
class Rollout:
    """A reply that was sampled in training, as it is stored and shown."""

    step: int
    group: int
    prompt: str
    response: str
    tokens: int
    is_cut_off: bool
    reward: float | None
    advantage: float
    parts: dict[str, float]
    error: str | None


class Step(NamedTuple):
    """The metrics of one step, and for GRPO the replies that it sampled."""

    metrics: dict[str, float]
    rollouts: Sequence[Rollout] = ()


class Stepper(ABC):
    """Takes a run's steps. Every rank calls each method together."""

    @abstractmethod
    def step(self, step: int, rate: float) -> Step:
        """Updates the model. Steps count from 1."""

    def ahead(self) -> pa.Table | None:
        """Returns what later steps need and the weights no longer give, such as rollouts of older ones."""
        return None

    def restore(self, ahead: pa.Table) -> None:
        raise NotImplementedError
