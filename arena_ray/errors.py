"""The one family of exceptions whose message is meant for the user."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


class ArenaError(Exception):
    """Work failed. The command exits with 1."""


class InputError(ArenaError):
    """What the user gave cannot be used. The command exits with 2."""


IN_OTHER_TOOLS = {
    "learning_rate": "lr",
    "r": "rank",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "per_device_train_batch_size": "batch_size",
    "lora_dropout": "dropout",
    "max_new_tokens": "max_tokens",
}
MOST_LISTED = 60


def unknown(what: str, given: object, choices: Iterable[str]) -> InputError:
    """The error for a name that is not among the choices, pointing at the one that was likely meant."""
    choices = sorted(choices)
    name = str(given).lower()
    meant = [IN_OTHER_TOOLS[name]] if IN_OTHER_TOOLS.get(name) in choices else get_close_matches(name, choices, 1, 0.65)
    hint = f"did you mean '{meant[0]}'?" if meant else f"the choices are {', '.join(choices[:MOST_LISTED])}"
    if name == "qlora" and "lora" in choices:
        hint = "QLoRA is the method lora with train.quantize: nf4"
    if not meant and len(choices) > MOST_LISTED:
        hint += ", and more"
    return InputError(f"{what} '{given}' is unknown; {hint}")


def printable(text: object) -> str:
    """For a terminal. What would move its cursor, colour it or reorder its text is spelt out, as in `\\x1b`."""
    controls = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(controls, lambda found: found[0].encode("unicode_escape").decode(), str(text))


def cause(error: BaseException) -> str:
    """One line that says what went wrong."""
    lines = str(error).strip().splitlines() or [""]
    return lines[0] if isinstance(error, ArenaError) else f"{type(error).__name__}: {lines[0]}"
