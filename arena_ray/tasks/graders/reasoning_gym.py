"""The scorer of a `reasoning-gym` task, given the answer that a reply holds.

A reply is right or wrong. The scorers' part marks go to any text that contains the answer, as 12 contains 2.
"""

import json
import re
from collections.abc import Callable
from functools import cache
from typing import Any

from arena_ray.tasks import gym
from arena_ray.tasks.graders.extraction import marked_answer, own_turn, statements, undressed, with_ascii_signs
from arena_ray.tasks.graders.verdict import Verdict
from arena_ray.tasks.row import Row

_NUMBER = re.compile(r"(?<![\w)])-?\d+(?:,\d{3})*(?:\.\d+)?")


def library() -> Any:
    import reasoning_gym

    return reasoning_gym


def gold(row: Row) -> dict[str, Any]:
    entry = json.loads(row.first(gym.ENTRY))
    gym.require_allowed(entry["task"])
    return entry


@cache
def _scorer(task: str) -> Callable[[str, dict[str, Any]], float]:
    gym.require_allowed(task)
    return library().get_score_answer_fn(task)


def _answer_in(response: str, expected: str) -> str:
    """It is what the reply marks or states as its answer, or else its last line. A number is the last one in that."""
    reply = own_turn(with_ascii_signs(response)).strip()
    stated = next((text.strip().partition("\n")[0] for text in statements(reply)), None)
    answer = marked_answer(reply) or stated
    if _NUMBER.fullmatch(expected):
        numbers = _NUMBER.findall(answer or reply)
        return numbers[-1].replace(",", "") if numbers else ""
    return answer or reply.rpartition("\n")[2]


def _is_right(answer: str, gold: dict[str, Any]) -> bool:
    try:
        return _scorer(gold["task"])(answer, gold) >= 1
    except ValueError:  # as a scorer says that the text is no number
        return False


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    answer = _answer_in(response, str(gold["answer"])).strip()
    is_right = any(_is_right(text, gold) for text in {answer, undressed(answer)})
    return Verdict(float(is_right), answered=bool(answer))
