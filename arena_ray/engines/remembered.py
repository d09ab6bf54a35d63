"""A base's replies to the built-in prompts. Every sweep asks for the same ones, so this machine keeps them."""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from arena_ray.store.cache import local_cache
from arena_ray.store.keys import key_of
from arena_ray.versions import versions

Reply = tuple[Sequence[int], Sequence[float]]
"""Tokens, and their log-probabilities."""


@cache
def _libraries() -> str:
    return key_of(versions())


def _path(asked: object) -> Path:
    """Other libraries may round otherwise, and a tuned model must be compared with a base that ran as it does."""
    return local_cache("replies", _libraries()) / f"{key_of(asked)}.json"


def recall(asked: object) -> Reply | None:
    """`asked` is plain data that decides the reply. Returns None if that is absent or torn."""
    try:
        tokens, logprobs = json.loads(_path(asked).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return tokens, logprobs


def remember(asked: object, reply: Reply) -> None:
    _path(asked).write_text(json.dumps(reply))
