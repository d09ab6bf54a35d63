"""The grading rules of the PEFT-Arena release (Huang et al.), whose general benchmarks run on OpenCompass.

They are kept with their faults, since the paper's numbers come from them. Nothing is cut from a reply beforehand.
"""

import re
from difflib import SequenceMatcher
from string import ascii_uppercase
from typing import Any

from arena_ray.tasks.graders import ifeval, release_math
from arena_ray.tasks.graders.verdict import Verdict

_NOT_A_WORD = r"\W|[\u4e00-\u9fff]"


def choice(response: str, gold: dict[str, Any]) -> Verdict:
    """Boxes are not read, and every reply has an answer."""
    text, options = response.rpartition("## Final Response\n\n")[2], gold["options"]
    letters = ascii_uppercase[: min(14, len(options))]
    stated = re.findall(r"answer is\s*([A-N])", text)
    alone = re.findall(rf"(?:is |{_NOT_A_WORD}|^)(?!A )([{letters}])(?:{_NOT_A_WORD}|$)", text)
    letter = (stated or alone or [_by_its_text(text.lower(), options)])[-1]
    return Verdict(float(letter == gold["answer_idx"]))


def _by_its_text(text: str, options: dict[str, str]) -> str:
    """The option that occurs last, or else the last of those that are most like the reply."""
    places = {letter: text.rfind(option.lower()) for letter, option in options.items()}
    if max(places.values()) >= 0:
        return max(places, key=places.__getitem__)
    return max(reversed(options), key=lambda letter: SequenceMatcher(None, options[letter].lower(), text).ratio())


def nq(response: str, gold: dict[str, Any]) -> Verdict:
    """A gold answer that comes to nothing, such as `A+`, is in every reply."""
    line = response.strip().partition("\n")[0].lower()
    said = _first_clause(line.rpartition("answer is")[2])
    answers = [_first_clause(x).lower() for x in gold["answer"]]
    return Verdict(float(any(x in said for x in answers)), bool(line), {"exact_match": float(said in answers)})


def _first_clause(text: str) -> str:
    """Up to a point or a comma, without punctuation and articles."""
    words = re.sub(r"[^\w\s]", "", re.split(r"[\n.,]", text)[0])
    return " ".join(re.sub(r"(?i)\b(a|an|the)\b", "", words).split())


def bbh(response: str, gold: dict[str, Any]) -> Verdict:
    """It reads what lies between the first "answer is " and any second, or else the whole reply."""
    whole, *stated = response.split("answer is ")
    said = stated[0].strip() if stated else whole
    target = gold["target"]
    if re.fullmatch(r"\([A-Z]\)", target):
        letter = re.search(r"\(([A-Z])", said) or re.search(r"([A-Z])", said)
        return Verdict(float(letter is not None and letter[1] == target[1]), letter is not None)
    line = said.partition("\n")[0].strip().removesuffix(".").strip()
    bold = re.search(r"\*\*(.*?)\*\*", line)
    return Verdict(float((bold[1] if bold else line) == target), bool(stated))


RULES = {"math": release_math.grade, "choice": choice, "nq": nq, "bbh": bbh, "ifeval": ifeval.grade}
