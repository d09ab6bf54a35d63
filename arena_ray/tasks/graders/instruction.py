"""One instruction: the reply is sound prose, on the topic that was asked for, in the form that was asked for."""

import re
from typing import Any

from arena_ray.tasks.graders.behaviour import fault_of
from arena_ray.tasks.graders.verdict import Verdict
from arena_ray.tasks.row import Row, as_structure

MOST_OTHER_TOPICS = 3


def gold(row: Row) -> dict[str, Any]:
    texts = {name: row.first(name) for name in ("prompt", "topic", "pattern")}
    return texts | {"other_topics": as_structure(row.first("other_topics"))}


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    reply = response.strip()
    named = [topic for topic in (gold["topic"], *gold["other_topics"]) if re.search(rf"(?i)\b{topic}s?\b", reply)]
    is_on_topic = gold["topic"] in named and len(named) <= 1 + MOST_OTHER_TOPICS
    has_form = re.search(gold["pattern"], reply, re.IGNORECASE | re.MULTILINE) is not None
    return Verdict(float(is_on_topic and has_form and not fault_of(reply, gold["prompt"])), answered=bool(reply))
