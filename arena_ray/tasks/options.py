"""Multiple choice, however a file lays out its options and points at the right one."""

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
        return _with_letters(rows)
    if any(_are_options(row.peek("choices")) for row in rows):
        return _with_letters([_from_choices(row) for row in rows], may_be_either=True)
    if (columns := _option_columns(rows[0].file.columns)) and any(column in rows[0] for column in PROMPTS):
        laid_out = [row.with_cell("options", [row.peek(column) for column in columns], columns) for row in rows]
        if all(_are_options(row.peek("options")) for row in laid_out) and (
            columns[0] != "a" or _are_answered(laid_out)
        ):
            return _with_letters(laid_out, first=int(columns[0].endswith("1")))
    return rows


def _are_options(value: Any) -> bool:
    value = as_structure(value)
    texts = value.get("text", list(value.values())) if isinstance(value, Mapping) else value
    return isinstance(texts, list) and not any(isinstance(text, list | dict) for text in texts)


def _are_answered(rows: Sequence[Row]) -> bool:
    """Whether most answers point at an option, or else `a` and `b` are some other columns."""

    def points(answer: str, options: dict[str, str]) -> bool:
        otherwise = (*options.values(), *map(str, range(len(options) + 1)))
        return answer.strip("().").upper() in options or (
            answer in otherwise and (len(options) > 2 or not answer.isdigit())
        )

    found = [points(answer, _lettered(row.peek("options"))) for row in rows if (answer := _answer(row))]
    return 2 * sum(found) >= len(found)


def _from_choices(row: Row) -> Row:
    choices = as_structure(row.peek("choices"))
    if isinstance(choices, Mapping) and {"text", "label"} <= choices.keys():  # as in ARC, whose labels can be digits
        letters, answer = dict(zip(map(str, choices["label"]), ascii_uppercase, strict=False)), _answer(row)
        return _with_answer(row.with_cell("options", choices["text"], ["choices"]), letters.get(answer or "", answer))
    return row.with_cell("options", row.peek("choices"), ["choices"])


def _option_columns(columns: set[str]) -> list[str]:
    for pattern in _COLUMN_PATTERNS:
        names = [pattern.format(letter=letter, number=number) for number, letter in enumerate(ascii_lowercase, 1)]
        if (count := next((place for place, name in enumerate(names) if name not in columns), len(names))) > 1:
            return names[:count]
    return []


def _answer(row: Row) -> str | None:
    answer = row.peek(*OPTION_ANSWERS)
    return None if is_blank(answer) or isinstance(answer, list | dict) else as_text(answer, "answer")


def _with_answer(row: Row, answer: Any) -> Row:
    source = next((column for column in OPTION_ANSWERS if column in row), None)
    if source is None:
        return row
    return row.with_cell("answer" if source != "answer_idx" else source, answer, row.sources(source))


def _with_letters(rows: list[Row], first: int = 0, may_be_either: bool = False) -> list[Row]:
    """A whole file gives options' letters, texts or numbers. Numbers start at `first`, unless it shows otherwise."""
    try:
        answered = [(row, answer, _lettered(row.peek("options"))) for row in rows if (answer := _answer(row))]
    except RowError:  # it is told with its row when that is read
        return rows
    texts = bool(answered) and all(x in options.values() and "answer_idx" not in row for row, x, options in answered)
    numbers = bool(answered) and all(
        x.isdecimal() and len(x) < 3 and int(x) <= len(options) for _, x, options in answered
    )
    if texts and numbers:
        numbers = may_be_either and _are_numbers(answered[0][0])
    if numbers:
        start = _first_number([(row, int(answer), len(options)) for row, answer, options in answered], first)
        letters = {str(number): letter for number, letter in enumerate(ascii_uppercase, start)}
        return [_with_answer(row, letters.get(_answer(row) or "")) for row in rows]
    if texts and not all(answer in options for _, answer, options in answered):  # so `A` is an option's text too
        return [_with_text_as_letter(row) for row in rows]
    return [row if row.peek(*OPTION_ANSWERS[:-2]) is not None else _with_answer(row, _answer(row)) for row in rows]


def _with_text_as_letter(row: Row) -> Row:
    """Only where the text could pass for a letter."""
    options, answer = _lettered(row.peek("options") or []), _answer(row)
    letters = [letter for letter, text in options.items() if text == answer]
    return _with_answer(row, letters[0] if letters and str(answer).upper() in options else answer)


def _are_numbers(row: Row) -> bool:
    """Of answers that could be the options' texts as well. JSON's types tell: a number is not a text."""
    answer, options = row.peek(*OPTION_ANSWERS), row.peek("options")
    if isinstance(options, str):
        raise InputError(f"{row.origin}: its answer {answer} could be an option's text or its number; give letters")
    return not isinstance(answer, str) and all(isinstance(text, str) for text in options)


def _first_number(answers: Sequence[tuple[Row, int, int]], default: int) -> int:
    zero = next((row for row, number, _ in answers if number == 0), None)
    last = next((row for row, number, count in answers if number == count), None)
    if zero and last:
        raise InputError(
            f"{zero.origin} counts its options from 0, and {last.origin} from 1: give the answers as letters"
        )
    return 0 if zero else 1 if last else default
