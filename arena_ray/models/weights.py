"""Safetensors files as a lazy mapping, and writing them a shard at a time."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from arena_ray.errors import ArenaError, InputError
from arena_ray.models.layout import ModelLayout
from arena_ray.models.source import INDEX, Source, model_files, read_json, write_json

SHARD_BYTES = 2**31


class TensorFiles(Mapping[str, Tensor]):
    """A tensor is mapped from disk when it is asked for, and unmapped when it is dropped."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._places: dict[str, Path] = {}
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118
                        self.shapes[name] = tuple(file.get_slice(name).get_shape())
                        self._places[name] = path
            except (OSError, SafetensorError) as error:
                raise InputError(f"cannot read {path}: {error}") from error

    def __getitem__(self, name: str) -> Tensor:
        with safe_open(self._places[name], "pt") as file:
            return file.get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


class Weights(TensorFiles):
    """A whole model's tensors, with its layout. A tied head can be looked up, though it is not listed."""

    def __init__(self, files: Iterable[Path], layout: ModelLayout) -> None:
        super().__init__(files)
        self.layout, self.head = layout, f"{layout.head}.weight"
        self.embedding = next((name for name in self if name.endswith(f"{layout.embedding}.weight")), "")
        if not self.embedding:
            self.tied = False
        elif self.head in self:
            self.tied = bool(layout.config.get("tie_word_embeddings")) and self[self.head].equal(self[self.embedding])
        else:
            self.tied = layout.may_tie
        if self.tied:
            self.shapes[self.head] = self.shapes[self.embedding]
            self._places.pop(self.head, None)

    @classmethod
    def of_model(cls, folder: Path) -> "Weights":
        config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
        return cls((file for file in model_files(folder) if file.suffix != ".json"), ModelLayout.of_config(config))

    def __getitem__(self, name: str) -> Tensor:
        return super().__getitem__(self.embedding if name in self and name not in self._places else name)


def checked(tensors: Iterable[tuple[str, Tensor]], shapes: dict[str, tuple[int, ...]]) -> Iterator[tuple[str, Tensor]]:
    """Pass tensors on, failing on one that was never gathered or is not finite."""
    for name, tensor in tensors:
        if tuple(tensor.shape) != shapes.get(name, tuple(tensor.shape)) or not tensor.isfinite().all():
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
    try:
        save_file({name: x.detach().cpu().contiguous() for name, x in tensors.items()}, path, metadata={"format": "pt"})
    except SafetensorError as error:  # which is how it tells of a full disk
        raise OSError(str(error)) from error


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


def save_config(base: Source, dtype: str, tied: bool, folder: Path) -> None:
    config = {key: value for key, value in base.config().items() if key not in ("torch_dtype", "transformers_weights")}
    write_json(config | {"dtype": dtype, "tie_word_embeddings": tied}, folder / "config.json")
