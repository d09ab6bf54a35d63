"""Files of tensors as a lazy mapping, and writing them a shard at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from arena_ray.errors import ArenaError, InputError
from arena_ray.models.layout import ModelLayout, overridden, with_overrides
from arena_ray.models.naming import Fusion, naming_of
from arena_ray.models.pinning import pinned_block
from arena_ray.models.source import INDEX, Source, model_files, read_json, write_json

SHARD_BYTES = 2**31
BUCKET_BYTES = 2**29
"""A whole model travels to an engine in pieces of this size."""
SMALL_FILE_BYTES = 2**26
ALIGNMENT = 64
COMPUTED = ("inv_freq", ".attn.bias", ".attention.bias", ".masked_bias")
"""Buffers that older checkpoints hold, and that a model now computes."""


class TensorFiles(Mapping[str, Tensor]):
    """A tensor is mapped from disk when it is asked for, and unmapped when it is dropped.

    A small file stays open, since opening it for each tensor would take longer than reading it.
    """

    def __init__(self, files: Iterable[Path]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._readers: dict[str, Callable[[str], Tensor]] = {}
        self._has_tried_pinning = False
        for path in files:
            if path.suffix == ".bin":
                tensors = _unpickled(path)
                self._readers |= dict.fromkeys(tensors, tensors.__getitem__)
                self.shapes |= {name: tuple(tensor.shape) for name, tensor in tensors.items()}
                continue
            try:
                file = safe_open(path, "pt")
                is_small = path.stat().st_size <= SMALL_FILE_BYTES
                self._readers |= dict.fromkeys(file.keys(), partial(_copy, file) if is_small else partial(_map, path))
                self.shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
            except (OSError, SafetensorError) as error:
                raise InputError(f"cannot read {path}: {error}") from error

    def pin(self) -> None:
        """Copies them into page-locked memory. It is one block, as torch rounds each up to a power of two."""
        if self._has_tried_pinning:
            return
        self._has_tried_pinning = True
        sizes = {name: ALIGNMENT * math.ceil(tensor.nbytes / ALIGNMENT) for name, tensor in self.items()}
        block = pinned_block(sum(sizes.values()))
        if block is None:
            return
        pinned = {}
        for (name, tensor), room in zip(self.items(), block.split(list(sizes.values())), strict=True):
            pinned[name] = room[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        self._readers = dict.fromkeys(pinned, pinned.__getitem__)

    def __getitem__(self, name: str) -> Tensor:
        return self._readers[name](name)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


def _map(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)


def _copy(file: Any, name: str) -> Tensor:
    """An open file's tensors share its memory, and their reader may change them."""
    return file.get_tensor(name).clone()


def _unpickled(path: Path) -> dict[str, Tensor]:
    """No code in the file is run."""
    try:
        tensors = torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))
    except (OSError, EOFError, RuntimeError, UnpicklingError) as error:
        raise InputError(f"{path} is damaged, or holds more than tensors: save it again as safetensors") from error
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise InputError(f"{path} holds more than tensors by name: save it again as safetensors")
    return {name: tensor.detach() for name, tensor in tensors.items()}


class Weights(Mapping[str, Tensor]):
    """A whole model's tensors, named and fused as in a loaded model, with every linear weight as [out, in].

    A tied head can be looked up, though it is not listed. So can a tensor on disk that is fused into another.
    """

    def __init__(self, files: TensorFiles, layout: ModelLayout, declares_tying: bool | None = None) -> None:
        self.files = files
        self.layout = layout
        self.naming = naming_of(layout)
        self.head, self.embedding = f"{layout.head}.weight", f"{layout.embedding}.weight"
        self.vocabulary: int | None = None
        """Its number of tokens, where that is not its files'."""
        self.new_rows: dict[str, tuple[Tensor, Tensor]] = {}
        """For the embedding and the head: the tokens that a checkpoint added, and their rows."""
        self.before_training: Weights | None = None
        """With those rows as they were before an adapter's own terms were added to them."""
        self._sources: dict[str, str | Fusion] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        fused = {name: fusion for fusion in self.naming.fusions(files) for name in fusion.sources}
        for stored, shape in files.shapes.items():
            name = stored if stored in fused else self.naming.renamed(stored)
            self.shapes[name] = shape[::-1] if name in layout.transposed else shape
            if stored not in fused:
                self._sources[name] = stored
        for fusion in dict.fromkeys(fused.values()):
            shapes = fusion.shapes(files.shapes)
            self.shapes |= shapes
            self._sources |= dict.fromkeys(shapes, fusion)
        self.fusions = {name: fusion for name, fusion in fused.items() if name not in self._sources}
        """By each tensor that only the files have, what it is fused by."""
        if self.embedding not in self:
            self.tied = False
        elif self.head in self:
            declared = layout.config.get("tie_word_embeddings") if declares_tying is None else declares_tying
            self.tied = bool(declared) and self[self.head].equal(self[self.embedding])
        else:
            self.tied = layout.may_tie
        if self.tied:
            self.shapes[self.head] = self.shapes[self.embedding]
            self._sources.pop(self.head, None)

    @classmethod
    def of_model(cls, folder: Path, like: ModelLayout | None = None) -> "Weights":
        """With `like`, a tuned model's tensors get the names that they have in its base."""
        config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
        files = TensorFiles(file for file in model_files(folder) if file.suffix != ".json")
        return cls(files, like or ModelLayout.of_config(config), bool(config.get("tie_word_embeddings")))

    def with_tokens(self, vocabulary: int, new_rows: dict[str, tuple[Tensor, Tensor]]) -> "Weights":
        """The same model with a checkpoint's vocabulary."""
        resized = copy(self)
        resized.vocabulary, resized.new_rows = vocabulary, new_rows
        resized.shapes = self.shapes | {x: (vocabulary, self.shapes[x][1]) for x in (self.embedding, self.head)}
        return resized

    def pin_for(self, device: torch.device) -> None:
        """Keeps the files' tensors in page-locked memory from now on, if they go to a GPU and the host has the room."""
        if device.type == "cuda":
            self.files.pin()

    def __getitem__(self, name: str) -> Tensor:
        if name in self.fusions:
            return self.files[name]
        source = self._sources[self.embedding if name == self.head and self.tied else name]
        tensor = source.to_model(self.files)[name] if isinstance(source, Fusion) else self.files[source]
        if self.vocabulary and name in (self.embedding, self.head):
            tensor = torch.nn.functional.pad(tensor, (0, 0, 0, self.vocabulary - len(tensor)))
        if name in self.new_rows:
            tokens, rows = self.new_rows[name]
            return tensor.index_copy(0, tokens, rows.to(tensor.dtype))
        return tensor.T.contiguous() if name in self.layout.transposed else tensor

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)

    def is_needed(self, name: str) -> bool:
        """Whether the language model reads it. Files also hold parts for vision, and some that transformers ignores."""
        return self.layout.skeleton is None or (self.layout.is_language(name) and name in self.naming.known)

    def completed(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Some tensors, and then its own in place of all others."""
        seen = set()
        for name, tensor in tensors:
            seen.add(name)
            yield name, tensor
        yield from ((name, self[name]) for name in self if name not in seen)

    def on_disk(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Tensors like its own, as its files have them. That is how an export holds them and how vLLM takes them."""
        waiting: dict[Fusion, dict[str, Tensor]] = {}
        for name, tensor in tensors:
            source = self._sources.get(name) or self.naming.stored(name)
            if isinstance(source, str):
                yield source, tensor.T.contiguous() if name in self.layout.transposed else tensor
                continue
            waiting.setdefault(source, {})[name] = tensor
            if len(waiting[source]) == len(source.shapes(self.files.shapes)):
                parts = source.to_disk(waiting.pop(source), self.files.shapes)
                yield from ((stored, part.clone()) for stored, part in parts.items())


def checked(tensors: Iterable[tuple[str, Tensor]], shapes: dict[str, tuple[int, ...]]) -> Iterator[tuple[str, Tensor]]:
    """Pass tensors on, failing on one that was never gathered or is not finite."""
    for name, tensor in tensors:
        is_finite = name.endswith(COMPUTED) or tensor.isfinite().all()
        if tuple(tensor.shape) != shapes.get(name, tuple(tensor.shape)) or not is_finite:
            raise ArenaError(f"{name} is incomplete or not finite, so it was not saved")
        yield name, tensor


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
    """The library would leave the file readable by its owner alone, whatever the umask."""
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file({name: x.detach().cpu().contiguous() for name, x in tensors.items()}, path, metadata={"format": "pt"})
    except SafetensorError as error:  # which is how it tells of a full disk
        raise OSError(str(error)) from error
    path.chmod(mode)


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
        write_json(index, folder / INDEX)


def save_config(base: Source, dtype: str, tied: bool, folder: Path, vocabulary: int | None = None) -> None:
    def retyped(config: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in config.items() if key not in ("torch_dtype", "transformers_weights")}
        parts = {key: retyped(x) for key, x in kept.items() if isinstance(x, dict) and "model_type" in x}
        return kept | parts | {"dtype": dtype}

    config = retyped(base.config())
    write_json(with_overrides(config, overridden(config, tied, vocabulary)), folder / "config.json")
