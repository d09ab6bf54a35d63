"""What a grader says of one reply."""

from dataclasses import dataclass, field

FIELD = "field_"
"""Starts the name of a figure that is one field's."""
NONE_APPLIES = "every reward function returned None or NaN"
"""The reason in a verdict that says nothing of its reply, as TRL's functions give for a row that they cannot grade."""


@dataclass(frozen=True)
class Verdict:
    """A reply's score, with whatever else its grader found."""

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
    items: int | None = None
    """For an F1: how many items the reply and the right answer have together. The reply counts by that."""

    @classmethod
    def of_f1(cls, shared: int, items: int, answered: bool) -> "Verdict":
        """The mean of such verdicts, each weighted by its items, is the micro-averaged F1."""
        f1 = 2 * shared / items if items else float(answered)
        return cls(f1, answered, {"all_right": float(f1 == 1)}, items=items)
