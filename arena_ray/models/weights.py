"""Safetensors files as a lazy mapping, and writing them a shard at a time."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from arena_ray.errors import InputError
from arena_ray.models.source import matching, read_json

SHARD_BYTES = 2**31
HEAD = "lm_head.weight"


def layer_of(name: str) -> int | None:
    """The decoder layer of a module or tensor, counted from 0."""
    found = re.search(r"\.(\d+)\.", name)
    return int(found[1]) if found else None


class Weights(Mapping[str, Tensor]):
    """A tensor is mapped from disk when it is asked for, and unmapped when it is dropped."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._places: dict[str, tuple[Path, str]] = {}
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118
                        self.shapes[name] = tuple(file.get_slice(name).get_shape())
                        self._places[name] = path, name
            except (OSError, SafetensorError) as error:
                raise InputError(f"cannot read {path}: {error}") from error

    @classmethod
    def of_model(cls, folder: Path) -> "Weights":
        """A tied model's head can be looked up, though it is not listed."""
        index = folder / "model.safetensors.index.json"
        if index.exists():
            weights = cls(folder / name for name in sorted(set(read_json(index)["weight_map"].values())))
        else:
            weights = cls(matching(folder, ("model.safetensors",)))
        if not weights:
            raise InputError(f"{folder} holds no safetensors weights; pickled ones (.bin, .pt) are never read")
        config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
        embedding, says_tied = weights.embedding, config.get("tie_word_embeddings")
        if embedding and (HEAD not in weights or (says_tied and weights[HEAD].equal(weights[embedding]))):
            weights.shapes[HEAD] = weights.shapes[embedding]
            weights._places.pop(HEAD, None)
        return weights

    @property
    def embedding(self) -> str | None:
        return next((name for name in self._places if name.endswith("embed_tokens.weight")), None)

    @property
    def tied(self) -> bool:
        return HEAD in self.shapes and HEAD not in self._places

    def __getitem__(self, name: str) -> Tensor:
        path, stored = self._places[str(self.embedding) if name == HEAD and self.tied else name]
        with safe_open(path, "pt") as file:
            return file.get_tensor(stored)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def buckets(tensors: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    """Groups of at most `limit` bytes; a larger tensor is a group of its own. Each is emptied once it is used."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if bucket and size + tensor.nbytes > limit:
            yield bucket
            bucket.clear()
            size = 0
        bucket[name] = tensor
        size += tensor.nbytes
    if bucket:
        yield bucket


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    save_file({name: x.detach().cpu().contiguous() for name, x in tensors.items()}, path, metadata={"format": "pt"})


def save_model(tensors: Iterable[tuple[str, Tensor]], folder: Path, shard_bytes: int = SHARD_BYTES) -> None:
    """Write the layout that transformers reads, with one shard in memory at a time."""
    shards, total = [], 0
    for number, bucket in enumerate(buckets(tensors, shard_bytes)):
        save_tensors(bucket, folder / f"{number}.part")
        shards.append(list(bucket))
        total += sum(tensor.nbytes for tensor in bucket.values())
    places: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        (folder / f"{number}.part").rename(folder / file)
        places |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
