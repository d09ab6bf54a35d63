"""One record of a data file. Its columns answer to any letter case, and it knows which of them were read."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import numpy as np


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


def require_unicode(text: str) -> None:
    if not text.isascii() and (half := re.search("[\ud800-\udfff]", text)):
        raise RowError(f"it holds \\u{ord(half[0]):x}, half of a character such as an emoji: the text was cut there")


def as_text(value: Any, what: str, indented: bool = False) -> str:
    """A cell as text: 27.0 is `27`, and line ends and accents have one spelling.

    With `indented`, its first line keeps its indentation. One space before a single line is only padding.
    """
    if is_blank(value):
        raise BlankError(f"its {what} is empty")
    if isinstance(value, list | dict):
        raise RowError(f"its {what} is a {type(value).__name__}, not text")
    if isinstance(value, float) and math.isfinite(value):
        single = np.float32(value) if abs(value) < 2**24 else np.nan  # a 32-bit column's 2.7 comes as 2.700000047683716
        value = format(Decimal(str(single + 0) if float(single) == value else repr(value)).normalize(), "f")
    text = unicodedata.normalize("NFC", str(value)).replace("\r\n", "\n").rstrip()
    require_unicode(text)
    bare = text.lstrip()
    indentation = text[: len(text) - len(bare)].rpartition("\n")[2]
    return indentation + bare if indented and (indentation != " " or "\n" in bare) else bare


def as_structure(value: Any) -> Any:
    """A list or mapping that a CSV cell holds as JSON or as pandas prints it. Anything else comes back as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
                return parse(value.strip())
    return value


@dataclass
class FileFacts:
    """What the rows of one file share. It is complete once they have all been read."""

    columns: set[str] = field(default_factory=set)
    unnamed: set[str] = field(default_factory=set)
    """What it holds outside the rows' columns, such as cells under an empty header."""
    decimal_comma: bool = False
    """Where spreadsheets separate cells with semicolons, they write 3.5 as 3,5."""
    pads_records: bool = False
    """Parquet gives every nested record all the fields that any of them has, as nulls."""


class Row(Mapping[str, Any]):
    def __init__(self, cells: Mapping[str, Any], origin: str = "", file: FileFacts | None = None) -> None:
        # Of `question` and `Question` in one row, the second keeps its spelling.
        self._cells = {name if fold(name) in cells else fold(name): value for name, value in cells.items()}
        self.origin, self.file = origin, file or FileFacts()
        self.file.columns.update(self._cells)
        self.read: set[str] = set()
        """The file's columns that have been asked for."""
        self.passed_over: set[str] = set()
        """Fields within those that their reader had no use for."""
        self._original, self._sources = self._cells, dict[str, Collection[str]]()

    def _find(self, column: str) -> tuple[str, Any]:
        """A dot reaches into a nested record, as in `extra_info.answer`."""
        if (name := column if column in self._cells else fold(column)) in self._cells:
            return name, self._cells[name]
        outer, _, inner = name.partition(".")
        if inner and isinstance(nested := as_structure(self._cells.get(outer)), Mapping):
            return name, Row(nested)[inner]
        raise KeyError(column)

    def __getitem__(self, column: str) -> Any:
        name, value = self._find(column)
        self.read.update(self.sources(name))
        return value

    def __contains__(self, column: object) -> bool:
        with suppress(KeyError):
            return bool(self._find(str(column)))
        return False

    def __iter__(self) -> Iterator[str]:
        return iter(self._cells)

    def __len__(self) -> int:
        return len(self._cells)

    def peek(self, *columns: str) -> Any:
        """The first of these columns that the row has, without counting it as read; else None."""
        return next((self._find(column)[1] for column in columns if column in self), None)

    def first(self, *columns: str) -> Any:
        """The value of the first of these columns that the row has. One that only other rows have is empty."""
        for column in columns:
            if column in self:
                return self[column]
        if any(
            column in self.file.columns or column.partition(".")[0] in self.file.columns - set(self)
            for column in columns
        ):
            return None
        raise RowError(f"it has no column {' or '.join(map(repr, columns[:3]))}, only {', '.join(self)}")

    def sources(self, column: str) -> Collection[str]:
        """The file's columns that one of its own stands for."""
        return self._sources.get(column, (column,))

    def with_cell(self, column: str, value: Any, made_from: Collection[str], without: Collection[str] = ()) -> "Row":
        """A view with one more cell. Reading that counts as reading the file's columns that it was `made_from`."""
        view = Row({}, self.origin, self.file)
        view._cells = {name: cell for name, cell in self._cells.items() if name not in without} | {column: value}
        view._original, view._sources = self._original, self._sources | {column: made_from}
        view.read, view.passed_over = self.read, self.passed_over
        return view

    def unused(self) -> list[str]:
        return [*_unread(self._original, "", self.read), *self.passed_over]


def _unread(cells: Mapping[str, Any], prefix: str, read: Collection[str]) -> Iterator[str]:
    for name, value in cells.items():
        path = prefix + (fold(name) if prefix else name)
        if path in read or is_blank(value):
            continue
        if any(other.startswith(f"{path}.") for other in read) and isinstance(inner := as_structure(value), Mapping):
            yield from _unread(inner, f"{path}.", read)
        else:
            yield path
