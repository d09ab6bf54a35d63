"""BIG-Bench Hard: the text after the first "answer is"."""

import re
from typing import Any

from arena_ray.tasks.graders.verdict import ANSWERS, Verdict, names_another_option, own_turn
from arena_ray.tasks.row import Row, as_text


def gold(row: Row) -> dict[str, Any]:
    return {"target": as_text(row.first("target", *ANSWERS), "target")}


def _plain(text: str) -> str:
    return " ".join(re.sub(r"[*$`\"]", "", text).split()).removesuffix(".").strip().casefold()


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    if not (stated := re.search(r"(?i)answer is\b[\s:*]*(.+)", own_turn(response))):
        return Verdict(0.0, answered=False)
    answer, target = _plain(stated[1]), _plain(gold["target"])
    if re.fullmatch(r"\([a-z]\)", target):
        found = re.match(r"(?:option )?(?:\(([a-z])\)|([a-z])(?:$|[.):]))", answer)
        if found is None or names_another_option(answer[found.end() :]):
            return Verdict(0.0, answered=False)
        return Verdict(float(target[1] in found.groups()))
    return Verdict(float(target in (answer, answer.partition(". ")[0])))
