"""Grading many replies at once."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from arena_ray.tasks.graders import Grader, Verdict
from arena_ray.tasks.graders.verdict import FIELD
from arena_ray.tasks.grading_pool import GradingError, GradingPool

MOST_EXTRAS = 50
MOST_UNGRADED = 0.05
"""If a grader fails on a larger share of the replies, the rest give no score."""


def grade_all(
    pool: GradingPool, grader: Grader, responses: Sequence[str], golds: Sequence[dict[str, Any]]
) -> list[tuple[Verdict, str | None]]:
    """Each response's verdict. One that the grader failed on scores 0 and carries the cause."""
    if (graded := grader.grade_many(responses, golds)) is not None:
        return graded
    pairs = zip(responses, golds, strict=True)
    futures = [pool.submit(grader.for_question(gold).grade, response, gold) for response, gold in pairs]
    verdicts, errors = [], list[str | None]()
    for future in futures:
        try:
            verdicts.append(future.result())
            errors.append(None)
        except GradingError as error:
            verdicts.append(Verdict(0.0))
            errors.append(str(error))
    return list(zip(verdicts, errors, strict=True))


def grading_failure(grader: str, errors: Sequence[str | None]) -> str | None:
    """Says why there is no score, if the grader failed on too many replies. `errors` has an entry for each reply."""
    failures = [error for error in errors if error]
    if len(failures) <= MOST_UNGRADED * len(errors):
        return None
    share = "every reply" if len(failures) == len(errors) else f"{len(failures):,} of {len(errors):,} replies"
    return f"the grader {grader} failed on {share}: {failures[0]}"


def answer_in(gold: dict[str, Any]) -> str | None:
    """For a person to read. A benchmark of instructions has none."""
    answer = next((gold[key] for key in ("answer_idx", "answer", "target", "calls", "right") if key in gold), None)
    return answer if answer is None or isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)


def weight_of(gold: dict[str, Any]) -> int:
    """IFEval's score counts instructions, and every other counts questions."""
    return len(gold["instruction_id_list"]) if "instruction_id_list" in gold else 1


def mean_extras(extras: Sequence[dict[str, float]], weights: Sequence[float]) -> dict[str, float]:
    """In percent. A field's is over the rows that have it, and IFEval's by prompt count each prompt once."""
    means = {}
    for name, _ in Counter(name for extra in extras for name in extra).most_common(MOST_EXTRAS):
        if name.startswith(FIELD):
            means[name] = np.mean([extra[name] for extra in extras if name in extra])
        else:
            means[name] = np.average([x.get(name, 0) for x in extras], weights=None if "prompt_" in name else weights)
    return {name: 100 * float(means[name]) for name in sorted(means)}
