"""Quantised models: loading one to train an adapter on, and turning one back into plain weights."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from arena_ray.errors import InputError, cause
from arena_ray.models.layout import model_class
from arena_ray.store.cache import local_cache
from arena_ray.store.keys import key_of

READ = ("bitsandbytes", "mxfp4")


def loading_in_nf4(device: torch.device) -> dict[str, Any]:
    """The options of `from_pretrained` for QLoRA: NF4, with its scales quantised as well."""
    from transformers import BitsAndBytesConfig

    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    return {"quantization_config": config, "device_map": {"": device}}


def is_quantised(model: Any) -> bool:
    return bool(getattr(model, "is_loaded_in_4bit", False))


def compute_in(model: Any, dtype: torch.dtype) -> None:
    for module in model.modules():
        if hasattr(module, "compute_dtype"):
            module.compute_dtype = dtype
            module.support_avx512bf16_for_cpu = False  # that kernel repacks the weights, and then has no gradient


def dequantised(folder: Path, config: dict[str, Any], digest: str) -> Path:
    """A folder with the values that a quantised model computes with. `config` is the model's, less its quantisation."""
    copy = local_cache("dequantised") / key_of(digest, config)
    with FileLock(f"{copy}.lock"):
        if not copy.exists():
            draft = copy.with_suffix(".part")
            shutil.rmtree(draft, ignore_errors=True)
            _load_plain(folder).save_pretrained(draft, save_original_format=False)
            (draft / "config.json").write_text(json.dumps(config, indent=2))
            draft.rename(copy)
    return copy


def _load_plain(folder: Path) -> Any:
    from transformers import AutoConfig, Mxfp4Config

    config = AutoConfig.from_pretrained(folder)
    if config.quantization_config["quant_method"] == "bitsandbytes" and find_spec("bitsandbytes") is None:
        raise InputError(f"{folder} is quantised by bitsandbytes, which is not installed: pip install '.[qlora]'")
    try:
        if config.quantization_config["quant_method"] == "mxfp4":
            return model_class(config).from_pretrained(folder, quantization_config=Mxfp4Config(dequantize=True))
        return model_class(config).from_pretrained(folder, device_map={"": "cpu"}).dequantize()
    except (ImportError, ValueError, RuntimeError) as error:
        raise InputError(
            f"cannot dequantise {folder}: {cause(error)}; give the 16-bit model that it was made from as --base"
        ) from error
