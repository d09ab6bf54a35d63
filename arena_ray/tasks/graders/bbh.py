"""BIG-Bench Hard: the text after the first "answer is", else what a tag, a box or "Answer:" marks."""

import re
from typing import Any

from arena_ray.tasks.graders.extraction import (
    marked_answer,
    names_another_option,
    own_turn,
    statements,
    undressed,
    with_ascii_signs,
)
from arena_ray.tasks.graders.verdict import Verdict
from arena_ray.tasks.names import ANSWERS
from arena_ray.tasks.row import Row, as_text


def gold(row: Row) -> dict[str, Any]:
    return {"target": as_text(row.first("target", *ANSWERS), "target")}


def _plain(text: str) -> str:
    return " ".join(re.sub(r"[*$`\"]", "", text).split()).removesuffix(".").strip().casefold()


def _answer(response: str) -> str | None:
    if stated := re.search(r"(?i)answer is\b[\s:*]*(.+)", response):
        line = stated[1]
        return (
            marked_answer(response[stated.start() :]) if line.strip() in ("$$", "\\[") else marked_answer(line) or line
        )
    said = [statement.lstrip(" \n:*").partition("\n")[0] for statement in statements(response)]
    return marked_answer(response) or next(filter(None, said), None)


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    if not (stated := _answer(with_ascii_signs(own_turn(response)))):
        return Verdict(0.0, answered=False)
    answer = _plain(undressed(stated))
    target = _plain(undressed(with_ascii_signs(gold["target"])))
    if re.fullmatch(r"\([a-z]\)", target):
        option = re.match(r"(?:option )?(?:\(([a-z])\)|([a-z])(?:$|[.):]))", answer)
        if option is None or names_another_option(answer[option.end() :]):
            return Verdict(0.0, answered=False)
        return Verdict(float(target[1] in option.groups()))
    return Verdict(float(target in (answer, undressed(answer.partition(". ")[0]))))
