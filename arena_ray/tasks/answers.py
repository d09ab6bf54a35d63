"""A file's column of answers: which it is, and how its cells are to be read."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from arena_ray.tasks.names import CLASSES
from arena_ray.tasks.options import Options
from arena_ray.tasks.row import Row, RowError, as_structure, as_text, is_blank

NO_LABEL = "none"
"""The reply for an empty set of labels."""
_NUMERIC = r"[-+(]?\$?\d[\d., ]*([eE][-+]?\d+)?[-)%]?"
_SEPARATOR = r"\s*[,;|]\s*"
_TEXTS, _BESIDE_TEXTS = ("text", "aliases", "spans", "value"), r"start|end|offset|index|type|alias|normalized|entity|id"


@dataclass(frozen=True)
class AnswerColumn:
    columns: tuple[str, ...]
    """A row has one of them."""
    options: Options | None = None
    holds_classes: bool = False
    holds_sets: bool = False
    """Of classes. Any other list holds answers that are all right."""
    holds_json: bool = False
    is_numeric: bool = False

    @classmethod
    def infer(cls, rows: Sequence[Row], columns: tuple[str, ...], options: Options | None, grader: str | None) -> Self:
        if grader in ("json", "fields"):
            return cls(columns, options, holds_json=True)
        cells = [cell for row in rows if not is_blank(cell := row.any_of(*columns))]
        if cells and (field := _field_of_texts(cells)):
            return cls(tuple(f"{column}.{field}" for column in columns))
        found = cls(columns, options, holds_classes=bool(columns) and columns[0].casefold() in ("label", *CLASSES))
        if grader == "labels":
            return replace(found, holds_sets=True)
        if found.holds_classes or options or grader in ("label", "exact"):
            return replace(found, holds_sets=not (options or grader) and _are_sets(cells))
        numbers = sum(len(text := str(cell).strip()) < 40 and bool(re.fullmatch(_NUMERIC, text)) for cell in cells)
        return replace(found, is_numeric=2 * numbers > len(cells) and not any("\\" in str(cell) for cell in cells))

    def of(self, row: Row) -> Any:
        if is_blank(cell := row.any_of(*self.columns)):
            return None
        if self.holds_sets:
            labels = as_structure(cell)
            return labels if isinstance(labels, list) else re.split(_SEPARATOR, as_text(cell, "answer"))
        if self.options and not isinstance(cell, list | dict):
            letter = self.options.letter(row, text := as_text(cell, "answer"))
            return cell if letter == text else letter
        return _as_a_number(cell, row.file.decimal_comma) if self.is_numeric and isinstance(cell, str) else cell

    def as_reply(self, row: Row) -> Any:
        answer = self.of(row)
        if self.holds_sets and answer is not None:
            return ", ".join(as_text(label, "answer") for label in answer) or NO_LABEL
        parts = as_structure(answer)
        if isinstance(parts, list) and not self.holds_json and not any(isinstance(part, list | dict) for part in parts):
            return next(iter(parts), None)
        return json.dumps(answer, ensure_ascii=False, default=str) if isinstance(answer, list | dict) else answer


def _field_of_texts(cells: Sequence[Any]) -> str | None:
    """Extractive sets store an answer beside its place in the passage."""
    records = [x[0] if isinstance(x, list) and x else x for x in map(as_structure, cells[:100]) if x != []]
    if not records or not all(isinstance(record, Mapping) for record in records):
        return None
    fields = list(records[0])
    is_nested = any(re.search("start|offset|alias|spans", name) for name in fields) or fields == ["text"]
    is_nested &= all(name in _TEXTS or re.search(_BESIDE_TEXTS, name) for name in fields)
    return next((name for name in _TEXTS if name in fields), None) if is_nested else None


def _are_sets(cells: Sequence[Any]) -> bool:
    """Lists, or in text, labels that are joined and also occur alone."""
    if lists := [parts for parts in map(as_structure, cells) if isinstance(parts, list)]:
        return not any(isinstance(part, list | dict) for parts in lists for part in parts)
    texts = {cell.strip() for cell in cells if isinstance(cell, str)}
    return any(len(parts := re.split(_SEPARATOR, x)) > 1 and x[0].isalpha() and texts.issuperset(parts) for x in texts)


def _as_a_number(cell: str, has_decimal_comma: bool) -> str:
    """Accountants write -4 as (4) or 4-."""
    amount = r"\d[\d.]*(?:,\d+)?" if has_decimal_comma else r"\$?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?"
    text = re.sub(rf"^\(({amount})\)$|^({amount})-$", r"-\1\2", cell.strip())
    if has_decimal_comma and re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", text):
        raise RowError(
            f"{text} is ambiguous in a file with semicolons, as its mark may be for decimals or for thousands: "
            "write it with no mark, or with one more decimal"
        )
    if has_decimal_comma and re.fullmatch(r"-?\d+,\d+|-?\d{1,3}(\.\d{3})+,\d+|-?\d{1,3}(\.\d{3}){2,}", text):
        return text.replace(".", "").replace(",", ".")
    return cell if text == cell.strip() else text
