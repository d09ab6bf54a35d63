"""What a grader says of one reply."""

import re
from dataclasses import dataclass, field

ANSWERS = ("answer", "reward_model.ground_truth.target", "reward_model.ground_truth", "ground_truth", "target", "label")
"""The columns that can hold a row's right answer."""


@dataclass(frozen=True)
class Verdict:
    score: float
    answered: bool = True
    """Whether the reply holds an answer at all, right or wrong."""
    extras: dict[str, float] = field(default_factory=dict)
    """Other figures of the benchmark, each between 0 and 1."""
    parts: tuple[bool, ...] = ()
    """The verdict on each instruction, where a prompt has several."""


def last_box(text: str) -> str | None:
    """The content of the last `\\boxed{...}` that closes and is not empty."""
    end = len(text)
    while (start := text.rfind("\\boxed{", 0, end)) >= 0:
        depth = 0
        for place in range(start + 6, end):
            depth += (text[place] == "{") - (text[place] == "}")
            if depth == 0:
                if content := text[start + 7 : place].strip():
                    return content
                break
        end = start
    return None


def own_turn(text: str) -> str:
    """A model that runs on into a question of its own has ended its reply there."""
    text = text.lstrip()
    ends = [place for mark in ("\nQuestion:", "\nQ:", "\n**Question:") if (place := text.find(mark)) > 0]
    return text[: min(ends, default=len(text))]


def names_another_option(rest: str) -> bool:
    """Whether what follows an option's letter hedges with a second one, as in "(A) or (B)"."""
    return bool(re.match(r"\s*(?:,|/|&|,? ?or\b|,? ?and\b)\s*(?:\([A-Za-z]\)|[A-Z](?=\s*(?:[.,]|or\b|and\b|$)))", rest))
