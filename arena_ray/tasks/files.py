"""Rows from Parquet, JSON Lines, JSON and CSV files."""

import gzip
import json
import re
import sys
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from arena_ray.errors import InputError
from arena_ray.tasks.delimited import records_in
from arena_ray.tasks.row import FileFacts, Row, RowError, is_blank, require_unicode

MAX_ROW_CHARACTERS = 1_000_000
SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(path: Path) -> Iterator[Row]:
    """Rows with nothing in them are passed over."""
    if suffix_of(path) not in SUFFIXES:
        raise InputError(f"{path}: the name must end in one of {', '.join(SUFFIXES)}")
    facts, place = FileFacts(pads_records=suffix_of(path) == ".parquet"), None
    try:
        for place, cells in _records(path, facts):
            if (row := checked_row(cells, f"{path}, {place}", facts)) is not None:
                yield row
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text (it holds the byte {error.object[error.start]:#x}): save it as UTF-8"
        ) from error
    except (zlib.error, gzip.BadGzipFile, EOFError) as error:
        where = f"after {place}" if place else "from line 1"
        raise InputError(
            f"cannot read {path} {where}: its gzip compression is damaged or cut short ({error})"
        ) from error
    except (OSError, pa.ArrowException, RecursionError) as error:
        raise InputError(f"cannot read {path}{f' after {place}' if place else ''}: {error}") from error


def checked_row(cells: Any, origin: str, facts: FileFacts) -> Row | None:
    if not isinstance(cells, dict):
        raise InputError(f"{origin}: expected a record with named fields, not {type(cells).__name__}")
    try:
        if _characters(cells) > MAX_ROW_CHARACTERS:
            raise _too_long(origin)
    except RowError as error:
        raise InputError(f"{origin}: {error}") from error
    if len(row := Row(cells, origin, facts)) < len(cells):
        raise InputError(f"{origin}: two columns differ only in case or spacing")
    return None if all(map(is_blank, cells.values())) else row


def _too_long(origin: str) -> InputError:
    return InputError(f"{origin}: a row may hold at most {MAX_ROW_CHARACTERS:,} characters")


def _characters(value: Any) -> int:
    if isinstance(value, dict):
        require_unicode("".join(value))
        return sum(map(_characters, value.values()))
    if isinstance(value, str):
        require_unicode(value)
        return len(value)
    return sum(map(_characters, value)) if isinstance(value, list) else 1


def _records(path: Path, facts: FileFacts) -> Iterator[tuple[str, Any]]:
    suffix = suffix_of(path)
    if suffix == ".parquet":
        records = chain.from_iterable(batch.to_pylist() for batch in pq.ParquetFile(path).iter_batches(256))
        yield from ((f"row {number}", record) for number, record in enumerate(records, 1))
        return
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        if suffix in (".csv", ".tsv"):
            yield from records_in(_lines(file, path), path, facts, MAX_ROW_CHARACTERS)
        elif suffix == ".json":
            yield from _document(file.read(), path, facts)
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
    except ValueError as error:  # Python's limit on an integer's digits
        number = re.search(rf"(?<!\d)\d{{{sys.get_int_max_str_digits() + 1},}}", text)
        line += text.count("\n", 0, number.start() if number else 0)
        raise InputError(f"{path}, line {line}: a number has too many digits to read; put it in quotes") from error


def _document(text: str, path: Path, facts: FileFacts) -> Iterator[tuple[str, Any]]:
    """A list of records, bare or as the only list in an object."""
    records = _parse(text, path)
    if isinstance(records, dict) and len(lists := [x for x in records.values() if isinstance(x, list)]) == 1:
        facts.unnamed |= {f"{name} (outside the rows)" for name, x in records.items() if x is not lists[0]}
        records = lists[0]
    if not isinstance(records, list):
        raise InputError(f"{path}: expected a list of records")
    return ((f"record {number}", record) for number, record in enumerate(records, 1))
