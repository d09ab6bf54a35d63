"""A JSON list, or an object of lists, such as the entities in a text. The score is the F1 over its items."""

import json
from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Any

from arena_ray.tasks.graders.json import answers_in, gold
from arena_ray.tasks.graders.verdict import Verdict

__all__ = ["gold", "grade"]


def _items(value: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    """Yields each member of a list, and each other value that is filled in, together with the field that holds it."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _items(inner, (*path, name))
    elif value not in (None, ""):
        for member in value if isinstance(value, list) else [value]:
            yield json.dumps([path, member], sort_keys=True)


def _count_shared(given: list[str], right: list[str], in_order: bool) -> int:
    if in_order:
        return sum(block.size for block in SequenceMatcher(None, given, right, autojunk=False).get_matching_blocks())
    return (Counter(given) & Counter(right)).total()


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    """Order counts only in a bare list of plain values, as that may be a ranking."""
    answer = gold["answer"]
    values = answers_in(response)
    is_answered = len(values) == 1 and type(values[0]) is type(answer)
    given = list(_items(values[0] if is_answered else None))
    right = list(_items(answer))
    in_order = isinstance(answer, list) and not any(isinstance(member, dict) for member in answer)
    return Verdict.of_f1(_count_shared(given, right, in_order), len(given) + len(right), is_answered)
