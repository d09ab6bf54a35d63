"""What running work tells the driver. `trial` is a trial's key, or an arena's for its base."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stepped:
    trial: str
    step: int
    steps: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class Scored:
    trial: str
    point: str
    target: float
    general: float


@dataclass(frozen=True)
class Failed:
    trial: str
    cause: str


@dataclass(frozen=True)
class Note:
    text: str
    trial: str = ""
    """The text goes on from this trial's name."""


Event = Stepped | Scored | Failed | Note
