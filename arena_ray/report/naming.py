"""The words that tables, figures and the terminal share."""

import math
from typing import Any

from arena_ray.evaluation.comparison import Row
from arena_ray.evaluation.record import ArenaRecord


def trial_name(row: Row) -> str:
    return row["trial_label"] + (" (grpo)" if row.get("algorithm") == "grpo" else "")


def point_name(row: Row) -> str:
    """A rotation's path is named unless it is the default."""
    rotation = row["method"] == "oft" and row["path"] not in (None, "generator")
    return "" if row["algorithm"] == "base" else row["point_label"] + (f" {row['path']}" if rotation else "")


def tasks(arena: ArenaRecord) -> str:
    return f"{arena.model}. Target: {arena.tasks('target') or 'none'}. General: {arena.tasks('general')}."


def number(value: Any, form: str = ".1f") -> str:
    return "" if value is None or math.isnan(value) else format(value, form.replace(".", "z.", 1))


def interval(row: Row, name: str) -> str:
    low, high = (number(row[f"{name}_{end}"], "+.1f") for end in ("lo", "hi"))
    return f"[{low}, {high}]" if low else ""


def count(parameters: int | None) -> str:
    if not parameters:
        return ""
    unit, letter = next(pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "K"), (1, "")) if parameters >= pair[0])
    return f"{parameters / unit:.2f}{letter}" if letter else str(parameters)
