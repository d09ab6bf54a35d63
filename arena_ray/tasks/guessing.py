"""Which column asks and which answers, where their names do not say. It goes by what the columns hold."""

import re
import shlex
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

import regex

from arena_ray.errors import InputError
from arena_ray.tasks import names
from arena_ray.tasks.graders import Kind, kind_of
from arena_ray.tasks.row import Row, as_structure, is_blank
from arena_ray.tasks.schema import Schema
from arena_ray.tasks.task import TaskSettings

SAMPLE = 2000
PROSE_LETTERS = 12
_DATE = r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}\b.*"
_SERIAL = r"[A-Za-z#_-]{0,8}\d+|[0-9a-f-]{16,}|\S+@\S+"


def guess_columns(rows: Sequence[Row], schema: Schema, settings: TaskSettings) -> dict[str, str]:
    """By role. Where more than one reading is left, the error gives the flag for each."""
    has_prompt = bool(schema.chat or schema.prompt or schema.template)
    has_answer = bool(
        schema.chat or schema.reply or schema.answer.columns or {"instruction_id_list", "tool_calls"} & {*rows[0]}
    )
    needs_none = settings.grader and _grades_prompts_alone(kind_of(settings.grader))
    if has_prompt and (has_answer or needs_none):
        return {}
    known = {*schema.asks_with(), *schema.reply, *schema.answer.columns, *schema.groups, *schema.ignored}
    sample = rows[:: max(1, len(rows) // SAMPLE)]
    filled = {x: [row[x] for row in sample if not is_blank(row.get(x))] for x in rows[0] if x not in known}
    cells = {x: own for x, own in filled.items() if len(set(map(str, own))) > 1 and not _is_bookkeeping(x, own)}
    prose = [column for column, own in cells.items() if _is_prose(own)]
    prompts: Sequence[str | None] = [None] if has_prompt else prose or list(cells)
    answers: Sequence[str | None] = [None] if has_answer or needs_none else list(cells)
    readings = [
        {role: x for role, x in (("prompt", prompt), ("response" if answer in prose else "answer", answer)) if x}
        for prompt in prompts
        for answer in answers
        if prompt != answer
    ]
    if len(readings) > 1:
        where = "data" if hasattr(settings, "holdout") else "target.0"
        flags = (
            " ".join(f"--set {shlex.quote(f'{where}.columns.{role}={x}')}" for role, x in one.items())
            for one in readings[:6]
        )
        raise InputError(
            f"{rows[0].origin}: its columns {', '.join(cells)} can be read in more than one way. Add the one that is "
            "meant:" + "".join(f"\n  {line}" for line in flags)
        )
    if not readings and cells:
        _require_answers(filled, rows[0].origin)
    return readings[0] if readings else {}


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
