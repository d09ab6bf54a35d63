"""Multiple choice, however a file lays out its options and points at the right one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any, Self

from arena_ray.errors import InputError
from arena_ray.tasks.row import Row, RowError, as_structure, as_text, is_blank

_COLUMN_PATTERNS = ("{letter}", "option_{letter}", "op{letter}", "choice_{letter}", "option{number}", "option_{number}")


def lettered(options: Any) -> dict[str, str]:
    if not isinstance(options := as_structure(options), list | Mapping):
        raise RowError("its options are neither a list nor a mapping from letters")
    if isinstance(options, list) and len(options) > len(ascii_uppercase):
        raise RowError(f"it has {len(options)} options, and there are letters for {len(ascii_uppercase)}")
    pairs = options.items() if isinstance(options, Mapping) else zip(ascii_uppercase, options, strict=False)
    return {str(letter).upper(): as_text(text, "option") for letter, text in pairs if not is_blank(text)}


@dataclass(frozen=True)
class Options:
    """The columns that hold a question's options, and how an answer points at one."""

    columns: tuple[str, ...]
    """One that holds them all, or one for each."""
    first_number: int | None = None
    """Where the answers are the options' numbers."""
    are_texts: bool = False
    """Whether the answers are the options' texts, so that `A` is one too."""

    @classmethod
    def infer(cls, rows: Sequence[Row], named: str | None, answer_columns: Sequence[str]) -> Self | None:
        if not (columns := (named,) if named else _columns_of(rows)):
            return None
        inferred = cls(columns)
        answered = []
        for row in rows:
            if not is_blank(answer := row.any_of(*answer_columns)) and not isinstance(answer, list | dict):
                try:
                    answered.append(
                        (row, inferred.letter(row, as_text(answer, "answer")), lettered(inferred.listed(row)))
                    )
                except RowError:  # it is told with its row when that is read
                    return inferred
        if columns[0] == "a" and 2 * sum(_points_at(answer, options) for _, answer, options in answered) < len(
            answered
        ):
            return None
        are_texts = all(answer in options.values() and "answer_idx" not in row for row, answer, options in answered)
        are_numbers = all(x.isdecimal() and len(x) < 3 and int(x) <= len(options) for _, x, options in answered)
        if answered and are_numbers and (not are_texts or _is_a_number(answered[0][0], columns, answer_columns)):
            return replace(inferred, first_number=_first_number(answered, columns))
        return replace(inferred, are_texts=are_texts and not all(answer in options for _, answer, options in answered))

    def listed(self, row: Row) -> Any:
        if len(self.columns) > 1:
            return list(map(row.get, self.columns))
        cell = row.get(self.columns[0])
        return as_structure(cell)["text"] if _own_labels(cell) else cell

    def letter(self, row: Row, answer: str) -> str:
        """Or the answer as it is, where that cannot be misread."""
        if answer in (labels := _own_labels(row.get(self.columns[0]))):
            return ascii_uppercase[labels.index(answer)]
        if self.first_number is not None:
            return ascii_uppercase[int(answer) - self.first_number]
        if self.are_texts and answer.upper() in (options := lettered(self.listed(row))):
            return next(letter for letter, text in options.items() if text == answer)
        return answer


def _own_labels(cell: Any) -> list[str]:
    """As in ARC, where they can be digits."""
    choices = as_structure(cell)
    has_labels = isinstance(choices, Mapping) and {"text", "label"} <= choices.keys()
    return list(map(str, choices["label"])) if has_labels else []


def _columns_of(rows: Sequence[Row]) -> tuple[str, ...]:
    present = {column for row in rows for column in row}
    if "options" in present:
        return ("options",)
    if "choices" in present and any(_are_options(row.get("choices")) for row in rows):
        return ("choices",)
    for pattern in _COLUMN_PATTERNS:
        names = [pattern.format(letter=letter, number=number) for number, letter in enumerate(ascii_lowercase, 1)]
        columns = tuple(takewhile(present.__contains__, names))
        if len(columns) > 1 and all(_are_options(list(map(row.get, columns))) for row in rows):
            return columns
    return ()


def _are_options(value: Any) -> bool:
    value = as_structure(value)
    texts = value.get("text", list(value.values())) if isinstance(value, Mapping) else value
    return isinstance(texts, list) and not any(isinstance(text, list | dict) for text in texts)


def _points_at(answer: str, options: dict[str, str]) -> bool:
    """Or else `a` and `b` are some other columns, such as two numbers to add."""
    is_text_or_number = answer in (*options.values(), *map(str, range(len(options) + 1)))
    return answer.strip("().").upper() in options or (is_text_or_number and (len(options) > 2 or not answer.isdigit()))


def _is_a_number(row: Row, columns: Sequence[str], answer_columns: Sequence[str]) -> bool:
    """Of an answer that could be an option's text as well. In `choices`, JSON's types tell."""
    answer = row.any_of(*answer_columns)
    options = row.get("choices")
    if columns[0] == "choices" and isinstance(options, str):
        raise InputError(f"{row.origin}: its answer {answer} could be an option's text or its number; give letters")
    return columns[0] == "choices" and not isinstance(answer, str) and all(isinstance(x, str) for x in options or ())


def _first_number(answered: Sequence[tuple[Row, str, dict[str, str]]], columns: Sequence[str]) -> int:
    zero = next((row for row, number, _ in answered if int(number) == 0), None)
    last = next((row for row, number, options in answered if int(number) == len(options)), None)
    if zero and last:
        raise InputError(f"{zero.origin} counts its options from 0, and {last.origin} from 1: give letters")
    if not (zero or last or columns[0].endswith("1")):
        origin, answer = answered[0][0].origin, answered[0][1]
        raise InputError(f"{origin}: its answer {answer} is ambiguous, as options may count from 0 or 1: give letters")
    return 0 if zero else 1
