"""From many verdicts to one score."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from arena_ray.tasks.graders.verdict import FIELD

MOST_EXTRAS = 50
MOST_UNGRADED = 0.05
"""If a grader fails on a larger share of the replies, the rest give no score."""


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
