"""The output folder of a transformers `Trainer`, which holds a `checkpoint-N` for each step that was saved."""

import re
from pathlib import Path

from arena_ray.methods.adapter import ADAPTER_CONFIG


def is_checkpoint(folder: Path) -> bool:
    return any((folder / name).exists() for name in (ADAPTER_CONFIG, "config.json", "arena.json"))


def saved_steps(folder: Path) -> dict[int, Path]:
    """In the order of training."""
    found = {path: re.fullmatch(r"checkpoint-(\d+)", path.name) for path in folder.glob("checkpoint-*")}
    return dict(sorted((int(match[1]), path) for path, match in found.items() if match and is_checkpoint(path)))
