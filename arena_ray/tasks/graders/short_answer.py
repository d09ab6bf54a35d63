"""Short answers, strictly: the reply's first line names a right answer in whole words, and no wrong one."""

import re
from collections.abc import Iterable
from typing import Any

import regex

from arena_ray.tasks.graders import nq
from arena_ray.tasks.graders.verdict import Verdict
from arena_ray.tasks.names import PROMPTS
from arena_ray.tasks.row import Row, as_structure, is_blank
from arena_ray.tasks.words import UNSPACED

_IN_A_WORD = rf"[^\W{UNSPACED}]"
_DENIAL = r"(?i)(\bnot|n't|\bnever)( \w+)? \W*\Z"


def gold(row: Row) -> dict[str, Any]:
    """A reply may repeat the words of its question, so those are no wrong answers."""
    question = str(row.any_of(*PROMPTS) or "")
    wrong = as_structure(row.get("wrong"))
    if is_blank(wrong):
        wrong = []
    return nq.gold(row) | {"wrong": [answer for answer in wrong if not _mentions([answer], question)]}


def _mentions(answers: Iterable[str], text: str) -> list[regex.Match[str]]:
    """A name needs its capital, unless it is the whole text: "may" is no month. A noun can be in the plural."""
    mentions = list[regex.Match[str]]()
    for answer in answers:
        is_name = answer[0].isupper() and text.strip(" .").casefold() != answer.casefold()
        pattern = re.escape(answer) if is_name else f"(?i:{re.escape(answer)}(e?s)?)"
        mentions += regex.finditer(rf"(?<!{_IN_A_WORD}){pattern}(?!{_IN_A_WORD})", text)
    return mentions


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    line = response.strip().partition("\n")[0]
    right = [mention for mention in _mentions(gold["answer"], line) if not re.search(_DENIAL, line[: mention.start()])]
    return Verdict(float(bool(right) and not _mentions(gold["wrong"], line)), answered=bool(line))
