"""What running work tells the driver. `owner` is a trial's key, or an arena's for its base."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stepped:
    owner: str
    step: int
    steps: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class Answered:
    """One shard's verdicts on one point are in the store."""

    name: str
    owner: str = ""


@dataclass(frozen=True)
class Graded:
    """Every verdict that was asked of a point is in the store."""

    owner: str
    point: str


@dataclass(frozen=True)
class Failed:
    owner: str
    cause: str
    work: tuple[str, ...] | None = None
    """The names of the work that will not be done, if that is not all of the owner's."""


@dataclass(frozen=True)
class Note:
    text: str
    owner: str = ""
    """The text goes on from this owner's name."""


Event = Stepped | Answered | Graded | Failed | Note
