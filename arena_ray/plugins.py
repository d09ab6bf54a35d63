"""Users' own functions and classes, named as `module:name`."""

import importlib
import inspect
import sys
from pathlib import Path
from typing import Any

from arena_ray.errors import InputError, cause

folders: list[str] = []
"""Where users' modules are looked for. Ray's workers are told of them too."""


def search_also(folder: Path) -> None:
    for known in (sys.path, folders):
        if str(folder) not in known:
            known.append(str(folder))


def resolve(reference: str) -> Any:
    module, _, name = reference.partition(":")
    search_also(Path.cwd())
    try:
        return getattr(importlib.import_module(module), name)
    except Exception as error:
        raise InputError(f"cannot import '{reference}': {cause(error)}") from error


def source_of(reference: str) -> str:
    """The text of the whole module, so that editing a function that it calls also counts as a change."""
    found = resolve(reference)
    return inspect.getsource(inspect.getmodule(found) or found)
