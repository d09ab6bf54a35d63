"""Records from workbooks, and from CSV and TSV text as spreadsheets save it."""

import csv
import io
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from python_calamine import CalamineWorkbook

from arena_ray.errors import InputError
from arena_ray.tasks.names import ANSWERS, CHATS, CLASSES, PROMPTS, RESPONSES
from arena_ray.tasks.row import FileFacts, as_text, fold

DELIMITERS = ",;\t|"
TITLE_LINES = 10
ERROR_VALUES = {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!"}
REPEATED = "{}#{}"
_USUAL = {*CHATS, *PROMPTS, *RESPONSES, *ANSWERS, *CLASSES}
_QUOTING = 'a cell that starts with " must end with one, and double any within it'

Line = tuple[int, list[str]]
"""Its number in the file, and its cells."""
Records = Iterator[tuple[str, dict[str, str]]]


def delimited_records(text: str, path: Path, facts: FileFacts, named: Collection[str], is_tsv: bool) -> Records:
    lines = io.StringIO(text, newline=None).readlines()
    delimiters = ["\t" if is_tsv and "\t" in text else max(DELIMITERS, key=x.count) for x in lines[:TITLE_LINES]]
    ranks = [_as_a_header(line.split(delimiter), named) for line, delimiter in zip(lines, delimiters, strict=False)]
    if ranks:
        start = ranks.index(max(ranks))
        facts.decimal_comma = delimiters[start] == ";"
        yield from _records(_split(lines[start:], start + 1, delimiters[start], path), path, facts)


def workbook_records(path: Path, facts: FileFacts, named: Collection[str]) -> Records:
    """Of the first sheet with the likeliest header."""
    book, sheets, ranks = CalamineWorkbook.from_path(path), {}, dict[tuple[str, int], tuple[int, int]]()
    for name in book.sheet_names:
        rows = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
        sheets[name] = [[x if isinstance(x, str) else as_text(x, "cell") for x in cells] for cells in rows]
        ranks |= {(name, place): _as_a_header(cells, named) for place, cells in enumerate(sheets[name][:TITLE_LINES])}
    if ranks:
        sheet, start = max(ranks, key=ranks.__getitem__)
        facts.unnamed |= {f"the sheet {name}" for name, _ in ranks if name != sheet}
        yield from _records(enumerate(sheets[sheet][start:], start + 1), path, facts)


def _as_a_header(cells: Sequence[str], named: Collection[str]) -> tuple[int, int]:
    """How much a line looks like one. A title has no column's name, and fills one cell."""
    filled = {fold(cell.strip(' "\n')) for cell in cells} - {""}
    return min(2, len(filled & {*_USUAL, *map(fold, named)})), min(2, len(filled))


def _split(lines: Sequence[str], first: int, delimiter: str, path: Path) -> list[Line]:
    """Tab-separated files are often written with no quoting, so there lines that each look like a row are rows."""
    plain = [(number, line.removesuffix("\n").split(delimiter)) for number, line in enumerate(lines, first)]
    widths = {len(cells) for _, cells in plain if cells != [""]}
    may_be_plain = delimiter == "\t" and len(widths) == 1 and widths != {1}
    csv.field_size_limit(2**31 - 1)
    reader, split, place = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), [], 0
    try:
        for cells in reader:
            # Only before a quote are spaces mere padding.
            split.append((first + place, cells) if '"' in lines[place] else plain[place])
            place = reader.line_num
    except csv.Error as error:
        if not may_be_plain:
            raise InputError(f"{path}, line {first + place}: {error}; {_QUOTING}") from error
    return plain if may_be_plain and len(split) < len(plain) else split


def _records(lines: Iterable[Line], path: Path, facts: FileFacts) -> Records:
    (_, titles), *rows = lines
    names, seen = [], Counter[str]()
    for name in map(fold, titles):
        seen[name] += 1
        names.append(name if not name or seen[name] == 1 else REPEATED.format(name, seen[name]))
    for number, cells in rows:
        if any(cell.strip() for cell in cells[len(names) :]):
            columns = ", ".join(filter(None, names))
            raise InputError(f"{path}, line {number}: {len(cells)} cells under a header of {len(names)} ({columns})")
        is_header = all(fold(cell.strip("\ufeff")) == name for cell, name in zip(cells, names, strict=False))
        if not is_header:  # which files that were joined repeat
            pairs = list(zip(names, cells + [""] * len(names), strict=False))
            facts.unnamed |= {f"column {n}" for n, (name, cell) in enumerate(pairs, 1) if not name and cell.strip()}
            yield f"line {number}", {name: "" if cell in ERROR_VALUES else cell for name, cell in pairs if name}
