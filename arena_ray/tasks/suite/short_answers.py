"""Rows for the grader `short_answer`, from a question's template and the answer for each subject."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Cells = dict[str, Any]


def spelt_out(pairs: str) -> dict[str, list[str]]:
    """From `Iran=Persian|Farsi, Peru=Spanish`: by subject, the answers that are right."""
    return {subject: answers.split("|") for subject, answers in (pair.split("=") for pair in pairs.split(", "))}


def questions_of(template: str, answers: Mapping[str, Sequence[str]]) -> Iterator[Cells]:
    """The answers for the other subjects are each question's wrong ones."""
    every = {answer for right in answers.values() for answer in right}
    for subject, right in answers.items():
        yield {"question": template.format(subject), "answer": list(right), "wrong": sorted(every - set(right))}
