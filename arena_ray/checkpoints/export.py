"""One point of a checkpoint, as a model or an adapter that needs nothing of ours to load."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

import torch

from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.checkpoints.prompting import save_as_scored
from arena_ray.checkpoints.stock_adapter import stock_adapter
from arena_ray.errors import InputError, unknown
from arena_ray.models.chat import Chat
from arena_ray.models.weights import checked, save_config, save_model
from arena_ray.store.writing import naming
from arena_ray.updates.variants import Variant

DTYPES = ("float32", "bfloat16", "float16")


def require_exportable(out: Path, dtype: str | None) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder; nothing was written")
    if dtype not in (None, *DTYPES):
        raise unknown("dtype", dtype, DTYPES)


@contextmanager
def drafted(out: Path) -> Iterator[Path]:
    """A folder to fill, so that `out` is written whole or not at all."""
    draft = out.resolve().with_name(f".{uuid4().hex}")
    try:
        with naming(out):
            draft.mkdir(parents=True)
            yield draft
            draft.rename(out)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_adapter(checkpoint: Checkpoint, variant: Variant, chat: Chat, folder: Path) -> None:
    base = checkpoint.base_weights()
    stock_adapter(variant.apply(checkpoint.updates(), base), base).save(checkpoint.base, folder)
    save_as_scored(chat, folder)


def write_model(checkpoint: Checkpoint, variant: Variant, chat: Chat, dtype: str | None, folder: Path) -> float:
    """Returns the noise of rounding to the dtype, as a share of the update. By default that is the base's."""
    base, merge = checkpoint.base_weights(), checkpoint.merge(variant, getattr(torch, dtype) if dtype else None)
    save_model(base.on_disk(checked(merge, base.shapes)), folder)
    a_matrix = base[max(filter(base.is_needed, base), key=lambda name: len(base.shapes[name]) == 2)]
    dtype = dtype or str(a_matrix.dtype).removeprefix("torch.")
    save_config(checkpoint.base, dtype, checkpoint.is_tied(), folder, base.vocabulary)
    save_as_scored(chat, folder)
    return merge.rounding_error
