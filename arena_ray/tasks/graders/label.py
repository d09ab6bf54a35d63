"""Answers from a small set: the reply names the gold label and no other."""

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

from arena_ray.tasks.graders.extraction import own_turn, with_ascii_signs
from arena_ray.tasks.graders.verdict import Verdict
from arena_ray.tasks.names import ANSWERS
from arena_ray.tasks.row import Row, as_text, is_blank

Words = tuple[str | Decimal, ...]

_NUMBER = r"(?<![^\W_])(?P<number>-?\d+(?:[.,]\d+)*)(?![^\W_])"
_WORD = r"[\u3040-\u9fff\uac00-\ud7a3]|(?:[^\W_\u3040-\u9fff\uac00-\ud7a3]|[\u0300-\u036f\u0900-\u0963])+(?:'[a-z]+)?"
_SYMBOL = r"[^\w\s*`]|(?<!\w)_(?!\w)"
_DRESS = re.compile(
    r"(?i)</?(?:answer|label|b|i|em|strong)>|\\[a-z]+(?=\{)|\\(?=_)|\bno (?:idea|clue)\b"
    r"|\b(?:the )?(?:final |correct )?answer(?: is\b|\W{0,2}:)"
)
_NEGATION = re.compile(r"not|never|cannot|\w+n't|[\u4e0d\u975e]")
_PREFIXES = ("non", "un")
NEGATION_REACH = 4


def completed(rows: Sequence[Row]) -> list[Row]:
    """Every row learns the labels of the whole file."""
    answers = (row.peek(*ANSWERS) for row in rows)
    texts = {as_text(x, "answer") for x in answers if not (is_blank(x) or isinstance(x, list | dict))}
    return [row.with_cell("label_set", labels, ()) for labels in [sorted(texts)] for row in rows]


def gold(row: Row) -> dict[str, Any]:
    answer = as_text(row.first(*ANSWERS), "answer")
    labels = tuple(row.get("label_set") or [answer])
    known, symbols = _spellings(labels)
    return {"answer": known[_words(answer, symbols)], "labels": list(labels)}


def _words(text: str, symbols: bool) -> Words:
    pattern = "|".join((_NUMBER, _WORD, _SYMBOL) if symbols else (_NUMBER, _WORD))
    found = re.finditer(pattern, with_ascii_signs(text).casefold())
    return tuple(_number(word[0]) if word["number"] else word[0] for word in found)


def _number(text: str) -> str | Decimal:
    if re.fullmatch(r"-?\d{1,3}(,\d{3})+(\.\d+)?", text):
        return Decimal(text.replace(",", ""))
    return Decimal(text.replace(",", ".")) if re.fullmatch(r"-?\d+([.,]\d+)?", text) else text


@lru_cache(16)
def _spellings(labels: tuple[str, ...]) -> tuple[dict[Words, str], bool]:
    """The labels by their words, and whether symbols count: only if they tell labels apart, as in C and C++."""
    bare = {_words(label, False) for label in labels}
    spaced = {_words(re.sub(r"(?<=\w)-(?=\w)", " ", label), True) for label in labels}
    symbols = () in bare or len(bare) < len(spaced)
    return {_words(label, symbols): label for label in reversed(labels)}, symbols


def _named(words: Words, known: dict[Words, str]) -> Iterator[str]:
    """Whole words, the longest label first. One that is denied, as in "not safe", is another answer."""
    left: list[str | Decimal | None] = list(words)
    found = []
    for length in sorted({len(spelling) for spelling in known}, reverse=True):
        for start in range(len(words) - length + 1):
            if None not in left[start : start + length] and (label := known.get(words[start : start + length])):
                left[start : start + length] = [None] * length
                found.append((start, label))
    for start, label in found:
        before = [
            word for word in left[max(0, start - NEGATION_REACH) : start] if isinstance(word, str) and word != "-"
        ]
        denied = any(map(_NEGATION.fullmatch, before)) or (before and before[-1] in _PREFIXES)
        yield f"not {label}" if denied else label


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    known, symbols = _spellings(tuple(gold["labels"]))
    whole = _words(response, symbols)
    named = (
        {known[whole]} if whole in known else set(_named(_words(_DRESS.sub(" ", own_turn(response)), symbols), known))
    )
    label = next(iter(named)) if len(named) == 1 and named <= set(known.values()) else None
    return Verdict(float(label == gold["answer"]), answered=label is not None, label=label)
