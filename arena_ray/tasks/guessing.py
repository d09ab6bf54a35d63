"""Which column asks and which answers, where their names do not say. It goes by what the columns hold."""

import json
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from statistics import median
from typing import Any

import regex

from arena_ray.errors import InputError
from arena_ray.tasks import names
from arena_ray.tasks.graders import Kind, kind_of
from arena_ray.tasks.row import Row, as_structure, is_blank
from arena_ray.tasks.schema import Schema
from arena_ray.tasks.shapes import are_labels
from arena_ray.tasks.task import TaskSettings
from arena_ray.tasks.words import words_of

SAMPLE = 2000
PROSE_LETTERS = 12
LABEL_WORDS = 4
MOST_OFFERED = 8
_DATE = r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}\b.*"
_SERIAL = r"[A-Za-z#_-]{0,8}\d+|[0-9a-f-]{16,}|\S+@\S+"

Reading = dict[str, str | list[str]]
"""The column of each role. Several may ask together."""


def guess_columns(rows: Sequence[Row], schema: Schema, settings: TaskSettings) -> Reading:
    """Returns the columns that the schema lacks. If several readings are left, the error gives the flags for each."""
    has_answer = (
        schema.chat or schema.reply or schema.answer.columns or {"instruction_id_list", "tool_calls"} & {*rows[0]}
    )
    needs_none = settings.grader and _grades_prompts_alone(kind_of(settings.grader))
    columns = _Columns(rows[:: max(1, len(rows) // SAMPLE)], schema, needs_answer=not (has_answer or needs_none))
    if reading := columns.by_usual_parts():
        return reading
    if columns.has_prompt and not columns.needs_answer:
        return {}
    readings = columns.readings()
    if len(readings) > 1:
        raise _ambiguity(readings, rows[0], settings)
    if not readings and columns.cells:
        _require_answers(columns.filled, rows[0].origin)
    return readings[0] if readings else {}


class _Columns:
    """The columns of a file that have no role yet."""

    def __init__(self, sample: Sequence[Row], schema: Schema, needs_answer: bool) -> None:
        self._sample, self._schema, self.needs_answer = sample, schema, needs_answer
        self.has_prompt = bool(schema.chat or schema.prompt or schema.template)
        known = {*schema.asks_with(), *schema.reply, *schema.answer.columns, *schema.groups, *schema.ignored}
        self.filled = {column: self._cells_of(column) for column in sample[0] if column not in known}
        varied = {column: cells for column, cells in self.filled.items() if len(set(map(str, cells))) > 1}
        self.cells = {column: cells for column, cells in varied.items() if not _is_bookkeeping(column, cells)}
        self._prose = [column for column, cells in self.cells.items() if _is_prose(cells)]
        self._parts = [column for column in self.cells if re.fullmatch(names.PARTS, column)]

    def _cells_of(self, column: str) -> list[Any]:
        return [row[column] for row in self._sample if not is_blank(row.get(column))]

    def _joined(self, columns: Collection[str]) -> list[str]:
        """Returns them with any prompt that is known by its name, if that makes several and nothing else asks."""
        schema = self._schema
        if schema.template or "prompt" in schema.named or schema.asks_with() != set(schema.prompt[:1]):
            return []
        inputs = [column for column in self._sample[0] if column in columns or column in schema.prompt]
        return inputs if len(inputs) > 1 else []

    def by_usual_parts(self) -> Reading:
        """A subject and a body beside one column of labels are no guess."""
        parts = [column for column in self._parts if not are_labels(self.cells[column])]
        answers = [x for x in self.cells if x not in parts] if self.needs_answer else self._schema.answer.columns
        if self._schema.reply or len(answers) != 1 or not self._joined(parts):
            return {}
        if not _are_plainly_answers(self._cells_of(answers[0])):
            return {}
        reading: Reading = {"prompt": self._joined(parts)}
        return reading | {"answer": answers[0]} if self.needs_answer else reading

    def readings(self) -> list[Reading]:
        readings: list[Reading] = []
        for answer in list(self.cells) if self.needs_answer else [""]:
            answering: Reading = {"response" if answer in self._prose else "answer": answer} if answer else {}
            if inputs := self._joined({*self._prose, *self._parts} - {answer}):
                readings.append({"prompt": inputs} | answering)
            if self.has_prompt:
                readings.append(answering)
            else:
                readings += [{"prompt": x} | answering for x in self._prose or self.cells if x != answer]
        if len(readings) == 1 and len(self.cells) == 2 and self.needs_answer and not self.has_prompt:
            # A record or a keyword before a sentence may well be what the sentence is to be written from.
            first, second = self.cells
            if readings[0]["prompt"] == second and not _are_plainly_answers(self.cells[first]):
                readings.append({"prompt": first, "response": second})
        return readings


def _are_plainly_answers(cells: Sequence[Any]) -> bool:
    """Numbers are, and so are labels of a few words, also several in a row."""
    values = map(as_structure, cells)
    texts = [str(member) for value in values for member in (value if isinstance(value, list) else [value])]
    if not any(map(_letters_in, texts)):
        return True
    return are_labels(texts) and median(len(words_of(text)) for text in texts) <= LABEL_WORDS


def _ambiguity(readings: Sequence[Reading], row: Row, settings: TaskSettings) -> InputError:
    where = "data" if hasattr(settings, "holdout") else "target.0"

    def flag(role: str, columns: str | list[str]) -> str:
        value = columns if isinstance(columns, str) else json.dumps(columns, ensure_ascii=False)
        return f"--set {shlex.quote(f'{where}.columns.{role}={value}')}"

    likeliest = sorted(readings, key=lambda reading: "response" in reading)[:MOST_OFFERED]
    lines = [" ".join(flag(*pair) for pair in reading.items()) for reading in likeliest]
    problem = f"{row.origin}: its columns {', '.join(row)} can be read in more than one way. Add the one that is meant:"
    return InputError("\n  ".join([problem, *lines]))


def _require_answers(filled: Mapping[str, Sequence[Any]], origin: str) -> None:
    """A file with prompts and no answers may have a column that was meant to hold them."""
    for column, cells in filled.items():
        if len(set(map(str, cells))) < 2:
            fault = "has one value in every row" if cells else "is empty"
            raise InputError(f"{origin}: no column holds answers to learn, as the column `{column}` {fault}")


def _is_bookkeeping(column: str, cells: Sequence[Any]) -> bool:
    """Dates, and ids. Numbers that never repeat are ids if they count up, and may otherwise be answers."""
    texts = [str(cell).strip() for cell in cells]
    if all(re.fullmatch(_DATE, text) for text in texts):
        return True
    if 2 * len(set(texts)) <= len(texts):  # which a class's number does, and a row's does not
        return False
    if all(text.isdecimal() for text in texts) and not re.fullmatch(names.IDS, column):
        return len(set(texts)) == len(texts) and sorted(texts, key=int) in (texts, texts[::-1])
    return bool(re.fullmatch(names.IDS, column)) or all(re.fullmatch(_SERIAL, text) for text in texts)


def _is_prose(cells: Sequence[Any]) -> bool:
    """Text that seldom repeats. Labels repeat, and a formula or a record is no text."""
    texts = [cell for cell in cells if isinstance(as_structure(cell), str)]
    is_wordy = bool(texts) and median(map(_letters_in, texts)) >= PROSE_LETTERS
    return is_wordy and 2 * len(set(texts)) > len(cells)


def _letters_in(text: str) -> int:
    """A Chinese character or a Korean syllable says as much as several letters, so it counts twice."""
    return len(regex.findall(r"[\p{L}\p{M}]", text)) + len(regex.findall(r"[\p{Han}\p{Hangul}]", text))


def _grades_prompts_alone(kind: Kind) -> bool:
    """A likelihood needs no answer either, but it needs a reply."""
    return not (kind.needs_answers or kind.is_likelihood)
