"""How a checkpoint's tensors map to a loaded model's, by transformers' own conversion rules.

Families rename tensors on loading, and fuse some: each expert's matrices on disk become one stack in memory.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from arena_ray.models.layout import ModelLayout

# What DDP, torch.compile, FSDP and activation checkpointing put into the names of what they wrap.
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


@dataclass(frozen=True, eq=False)
class Fusion:
    """Tensors on disk that become other tensors in the model."""

    converter: Any
    model: Any
    first: str
    """The first of the model's tensors."""
    sources: dict[str, tuple[str, str]]
    """By its name on disk: its name once renamed, and the converter's pattern that it matches."""

    def to_model(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        converter = deepcopy(self.converter)
        for name, (_, pattern) in self.sources.items():
            converter.add_tensor(self.first, name, pattern, tensors[name])
        return _single(converter.convert(self.first, model=self.model, config=self.model.config))

    def to_disk(self, tensors: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
        if list(self.sources) == list(tensors):  # only its orientation can differ, which transformers tells by shape
            return {name: x if x.shape == shapes[name] else x.mT.contiguous() for name, x in tensors.items()}
        reverse = self.converter.reverse_transform()
        first = ""
        for name, tensor in tensors.items():
            first, pattern = reverse.rename_source_key(name)
            reverse.add_tensor(first, name, pattern, tensor)
        converted = _single(reverse.convert(first, model=self.model, config=self.model.config))
        return {name: converted[renamed] for name, (renamed, _) in self.sources.items()}

    def shapes(self, on_disk: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        empty = {name: torch.empty(on_disk[name], device="meta") for name in self.sources}
        return {name: tuple(tensor.shape) for name, tensor in self.to_model(empty).items()}


def _single(converted: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}


class Naming:
    """Maps the names of one model's tensors on disk to those of the loaded model, and back."""

    def __init__(self, layout: ModelLayout) -> None:
        self._layout, self._model = layout, layout.skeleton
        self._renamings = list[Any]()
        self._converters = list[Any]()
        self.known = dict[str, Tensor]()
        if self._model is not None:
            from transformers.conversion_mapping import get_model_conversion_mapping
            from transformers.core_model_loading import WeightConverter

            for transform in get_model_conversion_mapping(self._model):
                (self._converters if isinstance(transform, WeightConverter) else self._renamings).append(transform)
            self.known = self._model.state_dict()

    def renamed(self, name: str) -> str:
        """The model's name for a tensor. One that is fused on loading, or that the model lacks, keeps its own."""
        name = unwrapped(name)
        if self._model is None or name in self.known:
            return name
        # The last is for a language model that was loaded and saved without its parts for vision.
        candidates = self._renamed(name, [])[0], re.sub(r"^model\.", f"{self._layout.decoder}.", name)
        return next((candidate for candidate in candidates if candidate in self.known), name)

    def stored(self, name: str) -> str:
        """What transformers would save one of the model's tensors as."""
        if self._model is None:
            return name
        from transformers.core_model_loading import revert_weight_conversion

        return next(iter(revert_weight_conversion(self._model, {name: self.known[name]})))

    def _renamed(self, name: str, converters: list[Any]) -> tuple[str, str | None]:
        from transformers.core_model_loading import rename_source_key

        return rename_source_key(name, self._renamings, converters, self._model.base_model_prefix, self.known)

    def fusions(self, names: Iterable[str]) -> list[Fusion]:
        if not self._converters:
            return []
        from transformers.core_model_loading import dot_natural_key

        sources: dict[str, dict[str, tuple[str, str]]] = defaultdict(dict)
        for name in sorted(names, key=dot_natural_key):  # so that expert 10 follows expert 9
            first, pattern = self._renamed(unwrapped(name), self._converters)
            if pattern and first in self.known:
                sources[first][name] = self._renamed(unwrapped(name), [])[0], pattern
        by_pattern = {pattern: converter for converter in self._converters for pattern in converter.source_patterns}
        return [
            Fusion(by_pattern[next(iter(parts.values()))[1]], self._model, first, parts)
            for first, parts in sources.items()
        ]


@cache
def naming_of(layout: ModelLayout) -> Naming:
    return Naming(layout)
