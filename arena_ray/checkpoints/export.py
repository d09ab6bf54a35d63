"""One point of a checkpoint, as a model or an adapter that needs nothing of ours to load."""

import json
import shutil
from pathlib import Path
from uuid import uuid4

import torch

from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.checkpoints.saving import checked, save_adapter, save_chat, save_config
from arena_ray.checkpoints.stock_adapter import stock_adapter
from arena_ray.errors import InputError, unknown
from arena_ray.models.chat import PLAIN
from arena_ray.models.weights import SHARD_BYTES, save_model
from arena_ray.updates.variants import Variant

DTYPES = ("float32", "bfloat16", "float16")


def require_exportable(out: Path, dtype: str | None) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder; nothing was written")
    if dtype not in (None, *DTYPES):
        raise unknown("dtype", dtype, DTYPES)


def export(
    checkpoint: Checkpoint,
    variant: Variant,
    out: Path,
    dtype: str | None = None,
    adapter: bool = False,
    shard_bytes: int = SHARD_BYTES,
) -> float:
    """Write `out` whole or not at all. Returns the noise of rounding to the dtype, as a share of the update."""
    require_exportable(out, dtype)
    suited = checkpoint.accept(variant)
    base, noise = checkpoint.base_weights(), 0.0
    draft = out.resolve().with_name(f".{uuid4().hex}")
    draft.mkdir(parents=True)
    try:
        if adapter:
            save_adapter(stock_adapter(suited.apply(checkpoint.updates(), base), base), checkpoint.base, draft)
        else:
            merge = checkpoint.merge(suited, getattr(torch, dtype) if dtype else None)
            save_model(checked(merge, base.shapes), draft, shard_bytes)
            dtype = dtype or str(base[max(base, key=lambda name: len(base.shapes[name]))].dtype).removeprefix("torch.")
            save_config(checkpoint.base, dtype, checkpoint.is_tied(), draft)
            noise = merge.rounding_error
        save_chat(checkpoint.chat(), draft)
        (draft / "README.md").write_text(_card(checkpoint, suited, noise), encoding="utf-8")
        draft.rename(out)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return noise


def _card(checkpoint: Checkpoint, variant: Variant, noise: float) -> str:
    base, chat = checkpoint.base, checkpoint.chat()
    facts = {
        "base": base.name,
        "method": {"name": checkpoint.method_name, **checkpoint.method.content()},
        "variant": {"name": variant.name, **variant.content()},
        "template": "Question: ...\nAnswer:" if chat.template == PLAIN else "the tokenizer's",
        "system_prompt": chat.system,
        "template_arguments": chat.arguments,
        "rounding_noise_over_update": round(noise, 4),
    }
    origin = f"base_model: {json.dumps(base.location)}\n" if base.commit else ""
    return (
        f"---\n{origin}tags: [arena-ray]\n---\n\n# A rewound fine-tune\n\n"
        "The base below with part of a fine-tune's update, exported by arena-ray. The base's licence applies.\n\n"
        f"```json\n{json.dumps(facts, indent=2)}\n```\n"
    )
