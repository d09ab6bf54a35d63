"""The fields that a reading of a file leaves. One that would change what a row teaches is refused."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from arena_ray.errors import InputError
from arena_ray.tasks import names
from arena_ray.tasks.row import Row, as_structure, fold, is_blank
from arena_ray.tasks.schema import TRUTH, Schema
from arena_ray.tasks.spreadsheets import REPEATED
from arena_ray.tasks.task import Example
from arena_ray.tasks.turns import are_turns, unused_fields
from arena_ray.tasks.words import words_of

SAMPLE = 2000
_OF_A_QUESTION = (*names.PROMPTS, *names.CONTEXTS, *names.CHATS, "contexts", "documents", "evidence", "hypothesis")
_NOT_TEXT = r"(image|audio|video)s?(_url|_path)?|(sample_|loss_)?weight|loss_mask"
_MARKS = r"label|kto_tag|(is_)?(correct|good|desirable|accepted|approved|rejected)|thumbs(_up)?|feedback"


def unused_in(rows: Sequence[Row], used: Collection[str]) -> tuple[str, ...]:
    """At any depth."""
    used = {column if column in list(rows[0]) else fold(column) for column in used}
    for column in used:
        if REPEATED.format(column, 2) in rows[0]:
            raise InputError(f"{rows[0].origin}: the header names the column {column} twice")
    fields = {field for row in rows for field in _unread(row, "", used)}
    return tuple(sorted(fields | rows[0].file.unnamed))


def _unread(cells: Mapping[str, Any], prefix: str, used: Collection[str]) -> Iterator[str]:
    for name, value in cells.items():
        if (path := prefix + (fold(name) if prefix else name)) in used:
            if are_turns(turns := as_structure(value)) or (path in names.CHATS and isinstance(turns, list)):
                yield from (f"{path}.{field}" for turn in turns for field in unused_fields(turn))
        elif any(other.startswith(f"{path}.") for other in used):
            if isinstance(inner := as_structure(value), Mapping):
                yield from _unread(inner, f"{path}.", used)
        elif not is_blank(value) and value != []:
            yield path


def require_idle(columns: Collection[str], schema: Schema, read: Sequence[tuple[Row, Example]]) -> None:
    """`read` has each row with what was made of it."""
    for column in (column for column in columns if not re.fullmatch(names.IDS, column)):
        filled = [(row[column], x) for row, x in read[:SAMPLE] if not is_blank(row.get(column)) and row[column] != []]
        if filled and (reason := _why_it_matters(column, filled, schema)):
            raise InputError(
                f"{filled[0][1].origin}: the column `{column}` would be left out, and {reason}. "
                f"If it means nothing here, set `ignore: [{column}]`"
            )


def _why_it_matters(column: str, filled: Sequence[tuple[Any, Example]], schema: Schema) -> str | None:
    values = {str(cell) for cell, _ in filled}
    use_it = f"put it in `prompt`, as in '{{prompt}} {{{column}}}'"
    if re.fullmatch(_NOT_TEXT, column) and values - {"1", "1.0"}:
        return "only text can be trained on, with every row counting the same"
    is_part = column in _OF_A_QUESTION or are_turns(as_structure(filled[0][0]))
    is_composed = schema.template is not None or "prompt" in schema.named
    if is_part and not is_composed and 2 * sum(_repeats(cell, x) for cell, x in filled) < len(filled):
        return f"it looks like a part of the question: {use_it}"
    if re.fullmatch(_MARKS, column) and len(values) == 2 and _marks_replies(filled):
        if column != "rejected" and {value.strip().casefold() for value in values} <= TRUTH.keys():
            return f"it looks like a verdict on each reply: `columns: {{keep: {column}}}` takes the good ones"
        return "it looks like a verdict on each reply: delete the rows whose reply should not be learnt"
    outcomes = defaultdict(set)
    told_apart = defaultdict(set)
    for cell, example in filled:
        outcome = example.taught or example.answer
        outcomes[example.question].add(outcome)
        told_apart[example.question, str(cell)].add(outcome)
    in_conflict = sum(len(outcomes[example.question]) > 1 for _, example in filled)
    if 2 * in_conflict > len(filled) and all(len(outcome) == 1 for outcome in told_apart.values()):
        return f"it tells apart rows that ask the same and have different answers: {use_it}"
    return None


def _repeats(cell: Any, example: Example) -> bool:
    """Whether the chat holds the cell's words, or the cell is a rendering of the chat."""
    turns = as_structure(cell)
    own = set(words_of(" ".join(str(x.get("content")) for x in turns) if are_turns(turns) else str(cell)))
    return own <= set(words_of(" ".join(x.content for x in example.messages))) or own >= set(words_of(example.question))


def _marks_replies(filled: Sequence[tuple[Any, Example]]) -> bool:
    """Or else it is the answer that the replies give, in its own words or in others."""
    stated = sum(str(cell).casefold() in words_of(example.taught) for cell, example in filled)
    replies = {example.taught for _, example in filled}
    return len(replies) > 2 and 2 * stated < len(filled)
