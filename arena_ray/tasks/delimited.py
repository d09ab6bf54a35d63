"""Records from CSV and TSV text, as spreadsheets save it."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, dropwhile, islice
from pathlib import Path

from arena_ray.errors import InputError
from arena_ray.tasks.names import ANSWERS, CHATS, CLASSES, PROMPTS, RESPONSES
from arena_ray.tasks.row import FileFacts, fold

DELIMITERS = ",;\t|"
TITLE_LINES = 8
_USUAL = {*CHATS, *PROMPTS, *RESPONSES, *ANSWERS, *CLASSES}
_QUOTING = 'a cell that starts with " must end with one, and double any within it'

NumberedLine = tuple[int, str]


def records_in(
    lines: Iterator[str], path: Path, facts: FileFacts, longest_cell: int
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each with the line that it starts on."""
    numbered = dropwhile(lambda x: not x[1].strip(" \t,;\n") or x[1].lower().startswith("sep="), enumerate(lines, 1))
    if not (start := list(islice(numbered, TITLE_LINES))):
        return
    _require_no_title(start, path)
    delimiter = max(DELIMITERS, key=start[0][1].count)
    facts.decimal_comma = delimiter == ";"
    csv.field_size_limit(longest_cell)
    rows = _cells(chain(start, numbered), delimiter, path)
    header = [fold(column) for column in next(rows)[1]]
    if len(names := [name for name in header if name]) > len(set(names)):
        raise InputError(f"{path}: the header names a column twice")
    for number, cells in rows:
        if any(cell.strip() for cell in cells[len(header) :]):
            hint = f"; if line {start[0][0]} is a title, remove it" if len(names) == 1 else ""
            found = f"{len(cells)} cells under a header of {len(header)} ({', '.join(names)})"
            raise InputError(f"{path}, line {number}: {found}{hint}")
        if [fold(cell) for cell in cells] != header:  # files that were joined repeat it
            pairs = list(zip(header, cells + [""] * len(header), strict=False))
            facts.unnamed |= {f"column {n}" for n, (name, cell) in enumerate(pairs, 1) if cell.strip() and not name}
            yield f"line {number}", {name: cell for name, cell in pairs if name}


def _require_no_title(start: Sequence[NumberedLine], path: Path) -> None:
    def usual_names(line: str) -> set[str]:
        return _USUAL & {fold(cell.strip(' "\n')) for cell in re.split(f"[{DELIMITERS}]", line)}

    (first, title), *others = start
    if not usual_names(title):
        for number, line in others:
            if len(usual_names(line)) > 1 and _shape(line) != _shape(title):
                raise InputError(f"{path}, line {first}: a title stands above the header in line {number}; remove it")


def _shape(line: str) -> tuple[str, int]:
    """Its delimiter, and how many of its cells are filled."""
    delimiter = max(DELIMITERS, key=line.count)
    return delimiter, sum(bool(cell.strip()) for cell in line.split(delimiter))


def _cells(lines: Iterator[NumberedLine], delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    taken: list[NumberedLine] = []

    def remembered() -> Iterator[str]:
        for numbered in lines:
            taken.append(numbered)
            yield numbered[1]

    try:
        for cells in csv.reader(remembered(), delimiter=delimiter, skipinitialspace=True, strict=True):
            if delimiter == "\t" and _swallowed_rows([line for _, line in taken], len(cells)):
                raise csv.Error(f"a quote that opens here is not closed until line {taken[-1][0]}")
            if len(taken) == 1 and '"' not in (line := taken[0][1]):  # only before a quote are spaces mere padding
                cells = line.removesuffix("\n").split(delimiter)
            yield taken[0][0], cells
            taken.clear()
    except csv.Error as error:
        raise InputError(f"{path}, line {taken[0][0]}: {error}; {_QUOTING}") from error


def _swallowed_rows(lines: Sequence[str], columns: int) -> bool:
    """Tab-separated files are often written with no quoting, so lines that each look like a row are rows."""
    filled = [line for line in lines if line.strip()]
    return len(filled) > 1 < columns and all(x.count("\t") == columns - 1 for x in filled) and filled[1][0] != "\t"
