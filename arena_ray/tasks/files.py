"""Rows from Parquet, Arrow, JSON, CSV and Excel files."""

import gzip
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from arena_ray.errors import InputError
from arena_ray.tasks.row import FileFacts, Row, RowError, is_blank, require_unicode
from arena_ray.tasks.spreadsheets import delimited_records, workbook_records

MAX_ROW_CHARACTERS = 1_000_000
DETECTED_BYTES = 20_000
LEAST_CONFIDENCE = 0.3
COLUMNAR, WORKBOOKS, DELIMITED = (".parquet", ".arrow"), (".xlsx", ".xls", ".ods"), (".csv", ".tsv")
SUFFIXES = (*COLUMNAR, ".jsonl", ".ndjson", ".json", *DELIMITED, *WORKBOOKS)

Records = Iterator[tuple[str, Any]]
"""Each with its place in the file."""


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def name_of(path: str) -> str:
    """`test.en` for `data/test.en.csv.gz`, and `shards` for `shards/*.jsonl`."""
    fixed = Path(re.split(r"[*?]", path)[0]).absolute()
    name = re.sub(r"(?i)\.gz$", "", fixed.name)
    return name[: len(name) - len(suffix_of(fixed))].rstrip("-_.") or "data"


def read_rows(path: Path, named: Collection[str] = ()) -> Iterator[Row]:
    """`named` are columns that it is said to have, which helps to find its header."""
    suffix = suffix_of(path)
    facts = FileFacts(pads_records=suffix_of(path) in COLUMNAR)
    if suffix not in SUFFIXES:
        raise InputError(f"{path}: the name must end in one of {', '.join(SUFFIXES)}")
    try:
        if suffix in COLUMNAR:
            records = _columnar(pq.read_table(path) if suffix == ".parquet" else pa.ipc.open_stream(path).read_all())
        elif suffix in WORKBOOKS:
            records = workbook_records(path, facts, named)
        elif suffix in DELIMITED:
            records = delimited_records(_text(path, facts), path, facts, named, suffix == ".tsv")
        else:
            records = _json(_text(path, facts), path, facts)
        yield from checked_rows(records, str(path), facts)
    except (zlib.error, gzip.BadGzipFile, EOFError) as error:
        raise InputError(f"cannot read {path}: its gzip compression is damaged or cut short ({error})") from error
    except (OSError, pa.ArrowException, RecursionError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def checked_rows(records: Records, source: str, facts: FileFacts) -> Iterator[Row]:
    """Rows with nothing in them are passed over."""
    for place, cells in records:
        try:
            if not isinstance(cells, dict):
                raise RowError(f"expected a record with named fields, not {type(cells).__name__}")
            if _characters(cells) > MAX_ROW_CHARACTERS:
                raise RowError(f"a row may hold at most {MAX_ROW_CHARACTERS:,} characters")
            if len(row := Row(cells, f"{source}, {place}", facts)) < len(cells):
                raise RowError("two columns differ only in case or spacing")
        except RowError as error:
            raise InputError(f"{source}, {place}: {error}") from error
        for name, spelling in zip(row, cells, strict=True):
            facts.spellings.setdefault(name, spelling)
        if not all(map(is_blank, cells.values())):
            yield row


def _characters(value: Any) -> int:
    if isinstance(value, dict):
        require_unicode("".join(value))
        return sum(map(_characters, value.values()))
    if isinstance(value, str):
        require_unicode(value)
        return len(value)
    return sum(map(_characters, value)) if isinstance(value, list) else 1


def _columnar(table: pa.Table) -> Records:
    features: Mapping[str, Any] = {}
    if b"huggingface" in (table.schema.metadata or {}):
        from datasets import Features

        features = Features.from_arrow_schema(table.schema)
    return with_class_names(chain.from_iterable(batch.to_pylist() for batch in table.to_batches(256)), features)


def with_class_names(records: Iterable[dict[str, Any]], features: Mapping[str, Any]) -> Records:
    """Hugging Face's datasets store a class as its number, and a missing one as -1."""

    def name_of(value: Any, names: list[str]) -> Any:
        if isinstance(value, list):
            return [name_of(number, names) for number in value]
        return None if value is None or value < 0 else names[value]

    members = {column: getattr(feature, "feature", feature) for column, feature in features.items()}
    classes = {column: feature.names for column, feature in members.items() if hasattr(feature, "int2str")}
    for number, record in enumerate(records, 1):
        yield f"row {number}", record | {column: name_of(record[column], names) for column, names in classes.items()}


def _text(path: Path, facts: FileFacts) -> str:
    """Valid UTF-8 is UTF-8, though chardet takes it for Windows-1252 when it has only a few accents."""
    content = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    with suppress(UnicodeDecodeError):
        return content.decode("utf-8-sig")
    import chardet

    telling = b"\n".join(line for line in content.splitlines() if not line.isascii())
    guess = chardet.detect(telling[:DETECTED_BYTES])
    # Signs such as the pound's, with no letter beside them, show no language.
    encoding = str(guess["encoding"]) if guess["confidence"] >= LEAST_CONFIDENCE else "Windows-1252"
    try:
        text = content.decode(encoding)
    except (UnicodeDecodeError, LookupError) as error:
        raise InputError(f"{path} is not text in one known encoding: save it as UTF-8") from error
    if sample := re.search(r"\w{,20}[^\0-\x7f]\w{,20}", text):
        facts.notes.append(f"{path} is read as {encoding}, as in '{sample[0]}'; if that is garbled, save it as UTF-8")
    return text


def _json(text: str, path: Path, facts: FileFacts) -> Records:
    """A record on each line, or lists of them. A `.json` file may be an object whose only list holds them."""
    values = list(_json_values(text, path))
    if len(values) == 1 and isinstance(outer := values[0][1], dict) and suffix_of(path) == ".json":
        lists = [name for name, value in outer.items() if isinstance(value, list)]
        if len(lists) != 1:
            raise InputError(f"{path}: expected a list of records")
        facts.unnamed |= {f"{name} (outside the rows)" for name in outer if name != lists[0]}
        values = [(1, outer[lists[0]])]
    for line, value in values:
        for number, record in enumerate(value if isinstance(value, list) else [value], 1):
            yield f"record {number}" if len(values) == 1 and record is not value else f"line {line}", record


def _json_values(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each with the line that it starts on."""
    decoder = json.JSONDecoder()
    line = 1
    start = 0
    end = 0
    while opening := re.compile(r"[^\s\ufeff]").search(text, end):
        line = line + text.count("\n", start, opening.start())
        start = opening.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            place = error.lineno if text[start] == "[" or suffix_of(path) == ".json" else line
            raise InputError(f"{path}, line {place}: not JSON: {error.msg}") from error
        except ValueError as error:  # Python's limit on an integer's digits
            raise InputError(f"{path}, from line {line}: a number has too many digits; put it in quotes") from error
        yield line, value
