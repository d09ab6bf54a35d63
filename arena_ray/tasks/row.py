"""One record of a data file, whose columns answer to any letter case."""

import ast
import json
import math
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any


class RowError(Exception):
    """Something is wrong with a row. Whoever catches this names the file and the row."""


class BlankError(RowError):
    """A cell that the task needs is empty, so the row is dropped and counted."""


def fold(column: str) -> str:
    return "_".join(unicodedata.normalize("NFC", column).casefold().split())


def is_blank(value: Any) -> bool:
    return (
        value is None
        or (isinstance(value, float) and math.isnan(value))
        or (isinstance(value, str) and not value.strip())
    )


def as_text(value: Any, what: str) -> str:
    """A cell as text: 27.0 is `27`, and line ends and accents have one spelling."""
    if is_blank(value):
        raise BlankError(f"its {what} is empty")
    if isinstance(value, list | dict):
        raise RowError(f"its {what} is a {type(value).__name__}, not text")
    if isinstance(value, float):
        value = int(value) if value.is_integer() else f"{value:.15f}".rstrip("0") if abs(value) < 1e-4 else value
    return unicodedata.normalize("NFC", str(value)).replace("\r\n", "\n").strip()


def as_structure(value: Any) -> Any:
    """A list or mapping that a CSV cell holds as JSON or as pandas prints it. Anything else comes back as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
                return parse(value.strip())
    return value


class Row(Mapping[str, Any]):
    def __init__(self, cells: Mapping[str, Any], origin: str = "") -> None:
        # Of `question` and `Question` in one row, the second keeps its spelling.
        self._cells = {name if fold(name) in cells else fold(name): value for name, value in cells.items()}
        self.origin = origin

    def __getitem__(self, column: str) -> Any:
        """A dot reaches into a nested record, as in `extra_info.answer`."""
        if (name := column if column in self._cells else fold(column)) in self._cells:
            return self._cells[name]
        outer, _, inner = name.partition(".")
        if inner and isinstance(nested := as_structure(self._cells.get(outer)), Mapping):
            return Row(nested)[inner]
        raise KeyError(column)

    def __iter__(self) -> Iterator[str]:
        return iter(self._cells)

    def __len__(self) -> int:
        return len(self._cells)

    def first(self, *columns: str) -> Any:
        """The value of the first of these columns that the row has."""
        for column in columns:
            if column in self:
                return self[column]
        raise RowError(f"it has no column {' or '.join(map(repr, columns[:3]))}, only {', '.join(self)}")
