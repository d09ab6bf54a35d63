"""The release's rule for mathematics, which is that of Qwen2.5-Math's evaluation (Yang et al.).

Where the release hands the text to sympy, which would run it as Python, math-verify compares the two answers here.
"""

import re
from contextlib import suppress
from math import isclose
from typing import Any

from arena_ray.tasks.graders.math import are_equal
from arena_ray.tasks.graders.verdict import Verdict

_STOPS = r"\n\nQuestion:|</s>|<\|im_end\|>|<\|endoftext\|>"
_UNITS = (
    "a ab acre am apple are bc by c cc cm coin cube cubic d day decrease deg degree dm east excess feet ft g gain gal "
    "gallon gm h hectare hour hr inch inches increase kg km kmh kmph l lb less liter litre loss lt m man mark men "
    "meter metre mile min minute minw mm monkey month more mp mph mt mtr noon number o ohm per percent pie pm prime "
    "profit pure ratio rd rise rounds rs rupee s sec second soldier sq square st t th tile toy unit way west "
    "woman women yard year yr"
)
"""Words that it drops from an answer, also where one is a variable."""
_UNIT = re.compile(rf"(?<!\w)(?:{_UNITS.replace(' ', '|')})s?(?!\w)")
_BEFORE_UNITS = [
    (r"\n|\\!|\\left|\\right", ""),
    (r"\.+$", ""),
    (r"\\begin\{array\}\{.*?\}", r"\\begin{pmatrix}"),
    (r"\\end\{array\}", r"\\end{pmatrix}"),
    ("bmatrix", "pmatrix"),
    ("[td]frac", "frac"),
    (r"(\\[nlg]e)q", r"\1"),
    (r"\\([{}])", r"\1"),
    (r"(?<=\S)\s*\\text\{.*\}$", ""),
]
_DECORATION = r"\^\{\\circ\}|\^\\circ|\\?\$|\\[()]"
_AFTER_UNITS = [
    (r"\\text\{(.*?)\}", r"\1"),
    (r"[xyz](=|\\in|\\to)", ""),
    (r"\\emptyset", "{}"),
    (r"\(-\\infty,\\infty\)", r"\\mathbb{R}"),
    (r"\\?%|and|\\mathbf|\\mbox\{.*?\}", ""),
    (r"(^|[ {])\.", r"\g<1>0."),
    (r"(?<!\\)inf(inity)?", r"\\infty"),
    (r"(\d)\.0*(?!\d)", r"\1"),
    (r"^[^=]{0,2}=([^=]*)$", r"\1"),
    (r"\\sqrt(\w+)", r"\\sqrt{\1}"),
    (" ", ""),
    (r"\\frac([^{])([^{])", r"\\frac{\1}{\2}"),
    (r"\\frac([^{])\{", r"\\frac{\1}{"),
    (r"^(-?\d+)/(-?\d+)$", r"\\frac{\1}{\2}"),
]


def extracted(response: str) -> str:
    """The last box, else all that follows the last statement of an answer, else the last number."""
    if minerva := re.search(r"(?s)final answer is \$(.*?)\$\. I hope", response):
        return minerva[1]
    if "boxed" in response:
        return _boxed(response.rpartition("boxed")[2])
    for phrase in ("he answer is", "final answer is"):
        if phrase in response:
            return response.rpartition(phrase)[2]
    if "答案是" in response:
        return response.split("答案是")[1].strip().partition("\n\n")[0]
    return next(reversed(re.findall(r"-?\d*\.?\d+", response.replace(",", ""))), "")


def _boxed(rest: str) -> str:
    if not rest.startswith("{"):
        return rest.partition("$")[0]
    depth = 0
    for place, character in enumerate(rest):
        if not (depth := depth + (character == "{") - (character == "}")):
            return rest[1:place]
    return rest[1:]


def normalised(answer: str) -> str:
    from word2number.w2n import word_to_num

    text = _rewritten(answer.strip(), _BEFORE_UNITS)
    text = re.sub(_DECORATION, "", _UNIT.sub("", text) or text)
    with suppress(ValueError, IndexError):  # a number in words, anywhere in the text, stands for all of it
        text = str(word_to_num(text))
    text = _rewritten(text, _AFTER_UNITS)
    return text if "i" in text else text.replace("j", "i")


def _rewritten(text: str, rules: list[tuple[str, str]]) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text


def _number(text: str) -> float | None:
    with suppress(ValueError):
        return float(text.replace(",", ""))
    return None


def _matches(said: str, answer: str) -> bool:
    if said.lower() == answer.lower():
        return True
    if re.fullmatch("[A-E]", answer) and re.findall(r"\b[A-E]\b", said.upper())[-1:] == [answer]:
        return True
    if (given := _number(said)) is not None and (expected := _number(answer)) is not None:
        return any(isclose(given, expected * factor, rel_tol=1e-4) for factor in (0.01, 1, 100))  # as percentages
    if not said:
        return False
    same_brackets = said[0] + said[-1] in ("[]", "()") and said[0] + answer[:1] not in ("[(", "([")
    bare = [re.sub(r"[{}()]", "", x.strip("[]()") if same_brackets else x).lower() for x in (said, answer)]
    if bare[0] == bare[1]:
        return True
    parts = [_elements(x) for x in (said, answer)]
    if parts[0] and len(parts[0]) == len(parts[1]) and all(map(_matches, *parts)):
        return True
    return are_equal(said, answer, tolerance=1e-4)


def _elements(text: str) -> list[str]:
    """Of a tuple, an interval or a matrix. Open and closed ends are alike to it."""
    if matrix := re.fullmatch(r"\\begin\{pmatrix\}(.*)\\end\{pmatrix\}", text):
        return [cell for cell in re.split(r"\\\\|&", matrix[1]) if cell]
    return text[1:-1].split(",") if re.match(r"[(\[].+[)\]]", text) else []


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    said = re.sub(r"\n\s*", "", extracted(re.split(_STOPS, response)[0]).strip())
    said = normalised(normalised(said.removeprefix(":").removesuffix(".").removesuffix("/")))
    return Verdict(float(_matches(said, normalised(gold["answer"]))), answered=bool(said))
