"""Rows from Parquet, JSON Lines, JSON and CSV files."""

import csv
import gzip
import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from arena_ray.errors import InputError
from arena_ray.tasks.row import Row, fold, is_blank

MAX_ROW_CHARACTERS = 1_000_000
SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(path: Path) -> Iterator[Row]:
    """Rows with nothing in them are passed over."""
    if suffix_of(path) not in SUFFIXES:
        raise InputError(f"{path}: the name must end in one of {', '.join(SUFFIXES)}")
    try:
        for place, cells in _records(path):
            if (row := checked_row(cells, f"{path}, {place}")) is not None:
                yield row
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text (it holds the byte {error.object[error.start]:#x}): save it as UTF-8"
        ) from error
    except (OSError, EOFError, pa.ArrowException, RecursionError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def checked_row(cells: Any, origin: str) -> Row | None:
    if not isinstance(cells, dict):
        raise InputError(f"{origin}: expected a record with named fields, not {type(cells).__name__}")
    if _characters(cells) > MAX_ROW_CHARACTERS:
        raise _too_long(origin)
    if len(row := Row(cells, origin)) < len(cells):
        raise InputError(f"{origin}: two columns differ only in case or spacing")
    return None if all(map(is_blank, cells.values())) else row


def _too_long(origin: str) -> InputError:
    return InputError(f"{origin}: a row may hold at most {MAX_ROW_CHARACTERS:,} characters")


def _characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    suffix = suffix_of(path)
    if suffix == ".parquet":
        records = chain.from_iterable(batch.to_pylist() for batch in pq.ParquetFile(path).iter_batches(256))
        yield from ((f"row {number}", record) for number, record in enumerate(records, 1))
        return
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        if suffix in (".csv", ".tsv"):
            yield from _table(_lines(file, path), path)
        elif suffix == ".json":
            yield from _document(file.read(), path)
        else:
            for number, line in enumerate(_lines(file, path), 1):
                if line.strip():
                    yield f"line {number}", _parse(line, path, number)


def _lines(file: IO[Any], path: Path) -> Iterator[str]:
    limit = 6 * MAX_ROW_CHARACTERS  # JSON can spend six characters on one
    for number, line in enumerate(iter(partial(file.readline, limit), ""), 1):
        if len(line) == limit:
            raise _too_long(f"{path}, line {number}")
        yield line


def _parse(text: str, path: Path, line: int = 1) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        hint = " (a file with one record a line must end in .jsonl)" if error.msg == "Extra data" else ""
        raise InputError(f"{path}, line {line + error.lineno - 1}: not JSON: {error.msg}{hint}") from error


def _document(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """A list of records, bare or as the only list in an object."""
    records = _parse(text, path)
    if isinstance(records, dict) and len(lists := [x for x in records.values() if isinstance(x, list)]) == 1:
        records = lists[0]
    if not isinstance(records, list):
        raise InputError(f"{path}: expected a list of records")
    return ((f"record {number}", record) for number, record in enumerate(records, 1))


def _table(lines: Iterator[str], path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    start = []
    for line in lines:
        start.append(line)
        if line.strip(" \t,;\n") and not line.lower().startswith("sep="):
            break
    delimiter = max(",;\t|", key=start[-1].count) if start else ","
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    reader = csv.reader(chain(start[-1:], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = [fold(column) for column in next(reader, [])]
        if len(names := [name for name in header if name]) > len(set(names)):
            raise InputError(f"{path}: the header names a column twice")
        for cells in reader:
            place = f"line {reader.line_num + len(start) - 1}"
            if any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(
                    f"{path}, {place}: {len(cells)} cells under a header of {len(header)} ({', '.join(names)})"
                )
            if delimiter == ";":
                cells = [_with_decimal_point(cell, f"{path}, {place}") for cell in cells]
            if [fold(cell) for cell in cells] != header:  # files that were joined repeat it
                yield (
                    place,
                    {name: cell for name, cell in zip(header, cells + [""] * len(header), strict=False) if name},
                )
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num + len(start) - 1}: {error}") from error


def _with_decimal_point(cell: str, origin: str) -> str:
    """Where spreadsheets separate cells with semicolons, they write 3.5 as 3,5."""
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell.strip()):
        raise InputError(f"{origin}: {cell} could be a decimal or a thousand; write it with a point or with no comma")
    return cell.replace(",", ".") if re.fullmatch(r"-?\d+,\d+", cell.strip()) else cell
