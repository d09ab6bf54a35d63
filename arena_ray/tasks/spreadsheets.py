"""Records from a table of cells: a workbook's sheet, or CSV and TSV text as spreadsheets save it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from arena_ray.errors import InputError
from arena_ray.tasks.names import ANSWERS, CHATS, CLASSES, PROMPTS, RESPONSES
from arena_ray.tasks.row import FileFacts, fold
from arena_ray.tasks.words import count_words
from arena_ray.tasks.workbooks import Line, visible_sheets

DELIMITERS = ",;\t|"
TITLE_LINES = 10
NAME_WORDS = 4
"""A longer cell reads as a sentence, and not as a column's name."""
ERROR_VALUES = {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!"}
REPEATED = "{}#{}"
_USUAL = {*CHATS, *PROMPTS, *RESPONSES, *ANSWERS, *CLASSES}
_QUOTING = 'a cell that starts with " must end with one, and double any within it'
_FIGURE = re.compile(r"[-+$(]?\d[\d .,:/-]*[%)]?")
"""A number, a date or a time."""

Records = Iterator[tuple[str, dict[str, str]]]


def delimited_records(text: str, path: Path, facts: FileFacts, named: Collection[str], is_tsv: bool) -> Records:
    lines = io.StringIO(text, newline=None).readlines()
    delimiters = ["\t" if is_tsv and "\t" in text else max(DELIMITERS, key=x.count) for x in lines[:TITLE_LINES]]
    tops = [line.split(delimiter) for line, delimiter in zip(lines, delimiters, strict=False)]
    if not tops:
        return
    start = _header_among(tops, named)
    delimiter = delimiters[start]
    facts.decimal_comma = delimiter == ";"
    yield from _records(_split(lines[start:], start + 1, delimiter, path), path, facts, named)


def workbook_records(path: Path, facts: FileFacts, named: Collection[str]) -> Records:
    """Reads the first visible sheet that has the likeliest header."""
    sheets = visible_sheets(path)
    tops = {name: [cells for _, cells in lines[:TITLE_LINES]] for name, lines in sheets.items() if lines}
    if not tops:
        return
    starts = {name: _header_among(top, named) for name, top in tops.items()}
    sheet = max(tops, key=lambda name: _as_a_header(tops[name][starts[name]], named))
    facts.unnamed |= {f"the sheet {name}" for name in tops if name != sheet}
    yield from _records(sheets[sheet][starts[sheet] :], path, facts, named)


def _header_among(lines: Sequence[Sequence[str]], named: Collection[str]) -> int:
    """Returns the place of the likeliest header. A label such as `question` recurs, and so does not make a line one."""
    counts = Counter(fold(cell.strip(' "\n')) for cells in lines for cell in cells)

    def rank(cells: Sequence[str]) -> tuple[int, int]:
        known, filled = _as_a_header(cells, named)
        once = [cell for cell in cells if counts[fold(cell.strip(' "\n'))] == 1]
        return known if known == 2 else _as_a_header(once, named)[0], filled

    return max(range(len(lines)), key=lambda place: rank(lines[place]))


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
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    split = []
    place = 0
    try:
        for cells in reader:
            # Only before a quote are spaces mere padding.
            split.append((first + place, cells) if '"' in lines[place] else plain[place])
            place = reader.line_num
    except csv.Error as error:
        if not may_be_plain:
            raise InputError(f"{path}, line {first + place}: {error}; {_QUOTING}") from error
    return plain if may_be_plain and len(split) < len(plain) else split


def _is_a_row(top: Sequence[str], below: Sequence[Line], named: Collection[str]) -> bool:
    """Whether the line where a header would stand holds what the lines below it hold."""
    names = [fold(cell) for cell in top]
    is_numbered = names == [str(place) for place in range(len(names))]  # as pandas names columns
    if is_numbered or _as_a_header(top, named)[0] == 2:
        return False
    rows = [cells for _, cells in below if not _repeats(cells, names)]
    has_a_like_cell = has_a_name = False
    for place, name in enumerate(names):
        column = [fold(cells[place]) for cells in rows if place < len(cells) and cells[place].strip()]
        if not (name and column):
            continue
        if name in map(fold, named):
            return False
        if all(map(_FIGURE.fullmatch, column)):
            has_a_like_cell |= bool(_FIGURE.fullmatch(name))
            has_a_name |= not _FIGURE.fullmatch(name)
        elif name in column:
            has_a_like_cell = True
        else:
            has_a_like_cell |= count_words(top[place]) > NAME_WORDS
            has_a_name |= name in _USUAL or _are_all_seen(column)
    return has_a_like_cell and not has_a_name


def _are_all_seen(column: Sequence[str]) -> bool:
    """Whether a value that is new to the column would be a surprise, as it is among a few labels that all recur."""
    singles = sum(count == 1 for count in Counter(column).values())
    return len(column) >= 20 * (singles + 1)


def _repeats(cells: Sequence[str], names: Sequence[str]) -> bool:
    """Whether a line is the header again, as in files that were joined."""
    return all(fold(cell.strip("\ufeff")) == name for cell, name in zip(cells, names, strict=False))


def _column_names(titles: Sequence[str]) -> list[str]:
    names = []
    seen = Counter[str]()
    for name in map(fold, titles):
        seen[name] += 1
        names.append(name if not name or seen[name] == 1 else REPEATED.format(name, seen[name]))
    return names


def _records(table: Sequence[Line], path: Path, facts: FileFacts, named: Collection[str]) -> Records:
    (_, titles), *rows = table
    if _is_a_row(titles, rows, named):
        titles = [f"column_{number}" for number in range(1, len(titles) + 1)]
        rows = list(table)
        facts.notes.append(f"{path} has no header, so its columns are called {', '.join(titles)}")
    names = _column_names(titles)
    facts.spellings |= {name: title for name, title in zip(names, titles, strict=True) if name and name == fold(title)}
    for number, cells in rows:
        if any(cell.strip() for cell in cells[len(names) :]):
            columns = ", ".join(filter(None, names))
            raise InputError(f"{path}, line {number}: {len(cells)} cells under a header of {len(names)} ({columns})")
        if not _repeats(cells, names):
            pairs = list(zip(names, cells + [""] * len(names), strict=False))
            facts.unnamed |= {f"column {n}" for n, (name, cell) in enumerate(pairs, 1) if not name and cell.strip()}
            yield f"line {number}", {name: "" if cell in ERROR_VALUES else cell for name, cell in pairs if name}
