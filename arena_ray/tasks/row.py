"""One record of a data file. Its columns answer to any letter case."""

import ast
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
from tqdm import tqdm

T = TypeVar("T")

MANY_ROWS = 20_000


class RowError(Exception):
    """Something is wrong with a row. Whoever catches this names the file and the row."""


class BlankError(RowError):
    """A cell that the task needs is empty, so the row is dropped and counted."""

    cause = "with an empty cell"


class RejectedError(BlankError):
    """The file marks this row as one not to learn from."""

    cause = "marked as not to be learnt"


class TotalError(BlankError):
    """This row sums up the others, as at the foot of a spreadsheet."""

    cause = "that give a total"


def with_progress(rows: Sequence[T], words: str) -> Iterator[T]:
    return iter(tqdm(rows, words, leave=False, mininterval=1, unit=" rows", disable=len(rows) < MANY_ROWS))


@lru_cache(4096)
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
            failures = suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError)
            with failures, warnings.catch_warnings(action="ignore"):
                return parse(value.strip())
    return value


@dataclass(eq=False)
class FileFacts:
    """What the rows of one file share."""

    unnamed: set[str] = field(default_factory=set)
    """What it holds outside the rows' columns, such as cells under an empty header."""
    notes: list[str] = field(default_factory=list)
    """What was guessed in reading it, in words for its user."""
    spellings: dict[str, str] = field(default_factory=dict)
    """By a column's name in its rows, the name as the file has it."""
    decimal_comma: bool = False
    """Where spreadsheets separate cells with semicolons, they write 3.5 as 3,5."""
    pads_records: bool = False
    """Parquet gives every nested record all the fields that any of them has, as nulls."""


class Row(Mapping[str, Any]):
    """A record's cells by their columns' names."""

    def __init__(self, cells: Mapping[str, Any], origin: str = "", file: FileFacts | None = None) -> None:
        # Of `question` and `Question` in one row, the second keeps its spelling.
        self._cells = {name if fold(name) in cells else fold(name): value for name, value in cells.items()}
        self.origin = origin
        self.file = file or FileFacts()

    def __getitem__(self, column: str) -> Any:
        """A dot reaches into a nested record, as in `extra_info.answer`, or into each of a list of them."""
        if (name := column if column in self._cells else fold(column)) in self._cells:
            return self._cells[name]
        outer, _, inner = name.partition(".")
        if inner and isinstance(nested := as_structure(self._cells.get(outer)), Mapping):
            return Row(nested)[inner]
        if inner and isinstance(nested, list) and all(isinstance(record, Mapping) for record in nested):
            return [Row(record)[inner] for record in nested]
        raise KeyError(column)

    def __iter__(self) -> Iterator[str]:
        return iter(self._cells)

    def __len__(self) -> int:
        return len(self._cells)

    def any_of(self, *columns: str) -> Any:
        """The value of the first of these columns that the row has, or None."""
        return next((self[column] for column in columns if column in self), None)

    def first(self, *columns: str) -> Any:
        """The same, where it must have one."""
        if not any(column in self for column in columns):
            raise RowError(f"it has no column {' or '.join(map(repr, columns[:3]))}, only {', '.join(self)}")
        return self.any_of(*columns)

    def with_cells(self, cells: Mapping[str, Any], without: Collection[str] = ()) -> "Row":
        changed = Row({}, self.origin, self.file)
        changed._cells = {name: cell for name, cell in self._cells.items() if name not in without} | dict(cells)
        return changed
