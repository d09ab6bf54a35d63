"""What a step of training leaves behind."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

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
    metrics: dict[str, float]
    rollouts: Sequence[Rollout] = ()
