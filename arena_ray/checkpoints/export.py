"""One point of a checkpoint, as a model or an adapter that needs nothing of ours to load."""

import re
from pathlib import Path
from typing import Any

import torch

from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.checkpoints.prompting import save_as_scored
from arena_ray.checkpoints.stock_adapter import stock_adapter
from arena_ray.errors import unknown
from arena_ray.models.chat import Chat
from arena_ray.models.source import read_json, write_json
from arena_ray.models.weights import checked, save_config, save_model
from arena_ray.updates.variants import Variant

DTYPES = ("float32", "bfloat16", "float16")
_PATH_KEY = re.compile(r"(path|file|dir)$")


def require_dtype(dtype: str | None) -> None:
    if dtype not in (None, *DTYPES):
        raise unknown("dtype", dtype, DTYPES)


def write_adapter(checkpoint: Checkpoint, variant: Variant, chat: Chat, folder: Path) -> None:
    base = checkpoint.base_weights()
    stock_adapter(variant.apply(checkpoint.updates(), base), base).save(checkpoint.base, folder)
    save_as_scored(chat, folder)


def write_model(checkpoint: Checkpoint, variant: Variant, chat: Chat, dtype: str | None, folder: Path) -> float:
    """Returns the noise of rounding to the dtype, as a share of the update. By default that is the base's."""
    base = checkpoint.base_weights()
    merge = checkpoint.merge(variant, getattr(torch, dtype) if dtype else None)
    save_model(base.on_disk(checked(merge, base.shapes)), folder)
    a_matrix = base[max(filter(base.is_needed, base), key=lambda name: len(base.shapes[name]) == 2)]
    dtype = dtype or str(a_matrix.dtype).removeprefix("torch.")
    save_config(checkpoint.base, dtype, checkpoint.is_tied(), folder, base.vocabulary)
    save_as_scored(chat, folder)
    return merge.rounding_error


def remove_local_paths(folder: Path) -> None:
    """Libraries note in their configs the folders that they loaded from. An export keeps only those folders' names."""

    def scrubbed(config: dict[str, Any]) -> dict[str, Any]:
        inner = {key: scrubbed(value) for key, value in config.items() if isinstance(value, dict)}
        paths = {key: value for key, value in config.items() if isinstance(value, str) and _PATH_KEY.search(key)}
        return config | inner | {key: Path(value).name for key, value in paths.items() if _is_local(value)}

    for path in folder.glob("*config.json"):
        config = read_json(path)
        if scrubbed(config) != config:
            write_json(scrubbed(config), path)


def _is_local(name: str) -> bool:
    return Path(name).is_absolute() or "://" in name
