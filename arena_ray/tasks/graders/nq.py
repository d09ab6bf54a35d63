"""Short answers: a normalised gold answer is contained in the reply's first line."""

import re
import string
from typing import Any

from arena_ray.tasks.graders.verdict import Verdict
from arena_ray.tasks.names import ANSWERS
from arena_ray.tasks.row import Row, as_structure, as_text, is_blank


def gold(row: Row) -> dict[str, Any]:
    answers = as_structure(row.first(*ANSWERS, "answers"))
    given = [answer for answer in (answers if isinstance(answers, list) else [answers]) if not is_blank(answer)]
    return {"answer": [as_text(answer, "answer") for answer in given or [None]]}


def normalise(text: str) -> str:
    """Lower case, with no punctuation and no articles."""
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return " ".join(re.sub(r"\b(a|an|the)\b", " ", bare).split())


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    rest = re.sub(r"(?i)^\W*the answer is\b[\s:*]*", "", "" if is_blank(response) else as_text(response, "response"))
    line = rest.partition("\n")[0]
    # An answer such as "A+" normalises to nothing, which every reply would contain.
    pairs = [(normalise(x), normalise(line)) if normalise(x) else (x.lower(), line.lower()) for x in gold["answer"]]
    contained = any(answer in reply if normalise(answer) else answer in reply.split() for answer, reply in pairs)
    exact = any(answer == reply for answer, reply in pairs)
    return Verdict(float(contained), answered=bool(line), extras={"exact_match": float(exact)})
