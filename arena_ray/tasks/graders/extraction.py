"""Finding a reply's answer, under whatever dress a model gave it."""

import re
import unicodedata

STATED = re.compile(
    r"(?i:(?<!incorrect )(?<!wrong )\b(?:answer|correct (?:option|choice))\b\W{0,4}(?:is\b|would be\b|should be\b|:))"
    r"|答案\W{0,2}[是为為:]|答え\W{0,2}[は:]"
)
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_TWINS = {"-": "\u2212\u2013", ".": "\u3002\u066b", ",": "\u066c", "[": "\u3010", "]": "\u3011"}
_TWINS |= {'"': "\u201c\u201d\u300c\u300d", "'": "\u2018\u2019"}
_SIGNS = {ord(sign): twin for twin, signs in _TWINS.items() for sign in signs}


def with_ascii_signs(text: str) -> str:
    """Other scripts' digits, minus signs and quotes, and full-width letters, as their ASCII twins."""

    def twin(character: str) -> str:
        if character.isdecimal():
            return str(int(character))
        return unicodedata.normalize("NFKC", character) if "\uff00" < character <= "\uff5e" else character

    return text if text.isascii() else "".join(map(twin, text)).translate(_SIGNS)


def own_turn(text: str) -> str:
    """A model that runs on into a question of its own has ended its reply there."""
    text = text.lstrip()
    ends = [place for mark in ("\nQuestion:", "\nQ:", "\n**Question:") if (place := text.find(mark)) > 0]
    return text[: min(ends, default=len(text))]


def last_box(text: str) -> str | None:
    """The content of the last `\\boxed{...}` that closes and is not empty."""
    end = len(text)
    for box in reversed(list(_BOX.finditer(text))):
        depth = 1
        for place in range(box.end(), end):
            depth += (text[place] == "{") - (text[place] == "}")
            if depth == 0:
                if content := text[box.end() : place].strip():
                    return content
                break
        end = box.start()
    return None


def last_tag(text: str) -> str | None:
    """The content of the last `<answer>...</answer>`."""
    tagged = re.findall(r"(?is)<(?:final_)?answer>([^<]*(?:<(?!/?(?:final_)?answer>)[^<]*)*)</(?:final_)?answer>", text)
    return tagged[-1].strip() or None if tagged else None


def marked_answer(text: str) -> str | None:
    """What the reply itself marks as its answer, by a tag or a box."""
    tagged = last_tag(text)
    return last_box(tagged or text) or tagged


def statements(text: str) -> list[str]:
    """What follows each "the answer is", the last first."""
    return [text[lead_in.end() : lead_in.end() + 500] for lead_in in STATED.finditer(text)][::-1]


def undressed(text: str) -> str:
    """Without the emphasis, quotes, LaTeX wrappers and full stop around it."""
    wrappers = (
        r"\\(?:text|textbf|mathrm|mathbf)\{(.*)\}|\\\((.*)\\\)|\\\[(.*)\\\]|```\w*\n(.*)```|\$(.*)\$|\"(.*)\"|'(.*)'"
    )
    while True:
        bare = text.strip(" \t\n:*_").removesuffix(".")
        if wrapped := re.fullmatch(f"{wrappers}|`([^`]*)`", bare, re.DOTALL):
            bare = wrapped[wrapped.lastindex or 0]
        if bare == text:
            return text
        text = bare


def names_another_option(rest: str) -> bool:
    """Whether what follows an option's letter hedges with a second one, as in "(A) or (B)", in any language."""
    joiner = r"[\s,/&\u3001]*(?:(?!not\b|as\b|is\b|in\b|of\b|than\b|since\b)[^\W\dA-Z]{1,5}\s*)?"
    return bool(re.match(rf"{joiner}(?:\([A-Za-z]\)|(?<!\w)[a-z]\)|(?![AI] [a-z])[A-Z](?![A-Za-z\d'-]))", rest))
