"""The grader that a file's answers imply. The choice is shown by `plan` and in the report."""

import re
from collections.abc import Sequence
from statistics import median
from typing import Any

from arena_ray.tasks.graders import LIKELIHOOD
from arena_ray.tasks.graders.extraction import last_box
from arena_ray.tasks.graders.label import merges_numbers
from arena_ray.tasks.names import ANSWERS
from arena_ray.tasks.row import Row, as_structure, is_blank
from arena_ray.tasks.words import count_words

MOST_LABELS = 500
SHORT_WORDS, SHORT_CHARACTERS = 8, 100
_NUMBER = r"[-+]?\$?[-+]?(?=\.?\d)[\d,\s]*(?:\.\d*)?(?:,\d+)?(?:[eE][-+]?\d+|\s*/\s*\d+)?\s*[%$]?"


def grader_for(rows: Sequence[Row], are_classes: bool = False, are_sets: bool = False, of_replies: bool = False) -> str:
    """With `of_replies`, the answers are the replies that a model is trained to write."""
    columns = {column for row in rows for column in row}
    if "instruction_id_list" in columns:
        return "ifeval"
    if not of_replies and ("tool_calls" in columns or {"tools", "answers"} <= columns):  # the second as in xLAM
        return "tool_call"
    answers = [answer for row in rows if not is_blank(answer := row.any_of(*ANSWERS, "answers"))]
    if not of_replies and ("answer_idx" in columns or (answers and "options" in columns)):
        return "choice"
    if are_sets or not answers:
        return "labels" if are_sets else LIKELIHOOD
    texts = [str(answer).strip() for answer in answers]
    if all(re.fullmatch(r"[A-J]", text) for text in texts):
        return "choice"
    if all(_is_json(answer, of_replies) for answer in answers):
        return "fields" if all(isinstance(_parsed(answer), dict) for answer in answers) else "json"
    are_codes = _are_labels(answers, repeats=1) and merges_numbers(set(texts))
    if are_codes or (are_classes and _are_labels(answers, repeats=1)):
        return "label"
    if 2 * sum(_is_mathematical(text, of_replies) for text in texts) > len(texts):
        return "math"
    if _are_labels(answers, repeats=2):
        return "label"
    return "exact" if isinstance(as_structure(answers[0]), list) or _are_short(texts) else LIKELIHOOD


def _parsed(answer: Any) -> Any:
    return as_structure(re.sub(r"\A```\w*\n|```\Z", "", answer.strip()) if isinstance(answer, str) else answer)


def _is_json(answer: Any, of_replies: bool) -> bool:
    """In a column of answers, a list of words holds the answers that are all right."""
    if isinstance(value := _parsed(answer), list):
        return of_replies or any(isinstance(part, list | dict) for part in value)
    return isinstance(value, dict)


def _is_mathematical(text: str, of_replies: bool) -> bool:
    """A reply must mark its result, or be a plain number: `2,3` may be a list, and a backslash may be a path's."""
    if of_replies:
        return bool(re.search(r"\A-?\d+(\.\d+)?\Z|#### *-?\$?\d[\d.,]*\Z", text) or last_box(text))
    is_number = len(text) <= SHORT_CHARACTERS and all(re.fullmatch(_NUMBER, part.strip()) for part in text.split(", "))
    return is_number or bool(re.search(r"####|\\[a-z]{2,}", text) and not re.match(r"[A-Za-z]:\\", text))


def _are_short(texts: Sequence[str]) -> bool:
    return median(map(len, texts)) <= SHORT_CHARACTERS and median(map(count_words, texts)) <= SHORT_WORDS


def _are_labels(answers: Sequence[Any], repeats: int) -> bool:
    if any(isinstance(as_structure(answer), list | dict) for answer in answers):
        return False
    distinct = list({str(answer).strip().casefold() for answer in answers})
    return 2 <= len(distinct) <= min(MOST_LABELS, len(answers) / repeats) and _are_short(distinct)
