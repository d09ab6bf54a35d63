"""One point of a checkpoint, as a model or an adapter that needs nothing of ours to load."""

import json
import shutil
from pathlib import Path
from uuid import uuid4

import torch

from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.checkpoints.prompting import save_chat, stop_at_the_end_token
from arena_ray.checkpoints.stock_adapter import stock_adapter
from arena_ray.errors import InputError, unknown
from arena_ray.models.chat import PLAIN
from arena_ray.models.weights import checked, save_config, save_model
from arena_ray.store.writing import naming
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
) -> float:
    """Write `out` whole or not at all. Returns the noise of rounding to the dtype, as a share of the update."""
    require_exportable(out, dtype)
    suited = checkpoint.accept(variant)
    draft = out.resolve().with_name(f".{uuid4().hex}")
    try:
        with naming(out):
            draft.mkdir(parents=True)
            noise = (
                _write_adapter(checkpoint, suited, draft) if adapter else _write_model(checkpoint, suited, dtype, draft)
            )
            save_chat(checkpoint.chat(), draft)
            stop_at_the_end_token(checkpoint.chat(), draft)
            (draft / "README.md").write_text(_card(checkpoint, suited, noise), encoding="utf-8")
            draft.rename(out)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return noise


def _write_adapter(checkpoint: Checkpoint, variant: Variant, folder: Path) -> float:
    base = checkpoint.base_weights()
    stock_adapter(variant.apply(checkpoint.updates(), base), base).save(checkpoint.base, folder)
    return 0.0


def _write_model(checkpoint: Checkpoint, variant: Variant, dtype: str | None, folder: Path) -> float:
    base, merge = checkpoint.base_weights(), checkpoint.merge(variant, getattr(torch, dtype) if dtype else None)
    save_model(base.on_disk(checked(merge, base.shapes)), folder)
    a_matrix = base[max(filter(base.is_needed, base), key=lambda name: len(base.shapes[name]) == 2)]
    dtype = dtype or str(a_matrix.dtype).removeprefix("torch.")
    save_config(checkpoint.base, dtype, checkpoint.is_tied(), folder, base.vocabulary)
    return merge.rounding_error


def _card(checkpoint: Checkpoint, variant: Variant, noise: float) -> str:
    base, chat = checkpoint.base, checkpoint.chat()
    facts = {
        "base": base.name,
        "method": {"name": checkpoint.method_name, **checkpoint.settings},
        "variant": {"name": variant.name, **variant.content()},
        "template": "Question: ...\nAnswer:" if chat.template == PLAIN else "the tokenizer's",
        "system_prompt": chat.system,
        "template_arguments": chat.arguments,
        "rounding_noise_over_update": round(noise, 4),
    }
    origin = f"base_model: {json.dumps(base.location)}\n" if base.commit else ""
    return (
        f"---\n{origin}tags: [arena-ray]\n---\n\n# A fine-tune exported by arena-ray\n\n"
        "`variant` says how much of the fine-tune's update was applied to `base`. Only OFT has a choice of `path`.\n"
        "The base's licence applies.\n\n"
        f"```json\n{json.dumps(facts, indent=2)}\n```\n"
    )
