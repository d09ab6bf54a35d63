"""Multiple choice: the last tag or box, else the last stated answer, else an option that stands alone."""

import re
from string import ascii_uppercase
from typing import Any

from arena_ray.tasks.graders.extraction import (
    marked_answer,
    names_another_option,
    own_turn,
    statements,
    with_ascii_signs,
)
from arena_ray.tasks.graders.verdict import Verdict
from arena_ray.tasks.names import ANSWERS
from arena_ray.tasks.options import lettered
from arena_ray.tasks.row import Row, RowError, as_text

_LETTER = re.compile(r"(?i:(?:option|choice)\s+)?(?:[(\[]?([A-Za-z])[)\]]|([A-Z])(?![A-Za-z\d_'/+-])|([a-z])\.?$)")
_ALONE = r"(?<![^\W\u3040-\ud7a3])(?<![-'/.])[A-Z](?![^\W\u3040-\ud7a3]|['/+-]|\.\w)"
_DENIAL = re.compile(
    r"(?i)\b(?:not|wrong|incorrect|nicht|falsch|pas|fausse|faux|no|não|non|incorrect[ao]|\u043d\u0435)\b|n't|[\u4e0d\u9519]"
)
_OPENS_A_SENTENCE = re.compile(r"[AI] (?!is\b|because\b|since\b|as\b|and\b)[a-z\d]")


def gold(row: Row) -> dict[str, Any]:
    """Without a column of options, as in verl's schema, the letters are A to J."""
    options = lettered(row["options"]) if "options" in row else dict.fromkeys(ascii_uppercase[:10], "")
    answer = as_text(row.first("answer_idx", *ANSWERS), "answer")
    by_text = [letter for letter, text in options.items() if text == answer]
    if (letter := answer.strip("().").upper()) not in options:
        if len(by_text) != 1 or "answer_idx" in row:
            raise RowError(f"its answer '{answer[:40]}' is not one of the letters {', '.join(options)}")
        letter = by_text[0]
    return {"options": options, "answer_idx": letter}


def _plain(text: str) -> str:
    return re.sub(r"\\[a-zA-Z]+|\\[()\[\] ]|[{}$*`]", "", text).strip(" \t\n:#_\"'")


def _letter(text: str, options: dict[str, str]) -> str | None:
    """The option that the text's first line is, or that its first word names."""
    line = _plain(text).partition("\n")[0].strip()
    if line.rstrip(".") not in options:
        for letter, option in options.items():
            if option and _plain(option).rstrip(".").casefold() == line.rstrip(".").casefold():
                return letter
    match = None if _OPENS_A_SENTENCE.match(line) else _LETTER.match(line)
    if match is None or (letter := match[match.lastindex or 0].upper()) not in options:
        return None
    rest = re.sub(rf"(?i)\A[.):]? *{re.escape(_plain(options[letter]))}", "", line[match.end() :])
    return None if names_another_option(rest) else letter


def _named_once(response: str, options: dict[str, str]) -> str:
    """In any language: the one letter that the last sentence names, if it ends that or the reply has no other."""
    *earlier, last = re.split(r"(?<=[^\sA-Z][.!?])\s+|\n+", _plain(response)) or [""]
    for text in filter(None, options.values()):  # "vitamin D" names no option
        last = re.sub(rf"(?i)(?<!\w){re.escape(text)}(?!\w)", "", last) if re.search(f".{_ALONE}", text) else last
    named = [x for x in re.finditer(_ALONE, last) if x[0] in options and not _OPENS_A_SENTENCE.match(last, x.start())]
    if len({letter[0] for letter in named}) != 1 or _DENIAL.search(last) or last.endswith("?") or len(last) < 4:
        return ""
    return named[0][0] if not earlier or re.fullmatch(r"\)?(?:\u9009\u9879)?[.!]", last[named[-1].end() :]) else ""


def _standing_alone(response: str, options: dict[str, str]) -> str:
    """The first or last line, if it is the only one that is an option's letter with nothing or its text after it."""

    def is_an_option(line: str) -> bool:
        matched = re.fullmatch(r"\(?([A-Z]|[a-z](?=\)))(?:[.):]\s*(.*?))?\.?", _plain(line))
        if matched is None or (text := options.get(matched[1].upper())) is None:
            return False
        return not matched[2] or matched[2].casefold().startswith(_plain(text).rstrip(".").casefold())

    lines = response.strip().splitlines()
    matched = {_plain(line): line for line in lines if is_an_option(line)}
    return next((line for line in matched.values() if len(matched) == 1 and line in (lines[0], lines[-1])), "")


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    response = with_ascii_signs(own_turn(response))
    options = {letter: with_ascii_signs(text) for letter, text in gold["options"].items()}
    opening = re.match(r"\W*[A-Z] \S+ \S+", response)
    is_denied = opening and _DENIAL.search(opening[0])
    alone = _standing_alone(response, options) if "\n" in response.strip() or is_denied else response
    candidates = [marked_answer(response) or "", *statements(response), alone]
    if not any(candidates[:-1]):
        candidates.append(_named_once(response, options))
    letter = next(filter(None, (_letter(candidate, options) for candidate in candidates)), None)
    return Verdict(float(letter == gold["answer_idx"]), answered=letter is not None)
