"""Code, and other text with one right form: the reply is the answer, token for token."""

import re
from typing import Any

from arena_ray.tasks.graders.text import gold, references
from arena_ray.tasks.graders.verdict import Verdict

__all__ = ["gold", "grade"]

_FENCED = re.compile(r"(?s)```(?:\w*\n)?(.*?)```")
_STRING = r"\"[^\"\n]*\"|'[^'\n]*'"
_FLAG_OR_PATH = r"(?<!\S)(?:--?[A-Za-z]|[.~]*/[\w.*])[\w./*-]*"
_OPERATOR = r"[-+*/<>=!]=|<>|&&|\|\||\*\*|//|->|<<|>>|\+\+"
_TOKEN = re.compile(rf"{_STRING}|{_FLAG_OR_PATH}|\d+\.\d+|\w+|{_OPERATOR}|\S")


def _code_in(text: str) -> str:
    return "\n".join(_FENCED.findall(text)) or text


def _lines(code: str) -> list[tuple[int, list[str]]]:
    """Returns the indentation and the tokens of each line that is not empty."""
    lines = code.strip().splitlines()
    return [(len(line) - len(line.lstrip()), _TOKEN.findall(line)) for line in lines if line.strip()]


def _is(answer: str, code: str) -> bool:
    """Spaces between tokens never matter. Lines and indentation matter if the answer has several lines."""
    if len(_lines(answer)) > 1:
        return _lines(code) == _lines(answer)
    return _TOKEN.findall(code) == _TOKEN.findall(answer)


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    is_right = any(_is(_code_in(answer), _code_in(response)) for answer in references(gold))
    return Verdict(float(is_right), answered=bool(response.strip()))
