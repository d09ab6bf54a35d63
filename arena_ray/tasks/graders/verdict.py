"""What a grader says of one reply."""

from dataclasses import dataclass, field

FIELD = "field_"
"""Starts the name of a figure that is one field's."""


@dataclass(frozen=True)
class Verdict:
    score: float
    answered: bool = True
    """Whether the reply holds an answer at all, right or wrong."""
    extras: dict[str, float] = field(default_factory=dict)
    """Other figures of the benchmark, each between 0 and 1."""
    parts: tuple[bool, ...] = ()
    """The verdict on each instruction, where a prompt has several."""
    label: str | None = None
    """The one label that the reply names, where the answers are labels; for `behaviour`, how the reply broke."""
    reason: str | None = None
    """A judge's."""
    files: dict[str, str] = field(default_factory=dict)
    """For a user's grader: the data files that it has read, each with its digest."""
