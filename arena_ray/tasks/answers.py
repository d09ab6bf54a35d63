"""A file's column of answers: which it is, and how its cells are to be read."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from arena_ray.tasks.options import Options
from arena_ray.tasks.row import Row, RowError, as_structure, as_text, is_blank
from arena_ray.tasks.shapes import are_labels

NO_LABEL = "none"
"""The reply for an empty set of labels."""
FEW_CLASSES, TELLING_ROWS = 10, 20
_NUMERIC = r"[-+(]?\$?\d[\d., ]*([eE][-+]?\d+)?[-)%]?"
_SEPARATOR = r"\s*[,;|]\s*"
_OF_ALTERNATIVES = r"(?i)answer|target|truth|gold|alias|(^|_)ref"
"""In a column of such a name, a list holds answers that are all right."""
_TEXTS, _BESIDE_TEXTS = ("text", "aliases", "spans", "value"), r"start|end|offset|index|type|alias|normalized|entity|id"


@dataclass(frozen=True)
class AnswerColumn:
    """The column that holds a file's answers, and what kind of value it holds."""

    columns: tuple[str, ...]
    """A row has one of them."""
    options: Options | None = None
    holds_classes: bool = False
    """Whether its numbers name classes, and are no amounts."""
    holds_sets: bool = False
    """Whether a row can have several labels."""
    holds_json: bool = False
    """If so, a list is the answer. Any other list that is no set holds answers that are all right."""
    is_numeric: bool = False

    @classmethod
    def infer(
        cls,
        rows: Sequence[Row],
        columns: tuple[str, ...],
        options: Options | None,
        grader: str | None,
        prompts: Sequence[str],
    ) -> Self:
        """`prompts` are some of the rows' questions."""
        plain = cls(columns, options)
        if grader in ("json", "fields", "items"):
            return replace(plain, holds_json=True)
        cells = [cell for row in rows if not is_blank(cell := row.any_of(*columns))]
        has_alternatives = bool(grader or (columns and re.search(_OF_ALTERNATIVES, columns[0])))
        if cells and has_alternatives and (field := _field_of_texts(cells)):
            return cls(tuple(f"{column}.{field}" for column in columns))
        if grader == "labels":
            return replace(plain, holds_sets=True)
        if options or grader in ("label", "exact"):
            return plain
        lists = [parts for parts in map(as_structure, cells) if isinstance(parts, list)]
        members = [member for parts in lists for member in parts]
        if not grader and any(isinstance(member, list | dict) for member in members):
            return replace(plain, holds_json=True)
        if members and not has_alternatives:
            return replace(plain, holds_sets=True) if _are_sets(lists, prompts) else replace(plain, holds_json=True)
        if not grader and _are_joined_labels(cells):
            return replace(plain, holds_sets=True)
        if _are_class_numbers(cells, prompts):
            return replace(plain, holds_classes=True)
        texts = [str(cell).strip() for cell in cells]
        numbers = sum(len(text) < 40 and bool(re.fullmatch(_NUMERIC, text)) for text in texts)
        return replace(plain, is_numeric=2 * numbers > len(cells) and not any("\\" in str(cell) for cell in cells))

    def of(self, row: Row) -> Any:
        if is_blank(cell := row.any_of(*self.columns)):
            return None
        if self.holds_sets:
            labels = as_structure(cell)
            return labels if isinstance(labels, list) else re.split(_SEPARATOR, as_text(cell, "answer"))
        if self.options and not isinstance(cell, list | dict):
            text = as_text(cell, "answer")
            letter = self.options.letter(row, text)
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


def _are_sets(lists: Sequence[Sequence[Any]], prompts: Sequence[str]) -> bool:
    """Lists of labels are sets, unless they repeat a label, as tags do, or differ only in their order."""
    members = [member for parts in lists for member in parts]
    sets = [frozenset(map(str, parts)) for parts in lists]
    with_repeats = sum(len(distinct) < len(parts) for distinct, parts in zip(sets, lists, strict=True))
    if 10 * with_repeats > len(lists) or len(set(sets)) == 1:
        return False
    if all(isinstance(member, int | float) for member in members):
        return _are_class_numbers(members, prompts)
    return are_labels(members)


def _are_joined_labels(cells: Sequence[Any]) -> bool:
    """Says whether cells join labels that also occur alone. A comma inside one label, or in a sentence, does not."""
    texts = {cell.strip() for cell in cells if isinstance(cell, str)}
    joined = [parts for text in texts if len(parts := re.split(_SEPARATOR, text)) > 1 and text[0].isalpha()]
    members = [member for cell in cells for member in re.split(_SEPARATOR, str(cell))]
    return any(map(texts.issuperset, joined)) and are_labels(members) and _mostly_known(joined, texts)


def _mostly_known(joined: Sequence[Sequence[str]], alone: set[str]) -> bool:
    return 2 * sum(not alone.isdisjoint(parts) for parts in joined) > len(joined)


def _are_class_numbers(cells: Sequence[Any], prompts: Sequence[str]) -> bool:
    """Whole numbers that recur are classes if there are only a few.

    More are classes if they count up with few gaps, and the questions hold nothing to calculate with.
    """
    texts = [as_text(cell, "answer") for cell in cells if not isinstance(cell, list | dict)]
    if len(texts) < TELLING_ROWS or not all(re.fullmatch(r"-?\d{1,9}(\.0)?", text) for text in texts):
        return False
    numbers = set(map(float, texts))
    count_up = max(numbers) - min(numbers) < 2 * len(numbers)
    are_sums = 2 * sum(len(re.findall(r"\d+", prompt)) > 1 for prompt in prompts) > len(prompts)
    return are_labels(texts) and (len(numbers) <= FEW_CLASSES or (count_up and not are_sums))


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
