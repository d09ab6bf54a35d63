"""A JSON object, field by field. A field that the answer does not have counts as one that is wrong."""

from collections.abc import Iterator
from typing import Any

from arena_ray.tasks.graders.json import answers_in, gold, same
from arena_ray.tasks.graders.verdict import FIELD, Verdict

__all__ = ["gold", "grade"]


def _leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """A list is one field."""
    if isinstance(value, dict) and value:
        for name, inner in value.items():
            yield from _leaves(inner, (*path, name))
    else:
        yield path, value


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    values = answers_in(response)
    expected = dict(_leaves(gold["answer"]))
    given = dict(_leaves(values[0])) if len(values) == 1 else {}
    right = {path: path in given and same(given[path], value) for path, value in expected.items()}
    score = sum(right.values()) / len(expected.keys() | given.keys())
    extras = {FIELD + ".".join(path): float(is_right) for path, is_right in right.items() if path}
    return Verdict(score, bool(given), {"parses": float(bool(given)), "all_fields": float(score == 1)} | extras)
