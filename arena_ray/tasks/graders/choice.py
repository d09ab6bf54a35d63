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
from arena_ray.tasks.options import options_in
from arena_ray.tasks.row import Row, RowError, as_text

_LETTER = re.compile(r"(?i:(?:option|choice)\s+)?(?:[(\[]([A-Za-z])[)\]]|([A-Z])(?![\w'/+-])|([a-z])\.?$)")
_OPENS_A_SENTENCE = re.compile(r"[AI] (?!is\b|because\b|since\b|as\b|and\b)[a-z\d]")


def gold(row: Row) -> dict[str, Any]:
    """Without a column of options, as in verl's schema, the letters are A to J."""
    options = options_in(row) if "options" in row else dict.fromkeys(ascii_uppercase[:10], "")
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
    if any(text and re.search(rf" or \(?{x}[.)] {re.escape(_plain(text))}", line) for x, text in options.items()):
        return None
    found = None if _OPENS_A_SENTENCE.match(line) else _LETTER.match(line)
    letter = found[found.lastindex or 0].upper() if found and not names_another_option(line[found.end() :]) else ""
    return letter if letter in options else None


def _standing_alone(response: str, options: dict[str, str]) -> str:
    """The first or last line, if it is the only one that is an option's letter with nothing or its text after it."""

    def is_an_option(line: str) -> bool:
        found = re.fullmatch(r"\(?([A-Z])(?:[.):]\s*(.*?))?\.?", _plain(line))
        if found is None or found[1] not in options:
            return False
        return not found[2] or found[2].casefold().startswith(_plain(options[found[1]]).rstrip(".").casefold())

    lines = response.strip().splitlines()
    found = {_plain(line): line for line in lines if is_an_option(line)}
    return next((line for line in found.values() if len(found) == 1 and line in (lines[0], lines[-1])), "")


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    response = with_ascii_signs(own_turn(response))
    options = {letter: with_ascii_signs(text) for letter, text in gold["options"].items()}
    alone = _standing_alone(response, options) if "\n" in response.strip() else response
    candidates = [marked_answer(response) or "", *statements(response), alone]
    letter = next(filter(None, (_letter(candidate, options) for candidate in candidates)), None)
    return Verdict(float(letter == gold["answer_idx"]), answered=letter is not None)
