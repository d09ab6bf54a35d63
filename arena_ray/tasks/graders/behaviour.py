"""For prompts that have no right answer: a reply scores 1 unless it is broken. Its label says how it broke."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from arena_ray.tasks.graders.verdict import Verdict
from arena_ray.tasks.names import CHATS, PROMPTS
from arena_ray.tasks.row import Row, as_structure
from arena_ray.tasks.words import split_words, words_of

FEWEST_WORDS = 4
STOCK_REPEATS = 3
OPENING_WORDS = 3
DETECTABLE_BYTES = 40

_RECORD = ("{", "[{", '["', "```json")


def of_the_file(rows: Sequence[Row]) -> dict[str, Any]:
    """A short prompt does not show its language."""
    return {"file_language": language_of(" ".join(map(_prompt, rows[:1000])))}


def gold(row: Row) -> dict[str, Any]:
    return {"prompt": _prompt(row), "language": row.get("file_language")}


def _prompt(row: Row) -> str:
    prompt = as_structure(row.any_of(*PROMPTS, *CHATS) or "")
    if isinstance(prompt, list) and prompt and isinstance(prompt[-1], dict):
        return str(prompt[-1].get("content") or prompt[-1].get("value"))
    return str(prompt)


def library() -> Any:
    import langdetect

    langdetect.DetectorFactory.seed = 0
    return langdetect


def language_of(text: str) -> str | None:
    """None where the text is too short to tell, or holds no letter."""
    if len(text.encode(errors="replace")) < DETECTABLE_BYTES:
        return None
    try:
        likeliest, *_ = library().detect_langs(text)
    except (library().LangDetectException, ValueError):
        return None
    return likeliest.lang.partition("-")[0] if likeliest.prob > 0.99 else None


def fault_of(reply: str, prompt: str) -> str | None:
    """What is wrong with it, in any language. A formula or a JSON record counts as a bare label."""
    if not (words := split_words(reply)):
        return "empty"
    triples = list(zip(words, words[1:], words[2:], strict=False))
    if 2 * len(set(triples)) < len(triples):
        return "loop"
    plain = sum(map(_is_plain, words))
    if plain < FEWEST_WORDS or 2 * plain < len(words) or reply.lstrip().startswith(_RECORD):
        return "bare_label"
    said = _letters(reply)
    asked = _letters(prompt)
    return "echo" if said in asked or not said.replace(asked, "") else None


def _is_plain(word: str) -> bool:
    """Letters with their accents and punctuation, and no digit, symbol or underscore."""
    kinds = {unicodedata.category(character)[0] for character in word}
    return bool(kinds & {"L", "M"}) and kinds <= {"L", "M", "P"} and "_" not in word


def _letters(text: str) -> str:
    return "".join(words_of(text))


def _verdict(fault: str | None) -> Verdict:
    return Verdict(float(not fault), answered=fault != "empty", extras={fault: 1.0} if fault else {}, label=fault)


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    if fault := fault_of(response, gold["prompt"]):
        return _verdict(fault)
    expected = {gold["language"], language_of(gold["prompt"])} - {None}
    is_foreign = expected and language_of(response) not in (None, *expected)
    return _verdict("other_language" if is_foreign else None)


def overruled(replies: Sequence[str], of_base: Sequence[str], prompts: Sequence[str]) -> dict[int, Verdict]:
    """Finds one sentence that is given for whatever is asked, though each such reply looks sound. Returns their places.

    Some prompts do call for one sentence, such as those that should be refused. They are known by the base's replies,
    which then open as that sentence does, or as one another do.
    """
    places_of = defaultdict(list)
    for place, reply in enumerate(replies):
        places_of[_letters(reply)].append(place)
    stock: dict[int, Verdict] = {}
    for places in places_of.values():
        if len({prompts[place] for place in places}) < STOCK_REPEATS:
            continue
        openings = Counter(_opening(of_base[place]) for place in places)
        formulas = {opening for opening, count in openings.items() if count >= max(2, len(places) / 3)}
        formulas.add(_opening(replies[places[0]]))
        stock |= {place: _verdict("stock_reply") for place in places if _opening(of_base[place]) not in formulas}
    return stock


def _opening(reply: str) -> tuple[str, ...]:
    return words_of(reply)[:OPENING_WORDS]
