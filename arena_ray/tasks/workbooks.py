"""The cells of a workbook's visible sheets, as text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any
from zipfile import ZipFile, is_zipfile

from arena_ray.errors import InputError
from arena_ray.tasks.row import as_text, is_blank

MOST_DENSE_CELLS = 2**22
"""Calamine is ten times as fast as openpyxl, but takes 32 bytes for each cell up to a sheet's furthest one."""

Line = tuple[int, list[str]]
"""Its number in the file, and its cells."""


def visible_sheets(path: Path) -> dict[str, list[Line]]:
    """Returns the lines that hold anything, by the sheet's name."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        with CalamineWorkbook.from_path(path) as book:
            names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
            if _largest_area(path) > MOST_DENSE_CELLS:
                return {name: _lines(_streamed(path, name)) for name in names}
            return {name: _lines(_dense(book.get_sheet_by_name(name))) for name in names}
    except CalamineError as error:
        raise InputError(f"cannot read {path}: {error}") from error


def _largest_area(path: Path) -> int:
    """Counts the cells that an .xlsx file says its largest sheet spans. One stray space can make that billions."""
    from openpyxl.utils import column_index_from_string

    if not is_zipfile(path):
        return 0
    areas = [0]
    with ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as part:
                if corner := re.search(rb'dimension ref="(?:\w+:)?([A-Z]{1,3})(\d{1,7})"', part.read(4096)):
                    areas.append(column_index_from_string(corner[1].decode()) * int(corner[2]))
    return max(areas)


def _dense(sheet: Any) -> Iterator[Sequence[Any]]:
    """Calamine leaves out the columns before the first that is used."""
    if sheet.start:
        yield from ([""] * sheet.start[1] + cells for cells in sheet.iter_rows())


def _streamed(path: Path, name: str) -> Iterator[Sequence[Any]]:
    from openpyxl import load_workbook
    from openpyxl.utils.escape import unescape

    with closing(load_workbook(path, read_only=True, data_only=True)) as book:
        book[name].reset_dimensions()
        for cells in book[name].iter_rows(values_only=True):
            yield [unescape(cell) if isinstance(cell, str) else cell for cell in cells]


def _lines(rows: Iterable[Sequence[Any]]) -> list[Line]:
    numbered = enumerate(rows, 1)
    return [(number, list(map(_text, cells))) for number, cells in numbered if not all(map(is_blank, cells))]


def _text(cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    return "" if is_blank(cell) else as_text(cell, "cell").removesuffix(" 00:00:00")
