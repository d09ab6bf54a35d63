"""Writing a checkpoint: a stock peft folder or a stock model folder, with a manifest beside it."""

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from arena_ray.checkpoints.checkpoint import ADAPTER_CONFIG, ADAPTER_TENSORS
from arena_ray.errors import ArenaError
from arena_ray.methods.adapter import Adapter
from arena_ray.models.chat import PLAIN, Chat
from arena_ray.models.source import TOKENIZER_FILES, Source, matching
from arena_ray.models.weights import save_tensors


def write_json(document: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n")


def checked(tensors: Iterable[tuple[str, Tensor]], shapes: dict[str, tuple[int, ...]]) -> Iterator[tuple[str, Tensor]]:
    """Pass tensors on, failing on one that was never gathered or is not finite."""
    for name, tensor in tensors:
        if tuple(tensor.shape) != shapes.get(name, tuple(tensor.shape)) or not tensor.isfinite().all():
            raise ArenaError(f"{name} is incomplete or not finite, so it was not saved")
        yield name, tensor


def save_adapter(adapter: Adapter, base: Source, folder: Path) -> None:
    save_tensors({name: x.clone() for name, x in checked(adapter.tensors.items(), {})}, folder / ADAPTER_TENSORS)
    if adapter.config:
        origin = {"base_model_name_or_path": base.location, "revision": base.commit, "inference_mode": True}
        write_json(adapter.config | origin, folder / ADAPTER_CONFIG)


def save_config(base: Source, dtype: str, tied: bool, folder: Path) -> None:
    config = {key: value for key, value in base.config().items() if key != "torch_dtype"}
    write_json(config | {"dtype": dtype, "tie_word_embeddings": tied}, folder / "config.json")


def save_chat(chat: Chat, folder: Path) -> None:
    """The tokenizer's files as they are, the template in use, and a generation config that names the stop tokens."""
    sources = matching(chat.model.folder(weights=False), ("generation_config.json",))
    for file in sources + matching(chat.tokenizer.folder(weights=False), TOKENIZER_FILES):
        shutil.copyfile(file, folder / file.name)
    if chat.template not in (None, PLAIN):
        (folder / "chat_template.jinja").write_text(str(chat.template), encoding="utf-8")
    if not (folder / "generation_config.json").exists():
        write_json({"eos_token_id": chat.declared_stops() or None}, folder / "generation_config.json")
