"""What running work tells the driver. `work` is the name of a piece."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Stepped:
    """A run has taken a step."""

    work: str
    step: int
    steps: int
    metrics: dict[str, float]
    rollouts: Sequence[Any] = ()
    """Of GRPO, each `Rollout` that the step keeps."""


@dataclass(frozen=True)
class Done:
    """A piece's result is stored."""

    work: str


@dataclass(frozen=True)
class Failed:
    """A piece has failed, or something that it needs has."""

    work: str
    cause: str


@dataclass(frozen=True)
class Note:
    """Something that the user should hear of."""

    text: str
    work: str = ""
    """The text goes on from the name of this piece's trial."""


@dataclass(frozen=True)
class Starting:
    """Something is being started, which no plan can time. It has started by the next step or end of this `work`."""

    work: str
    what: str | None
    """None says only that the start is over."""


class TrialStatus(NamedTuple):
    """One of Ray Tune's trials, with its latest result."""

    name: str
    status: str
    config: dict[str, Any]
    result: dict[str, float]


@dataclass(frozen=True)
class TrialsTable:
    """How Ray Tune's trials stand."""

    trials: list[TrialStatus]
    address: str
    """Where Tune keeps their results."""
    is_last: bool
    work: str = ""


Event = Stepped | Done | Failed | Note | Starting | TrialsTable
