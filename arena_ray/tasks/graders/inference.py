"""The grader that a file's answers imply. The choice is shown by `plan` and in the report."""

import re
from collections.abc import Sequence
from typing import Any

from arena_ray.tasks.answers import AnswerColumn
from arena_ray.tasks.graders import LIKELIHOOD
from arena_ray.tasks.graders.extraction import last_box
from arena_ray.tasks.graders.label import merges_numbers
from arena_ray.tasks.names import ANSWERS
from arena_ray.tasks.row import Row, as_structure, is_blank
from arena_ray.tasks.shapes import SHORT_CHARACTERS, are_code, are_labels, are_sentences, are_short

_NUMBER = r"[-+]?\$?[-+]?(?=\.?\d)[\d,\s]*(?:\.\d*)?(?:,\d+)?(?:[eE][-+]?\d+|\s*/\s*\d+)?\s*[%$]?"


def grader_for(rows: Sequence[Row], column: AnswerColumn | None) -> str:
    """With no `column` of answers, the rows hold the replies that a model is trained to write."""
    of_replies = column is None
    columns = {name for row in rows for name in row}
    if "instruction_id_list" in columns:
        return "ifeval"
    if not of_replies and ("tool_calls" in columns or {"tools", "answers"} <= columns):  # the second as in xLAM
        return "tool_call"
    answers = [answer for row in rows if not is_blank(answer := row.any_of(*ANSWERS, "answers"))]
    if not of_replies and ("answer_idx" in columns or (answers and "options" in columns)):
        return "choice"
    if not answers:
        return LIKELIHOOD
    if column and column.holds_sets:
        return "labels"
    texts = [str(answer).strip() for answer in answers]
    if all(re.fullmatch(r"[A-J]", text) for text in texts):
        return "choice"
    values = list(map(_parsed, answers))
    lists_are_json = column is None or column.holds_json
    if all(isinstance(value, dict) or (lists_are_json and isinstance(value, list)) for value in values):
        return _grader_of_json(values)
    if are_labels(answers) and (merges_numbers(set(texts)) or (column and column.holds_classes)):
        return "label"
    if 2 * sum(_is_mathematical(text, of_replies) for text in texts) > len(texts):
        return "math"
    if are_labels(answers):
        return "label"
    return _grader_of_text([_first_alternative(answer) for answer in answers])


def _grader_of_json(values: Sequence[Any]) -> str:
    """A list of numbers, or one that repeats its members, is a sequence and is right only as a whole."""
    if all(isinstance(value, dict) for value in values):
        fields = [field for value in values for field in value.values()]
        return "items" if 2 * sum(isinstance(field, list) for field in fields) > len(fields) else "fields"
    lists = [value for value in values if isinstance(value, list)]
    are_named = all(isinstance(member, str | dict) for members in lists for member in members)
    with_repeats = sum(len(set(map(str, members))) < len(members) for members in lists)
    return "items" if are_named and len(lists) == len(values) and 2 * with_repeats < len(lists) else "json"


def _grader_of_text(texts: Sequence[str]) -> str:
    if are_short(texts):
        return "chrf" if are_sentences(texts) and not are_code(texts) else "exact"
    return "code" if are_code(texts) else "chrf"


def _first_alternative(answer: Any) -> str:
    parts = as_structure(answer)
    return str(parts[0] if isinstance(parts, list) and parts else answer).strip()


def _parsed(answer: Any) -> Any:
    return as_structure(re.sub(r"\A```\w*\n|```\Z", "", answer.strip()) if isinstance(answer, str) else answer)


def _is_mathematical(text: str, of_replies: bool) -> bool:
    """A reply must mark its result, or be a plain number: `2,3` may be a list, and a backslash may be a path's."""
    if of_replies:
        return bool(re.search(r"\A-?\d+(\.\d+)?\Z|#### *-?\$?\d[\d.,]*\Z", text) or last_box(text))
    is_number = len(text) <= SHORT_CHARACTERS and all(re.fullmatch(_NUMBER, part.strip()) for part in text.split(", "))
    return is_number or bool(re.search(r"####|\\[a-z]{2,}", text) and not re.match(r"[A-Za-z]:\\", text))
