"""A trainer's output folder: the checkpoints in it, and the files beside a checkpoint's weights."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from arena_ray.methods.adapter import ADAPTER_CONFIG

VERLS_ADAPTER = "lora_adapter"
"""verl saves the base's own weights as a model, with what was trained in this folder inside it."""
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".npz")
_OF_TRAINING = r"optim|scheduler|scaler|rng_state|training_args|random_states|^global_step|^checkpoint-\d+/|^ref/|^\."
_COPIES = r"^(adapter_model|pytorch_model|model|consolidated)[-.\w]*$|^original/"
"""The same weights in another format, of which loaders take one."""


def is_checkpoint(folder: Path) -> bool:
    return any((folder / name).exists() for name in (ADAPTER_CONFIG, "config.json", "arena.json"))


def saved_steps(folder: Path) -> dict[int, Path]:
    """In the order of training."""
    matches = {path: re.fullmatch(r"checkpoint-(\d+)", path.name) for path in folder.glob("checkpoint-*")}
    return dict(sorted((int(match[1]), path) for path, match in matches.items() if match and is_checkpoint(path)))


def unread_weights(folder: Path, files: Iterable[Path], read: Collection[Path]) -> list[str]:
    """Files of tensors that are neither read, nor the trainer's state, nor a copy of those that are read."""
    is_adapter = any(path.name.startswith("adapter_model") for path in read)
    names = (str(x.relative_to(folder)) for x in files if x.suffix in _WEIGHTS and x not in read)
    unread = (name for name in names if not re.search(_OF_TRAINING, name))
    return sorted(x for x in unread if not (re.search(_COPIES, x) and x.startswith("adapter_model") == is_adapter))
