"""The words that tables, figures and the terminal share."""

import math
from collections.abc import Iterable

from arena_ray.planning.plan import Arena, PlannedBenchmark
from arena_ray.scoring.rows import Labels, PointRow
from arena_ray.scoring.scorer import Change


def trial_name(row: PointRow | Labels) -> str:
    return row.trial_label + (" (grpo)" if row.algorithm == "grpo" else "")


def point_name(row: PointRow) -> str:
    """A rotation's path is named unless it is the default."""
    rotation = row.method == "oft" and row.path not in (None, "generator")
    return "" if row.is_base else row.point_label + (f" {row.path}" if rotation else "")


def full_name(row: PointRow) -> str:
    return "the base model" if row.is_base else f"{trial_name(row)} at {point_name(row)}"


def seed_name(row: PointRow, arena: Arena) -> str:
    """Names one checkpoint's point, with its seed if the sweep has several."""
    has_seeds = len({trial.seed for trial in arena.trials} - {None}) > 1
    return f"{full_name(row)}, seed {row.seed}" if has_seeds and row.seed is not None else full_name(row)


def verdict(row: PointRow) -> str:
    marks = {"recommended": row.recommended, "task-only": row.task_only, "contender": row.contender}
    return next((mark for mark, holds in marks.items() if holds), "")


def score(row: PointRow, value: float, form: str = ".1f") -> str:
    """With a tilde if a race stopped the point, which makes its scores estimates."""
    text = number(value, form)
    return f"~{text}" if text and row.partial else text


def unit_of(benchmark: PlannedBenchmark) -> str:
    """A share of the questions is in percent. An F1, a chrF or a reward is a bare number."""
    kind = benchmark.kind
    return "" if kind.counts_items or kind.is_an_overlap or kind.is_a_reward else "%"


def finding(change: Change) -> str:
    """Says whether the 95% interval of a change leaves out zero."""
    if change.lo > 0:
        return "clearly better"
    return "clearly worse" if change.hi < 0 else "no clear change"


def abridged(text: str, most: int) -> str:
    """Keeps the end of a long text too, as that is where a question is asked and an answer given."""
    if len(text) <= most:
        return text or "(empty)"
    return f"{text[: most // 2]} [{len(text) - most:,} characters left out] {text[-(most // 2) :]}"


def task_name(benchmark: str) -> str:
    return benchmark.removesuffix("_holdout").replace("_", " ")


def listed(names: Iterable[str], most: int = 3) -> str:
    """Such as `a, b, c and 2 more`."""
    *others, last = distinct = list(dict.fromkeys(names))
    if len(distinct) > most:
        others = distinct[:most]
        last = f"{len(distinct) - most} more"
    return f"{', '.join(others)} and {last}" if others else last


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def tasks(arena: Arena) -> str:
    return f"{arena.model}. Target: {arena.tasks('target') or 'none'}. General: {arena.tasks('general')}."


def number(value: float | None, form: str = ".1f") -> str:
    return "" if value is None or math.isnan(value) else format(value, form.replace(".", "z.", 1))


def interval(change: Change) -> str:
    low = number(change.lo, "+.1f")
    high = number(change.hi, "+.1f")
    return f"[{low}, {high}]" if low else ""


def count(parameters: int | None) -> str:
    if not parameters:
        return ""
    unit, letter = next(pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "K"), (1, "")) if parameters >= pair[0])
    return f"{parameters / unit:.2f}{letter}" if letter else str(parameters)
