"""What running work tells the driver. `work` is the name of a piece."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stepped:
    work: str
    step: int
    steps: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class Done:
    work: str


@dataclass(frozen=True)
class Failed:
    work: str
    cause: str


@dataclass(frozen=True)
class Note:
    text: str
    work: str = ""
    """The text goes on from the name of this piece's trial."""


Event = Stepped | Done | Failed | Note
