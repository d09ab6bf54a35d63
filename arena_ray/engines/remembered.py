"""A base's replies to the built-in prompts. Every sweep asks for the same ones, so this machine keeps them."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from arena_ray.hardware import this_machine
from arena_ray.store.cache import local_cache
from arena_ray.store.keys import key_of
from arena_ray.versions import versions

Reply = tuple[Sequence[int], Sequence[float]]
"""Tokens, and their log-probabilities."""


@cache
def _platform() -> str:
    """Other libraries or another card may round otherwise, and a tuned model must meet a base that ran as it does."""
    card = this_machine().card
    return key_of(versions(), card and card.name)


def _path(asked: object) -> Path:
    return local_cache("replies", _platform()) / f"{key_of(asked)}.json"


def recall(asked: object) -> Reply | None:
    """`asked` is plain data that decides the reply. Returns None if that is absent or torn."""
    try:
        tokens, logprobs = json.loads(_path(asked).read_bytes())
    except (OSError, ValueError):
        return None
    return tokens, logprobs


def remember(asked: object, reply: Reply) -> None:
    """A cache that is full or read-only costs time, and stops nothing."""
    with suppress(OSError):
        _path(asked).write_text(json.dumps(reply))
