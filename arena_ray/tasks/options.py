"""Multiple choice, however a file lays out its options and points at the right one."""

import re
from collections.abc import Mapping, Sequence
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from arena_ray.errors import InputError
from arena_ray.tasks.names import OPTION_ANSWERS, PROMPTS
from arena_ray.tasks.row import Row, RowError, as_structure, as_text, is_blank

_COLUMN_PATTERNS = ("{letter}", "option_{letter}", "op{letter}", "choice_{letter}", "option{number}", "option_{number}")


def options_in(row: Row) -> dict[str, str]:
    """By letter."""
    return _lettered(row["options"])


def _lettered(options: Any) -> dict[str, str]:
    if not isinstance(options := as_structure(options), list | Mapping):
        raise RowError("its options are neither a list nor a mapping from letters")
    if isinstance(options, list) and len(options) > len(ascii_uppercase):
        raise RowError(f"it has {len(options)} options, and there are letters for {len(ascii_uppercase)}")
    pairs = options.items() if isinstance(options, Mapping) else zip(ascii_uppercase, options, strict=False)
    return {str(letter).upper(): as_text(text, "option") for letter, text in pairs if not is_blank(text)}


def with_options(rows: list[Row]) -> list[Row]:
    """Rows whose options are in `options`, and whose answer is a letter if the file gave the option's number."""
    if any("options" in row for row in rows):
        return _with_letters(rows, numbers_are_texts=True)
    if any(isinstance(as_structure(row.peek("choices")), list | Mapping) for row in rows):
        return _with_letters([_from_choices(row) for row in rows], numbers_are_texts=False)
    if (columns := _option_columns(rows[0].file.columns)) and any(column in rows[0] for column in PROMPTS):
        laid_out = [row.with_cell("options", [row.peek(column) for column in columns], columns) for row in rows]
        if all(_points_at_an_option(row) for row in laid_out):  # or else `a` and `b` are some other columns
            return _with_letters(laid_out, numbers_are_texts=True)
    return rows


def _from_choices(row: Row) -> Row:
    choices = as_structure(row.peek("choices"))
    if isinstance(choices, Mapping) and {"text", "label"} <= choices.keys():  # as in ARC, whose labels can be digits
        letters, answer = dict(zip(choices["label"], ascii_uppercase, strict=False)), row.peek(*OPTION_ANSWERS)
        return _with_answer(row.with_cell("options", choices["text"], ["choices"]), letters.get(answer, answer))
    return row.with_cell("options", choices, ["choices"])


def _option_columns(columns: set[str]) -> list[str]:
    for pattern in _COLUMN_PATTERNS:
        names = [pattern.format(letter=letter, number=number) for number, letter in enumerate(ascii_lowercase, 1)]
        if (count := next((place for place, name in enumerate(names) if name not in columns), len(names))) > 1:
            return names[:count]
    return []


def _answer(row: Row) -> str | None:
    answer = row.peek(*OPTION_ANSWERS)
    return None if is_blank(answer) or isinstance(answer, list | dict) else as_text(answer, "answer")


def _points_at_an_option(row: Row) -> bool:
    if (answer := _answer(row)) is None:
        return True
    options = _lettered(row.peek("options"))
    numbers = map(str, range(len(options) + 1))
    return answer.strip("().").upper() in options or answer in (*options.values(), *numbers)


def _with_answer(row: Row, answer: Any) -> Row:
    source = next((column for column in OPTION_ANSWERS if column in row), None)
    if source is None:
        return row
    return row.with_cell("answer" if source != "answer_idx" else source, answer, row.sources(source))


def _with_letters(rows: list[Row], numbers_are_texts: bool) -> list[Row]:
    """If all of a file's answers are options' numbers. They start at 0, unless they show otherwise."""
    try:
        answered = [(row, answer, _lettered(row.peek("options"))) for row in rows if (answer := _answer(row))]
    except RowError:  # it is told with its row when that is read
        return rows
    numbered = bool(answered) and all(re.fullmatch(r"\d{1,2}", answer) for _, answer, _ in answered)
    if numbered and all(answer in options.values() and "answer_idx" not in row for row, answer, options in answered):
        numbered = not numbers_are_texts and not isinstance(answered[0][0].peek(*OPTION_ANSWERS), str)
    if not numbered:
        return [row if row.peek(*OPTION_ANSWERS[:-2]) is not None else _with_answer(row, _answer(row)) for row in rows]
    first = _first_number([(row, int(answer), len(options)) for row, answer, options in answered])
    letters = {str(number): letter for number, letter in enumerate(ascii_uppercase, first)}
    return [_with_answer(row, letters.get(_answer(row) or "", _answer(row))) for row in rows]


def _first_number(answers: Sequence[tuple[Row, int, int]]) -> int:
    zero = next((row for row, number, _ in answers if number == 0), None)
    last = next((row for row, number, count in answers if number == count), None)
    if zero and last:
        raise InputError(
            f"{zero.origin} counts its options from 0, and {last.origin} from 1: give the answers as letters"
        )
    return int(last is not None)
