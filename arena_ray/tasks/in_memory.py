"""Rows that a program holds, where a sweep takes a file: a DataFrame, a `datasets.Dataset` or a list of dicts."""

import json
from collections.abc import Mapping
from itertools import count
from os import PathLike, fspath
from pathlib import Path
from typing import Any

SCRATCH_PREFIX = "arena-rows-"
_OF_TASKS = ("sweep", "data", "target", "general", "prompts", "rows")
_OF_AN_ENTRY = {"name", "path", "harness"}


def saved_in(folder: Path, value: Any, key: str) -> Any:
    """The setting, with each table in it replaced by the path of a copy. The copy is named after its key."""
    name = key.removesuffix(".path").rpartition(".")[2]
    if hasattr(value, "to_parquet") or (name in _OF_TASKS and _are_rows(value)):
        names = (name if number == 1 else f"{name}_{number}" for number in count(1))
        return _saved(value, folder / next(free for free in names if not any(folder.glob(f"{free}.*"))))
    if isinstance(value, Mapping):
        return {inner: saved_in(folder, x, key if inner == "path" else str(inner)) for inner, x in value.items()}
    if isinstance(value, list | tuple):
        return [saved_in(folder, entry, key) for entry in value]
    return fspath(value) if isinstance(value, PathLike) else value


def _are_rows(value: Any) -> bool:
    """And not a sweep file's entries."""
    from arena_ray.tasks.task import BenchmarkSettings, DataSettings

    settings = {*BenchmarkSettings.model_fields, *DataSettings.model_fields}
    if not (isinstance(value, list) and value and all(isinstance(row, Mapping) for row in value)):
        return False
    return any(_OF_AN_ENTRY.isdisjoint(row) or len(row.keys() - settings) > 1 for row in value)


def _saved(table: Any, stem: Path) -> str:
    if hasattr(table, "features"):  # Parquet keeps its classes' names
        path = f"{stem}.parquet"
        table.to_parquet(path)
        return path
    rows = table if isinstance(table, list) else table.astype(object).where(table.notna(), None).to_dict("records")
    lines = (json.dumps(dict(row), default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x)) for row in rows)
    path = f"{stem}.jsonl"
    Path(path).write_text("\n".join(lines))
    return path
