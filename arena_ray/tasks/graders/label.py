"""Answers from a small set: the reply states the gold label and no other. To use a label's words is not to state it."""

import re
from collections.abc import Collection, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

import regex

from arena_ray.tasks.graders.extraction import own_turn, with_ascii_signs
from arena_ray.tasks.graders.verdict import Verdict
from arena_ray.tasks.names import ANSWERS
from arena_ray.tasks.row import Row, as_text, is_blank
from arena_ray.tasks.words import UNSPACED

Words = tuple[str | Decimal, ...]

_NUMBER = r"(?<![^\W_])(?P<number>-?\d+(?:[.,]\d+)*)(?![^\W_])"
_SINGLE = f"{UNSPACED}\uac00-\ud7a3"  # Korean joins its particles to a word, so its syllables count singly too
_LETTER = rf"[[\p{{L}}\p{{N}}]--[{_SINGLE}]]"
_WORD = rf"[{_SINGLE}]\p{{M}}*|{_LETTER}(?:{_LETTER}|\p{{M}})*(?:'[a-z]+)?"
_SYMBOL = r"[^\p{L}\p{N}_\s*`]|(?<!\w)_(?!\w)"
_MARKUP = re.compile(r"</?(?:answer|label|b|i|em|strong)>|\\[a-z]+(?=\{)")

# In these, \0 stands for a label, \1 for one that is spelt as an identifier, and a run is labels that are joined.
_DRESS = r"""[ \t*_`"'$#{}\[\]]*"""
_RUN = re.compile(rf"[\0\1](?:{_DRESS}(?:[,/&;+|]|,? ?\b(?:or|and)\b|[\u3001\u6216\u548c]){_DRESS}[\0\1])*")
_VERBS = "is|are|was|be|say|seems?|sounds?|looks?|it's|that's|ist|est|es"
_CUES = rf"\b(?:{_VERBS}|as|about|under)|[\u662f\u4e3a\u306f]"
_OPENS = re.compile(rf"(?:\A|[.!?:;,\n(=>]|(?<!\S)-|(?:{_CUES})(?: \w+ly| very| quite)?){_DRESS}\Z")
_OPENS_A_NOUN = re.compile(rf"(?:{_CUES}) an?(?: \w+ly| very)? \Z")
_ENDS = r"\Z|[.!,;:\n()<\u7684\u3067\u0964\u06d4\u060c]|- |\b(?:because|since|as|is my)\b"
_CLOSES = re.compile(rf"(?: (?:sentiment|intent|class|category))?{_DRESS}(?:{_ENDS})")
_SET_OFF = re.compile(r"""(?:\*\*|[`"{])\Z""")
_DENIED = re.compile(
    r"(?:(?:\bnot|\bnever|\bcannot|n't|\bnicht|\bpas)(?: +[\w']+){0,3}|[\u4e0d\u975e]\w?)" + rf"{_DRESS}\Z"
)


class Spelling(NamedTuple):
    """What tells a file's labels apart: symbols, as in C and C++, and the digits of a number, as in 007 and 7."""

    symbols: bool = False
    digits: bool = False


def of_the_file(rows: Sequence[Row]) -> dict[str, Any]:
    answers = (row.any_of(*ANSWERS) for row in rows)
    labels = (label for answer in answers for label in (answer if isinstance(answer, list) else [answer]))
    return {
        "label_set": sorted({as_text(x, "answer") for x in labels if not (is_blank(x) or isinstance(x, list | dict))})
    }


def gold(row: Row) -> dict[str, Any]:
    answer = as_text(row.first(*ANSWERS), "answer")
    labels = tuple(row.get("label_set") or [answer])
    return {"answer": spelt(answer, labels), "labels": list(labels)}


def spelt(label: str, labels: tuple[str, ...]) -> str:
    """The one spelling that stands for it."""
    known, spelling = _spellings(labels)
    return known[_words(label, spelling)]


def _tokens(text: str, spelling: Spelling) -> list[regex.Match[str]]:
    kinds = (_NUMBER, _WORD, _SYMBOL) if spelling.symbols else (_NUMBER, _WORD)
    return list(regex.finditer("|".join(kinds), text, regex.VERSION1))


def _value(token: regex.Match[str], spelling: Spelling) -> str | Decimal:
    if token["number"] and not spelling.digits:
        if re.fullmatch(r"-?\d{1,3}(,\d{3})+(\.\d+)?", token[0]):
            return Decimal(token[0].replace(",", ""))
        if re.fullmatch(r"-?\d+([.,]\d+)?", token[0]):
            return Decimal(token[0].replace(",", "."))
    return token[0]


def _folded(text: str) -> str:
    return with_ascii_signs(text).casefold().replace("\\_", "_")


def _words(text: str, spelling: Spelling) -> Words:
    return tuple(_value(token, spelling) for token in _tokens(_folded(text), spelling))


def merges_numbers(labels: Collection[str]) -> bool:
    """Whether two differ only in how a number is written. 1.0 is only how pandas writes 1."""
    plain = {re.sub(r"\A(-?\d+)\.0\Z", r"\1", label) for label in labels}
    as_values, as_written = ({_words(label, Spelling(True, digits)) for label in plain} for digits in (False, True))
    return len(as_values) < len(as_written)


@lru_cache(16)
def _spellings(labels: tuple[str, ...]) -> tuple[dict[Words, str], Spelling]:
    """The labels by their words."""
    digits = merges_numbers(labels)
    bare = {_words(label, Spelling(False, digits)) for label in labels}
    spaced = {_words(re.sub(r"(?<=\w)-(?=\w)", " ", label), Spelling(True, digits)) for label in labels}
    spelling = Spelling(() in bare or len(bare) < len(spaced), digits)
    return {_words(label, spelling): label for label in reversed(labels)}, spelling


def stated(response: str, labels: tuple[str, ...]) -> set[str]:
    """Those that stand as a clause, follow a word such as "is", or are set off, and are not denied."""
    known, spelling = _spellings(labels)
    if (whole := _words(response, spelling)) in known:
        return {known[whole]}
    skeleton, named = _with_placeholders(_MARKUP.sub("`", _folded(own_turn(response))), known, spelling)
    mentioned: set[str] = set()
    place = 0
    for run in _RUN.finditer(skeleton):
        count = len(re.findall("[\0\1]", run[0]))
        before = skeleton[max(0, run.start() - 80) : run.start()]
        is_a_clause = _OPENS.search(before) and _CLOSES.match(skeleton, run.end())
        is_stated = is_a_clause or "\1" in run[0] or _SET_OFF.search(before) or _OPENS_A_NOUN.search(before)
        if is_stated and not _DENIED.search(before):
            mentioned.update(named[place : place + count])
        place += count
    return mentioned


def _with_placeholders(text: str, known: dict[Words, str], spelling: Spelling) -> tuple[str, list[str]]:
    """The text with a placeholder for each label, and those labels. They are whole words, and the longest wins."""
    text = re.sub("[\0\1]", " ", text)
    tokens = _tokens(text, spelling)
    values = [_value(token, spelling) for token in tokens]
    lengths = sorted({*map(len, known)} - {0}, reverse=True)
    skeleton = ""
    named = []
    place = 0
    end = 0
    while place < len(tokens):
        length = next((x for x in lengths if place + x <= len(values) and tuple(values[place : place + x]) in known), 0)
        if length:
            start = tokens[place].start()
            stop = tokens[place + length - 1].end()
            named.append(known[tuple(values[place : place + length])])
            skeleton += text[end:start] + ("\1" if "_" in text[start:stop] else "\0")
            end = stop + (named[-1][-1] == "?" == text[stop : stop + 1])
        place += length or 1
    return skeleton + text[end:], named


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    named = stated(response, tuple(gold["labels"]))
    label = named.pop() if len(named) == 1 else None
    return Verdict(float(label == gold["answer"]), answered=label is not None, label=label)
