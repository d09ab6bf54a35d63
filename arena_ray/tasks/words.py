"""Splitting text into words, in any script.

Python's own `\\w` leaves out combining marks, which are the vowels of Hindi, Thai and Tamil. It also takes a whole
sentence of Chinese for one word. So whatever compares users' text splits it here.
"""

import re

import regex

UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff\U00020000-\U0003ffff"
"""Thai, Lao, Burmese, Khmer, Japanese and Chinese put no spaces between words, so each character counts as a word."""

_LETTER = rf"[[\p{{L}}\p{{N}}_]--[{UNSPACED}]]"
_WORD = regex.compile(rf"(?V1)[{UNSPACED}]\p{{M}}*|{_LETTER}(?:{_LETTER}|\p{{M}})*")
_ASCII_WORD = re.compile(r"\w+")  # on ASCII it finds the same words, three times as fast
_SPACED_WORD = regex.compile(rf"[{UNSPACED}]\p{{M}}*|[^\s{UNSPACED}]+")
_UNSPACED_RUN = regex.compile(rf"[{UNSPACED}]+")
_SUBJECT = regex.compile(
    rf"(?V1)\p{{Han}}{{2}}|\p{{Katakana}}{{3,}}|\p{{Hangul}}{{2,}}|[[\p{{L}}\p{{M}}]--[{UNSPACED}]]{{5,}}"
)
_CHARACTERS_A_WORD = 2


def words_of(text: str) -> tuple[str, ...]:
    """Returns the words without case and punctuation. A text that has none is its own only word."""
    word = _ASCII_WORD if text.isascii() else _WORD
    return tuple(word.findall(text.casefold())) or (text,)


def split_words(text: str) -> list[str]:
    """Does for any script what `str.split` does for English: each word keeps its case and its punctuation."""
    return _SPACED_WORD.findall(text)


def count_words(text: str) -> float:
    """Estimates a text's length in words. In a script without spaces, a word has about two characters."""
    unspaced = sum(len(split_words(run)) for run in _UNSPACED_RUN.findall(text))
    return len(_UNSPACED_RUN.sub(" ", text).split()) + unspaced / _CHARACTERS_A_WORD


def subjects_of(text: str) -> list[str]:
    """Returns the words that may say what a text is about. In most languages, short words are mere grammar."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    return [word for word in _SUBJECT.findall(text.casefold()) if word not in ENGLISH_STOP_WORDS]
