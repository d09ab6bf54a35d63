"""Grading many replies at once."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from actors.grading import GradingError, GradingPool
from arena_ray.tasks.graders import Grader, Verdict


def grade_all(
    pool: GradingPool, grader: Grader, replies: Iterable[tuple[str, dict[str, Any]]]
) -> Iterator[tuple[Verdict, str | None]]:
    """Each (response, gold) pair's verdict. One that the grader failed on scores 0 and carries the cause."""
    for future in [pool.submit(grader.for_question(gold).grade, response, gold) for response, gold in replies]:
        try:
            yield future.result(), None
        except GradingError as error:
            yield Verdict(0.0), str(error)


def weight_of(gold: dict[str, Any]) -> int:
    """IFEval's score counts instructions, and every other counts questions."""
    return len(gold["instruction_id_list"]) if "instruction_id_list" in gold else 1


def mean_extras(extras: Sequence[dict[str, float]], weights: Sequence[float]) -> dict[str, float]:
    """In percent. IFEval's prompt-level figures count every prompt once; the rest follow the weights."""
    return {
        name: 100 * float(np.average([x.get(name, 0) for x in extras], weights=None if "prompt_" in name else weights))
        for name in sorted({name for extra in extras for name in extra})
    }
