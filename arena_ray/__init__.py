"""Which method, setting and amount of an update gains the most on a task and forgets the least.

The names in `__all__` are the public API. Every module is internal.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from arena_ray.errors import ArenaError, InputError

if TYPE_CHECKING:
    from arena_ray.api import (
        apply_variant,
        check,
        compare,
        export,
        load_results,
        plan,
        predict,
        read_updates,
        rewind,
        run_sweep,
        score,
    )
    from arena_ray.methods import Method

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

__all__ = [
    "ArenaError",
    "InputError",
    "Method",
    "apply_variant",
    "check",
    "compare",
    "export",
    "load_results",
    "plan",
    "predict",
    "read_updates",
    "rewind",
    "run_sweep",
    "score",
]


def __getattr__(name: str) -> Any:
    """The rest is imported on first use, so that the command line starts without torch."""
    if name not in __all__:
        raise AttributeError(f"module 'arena_ray' has no attribute '{name}'")
    return getattr(import_module("arena_ray.methods" if name == "Method" else "arena_ray.api"), name)
