"""Multiple choice: the last box, else the last stated answer, else no answer."""

import re
from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

from arena_ray.tasks.graders.verdict import ANSWERS, Verdict, last_box, names_another_option, own_turn
from arena_ray.tasks.row import Row, RowError, as_structure, as_text, is_blank

_STATED = re.compile(r"(?i:\b(?:answer|correct (?:option|choice))\b\W{0,4}(?:is\b|would be\b|should be\b|:))")
_LETTER = re.compile(r"(?i:(?:option|choice)\s+)?(?:[(\[]([A-Za-z])[)\]]|([A-Z])(?![\w'/+-])|([a-z])\.?$)")
_OPENS_A_SENTENCE = re.compile(r"[AI] (?!is\b|because\b|since\b|as\b|and\b)[a-z\d]")


def options_in(row: Row) -> dict[str, str]:
    options = as_structure(row["options"])
    if not isinstance(options, list | Mapping):
        raise RowError("its options are neither a list nor a mapping from letters")
    pairs = options.items() if isinstance(options, Mapping) else zip(ascii_uppercase, options, strict=False)
    return {str(letter).upper(): as_text(text, "option") for letter, text in pairs if not is_blank(text)}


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
    return re.sub(r"\\[a-zA-Z]+|\\[()\[\] ]|[{}$*`]", "", text).strip(" \t\n:\"'")


def _letter(text: str, options: dict[str, str]) -> str | None:
    """The option that the text's first line is, or that its first word names."""
    line = _plain(text).partition("\n")[0].strip()
    if line.rstrip(".") not in options:
        for letter, option in options.items():
            if option and _plain(option).rstrip(".").casefold() == line.rstrip(".").casefold():
                return letter
    found = None if _OPENS_A_SENTENCE.match(line) else _LETTER.match(line)
    letter = found[found.lastindex or 0].upper() if found and not names_another_option(line[found.end() :]) else ""
    return letter if letter in options else None


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    response, options = own_turn(response), gold["options"]
    statements = [response[found.end() : found.end() + 500] for found in _STATED.finditer(response)]
    candidates = [last_box(response) or "", *reversed(statements)]
    if "\n" not in response.strip():  # a reply that is nothing but an option states it too
        candidates.append(response)
    letter = next(filter(None, (_letter(candidate, options) for candidate in candidates)), None)
    return Verdict(float(letter == gold["answer_idx"]), answered=letter is not None)
