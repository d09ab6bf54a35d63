"""Texts that ask one of some questions."""

import re
from collections.abc import Iterable

from ahocorasick_rs import AhoCorasick, Implementation

from arena_ray.tasks.words import words_of

TELLING_LENGTH = 8
"""In words. A shorter question can lie in any text by chance."""
_OPERATOR = re.compile(r"[-+*/^<>\u00d7\u00f7](?= ?\d)")


def _spaced(text: str) -> str:
    """3 + 4 is not 3 - 4."""
    return f" {' '.join(words_of(_OPERATOR.sub(lambda sign: f' sign{ord(sign[0])} ', text)))} "


def asking(questions: Iterable[str], texts: Iterable[str]) -> set[int]:
    """The places of the texts that are one of the questions, or hold a long one. A paraphrase is not found."""
    patterns = {x if x.count(" ") > TELLING_LENGTH else f"^{x}$" for x in map(_spaced, questions)}
    finder = AhoCorasick(patterns, implementation=Implementation.NoncontiguousNFA)  # a DFA can take quadratic time
    return {place for place, text in enumerate(texts) if finder.find_matches_as_indexes(f"^{_spaced(text)}$")}
