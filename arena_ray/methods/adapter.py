"""An adapter's tensors, and how they map onto the modules of a base."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from arena_ray.errors import InputError
from arena_ray.models.source import Source, read_json, write_json
from arena_ray.models.weights import TensorFiles, Weights, checked, save_tensors
from arena_ray.updates import Dense, Updates

PREFIX = "base_model.model."
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_TENSORS = "adapter_model.safetensors"


def stored_name(parameter: str) -> str:
    """A parameter's name as peft stores it."""
    return PREFIX + parameter.removeprefix(PREFIX).replace(".default", "")


def base_name(key: str) -> str:
    """What the base would call a tensor that peft holds or stores."""
    return key.removeprefix(PREFIX).replace(".base_layer", "")


@dataclass(frozen=True)
class Adapter:
    config: dict[str, Any]
    """peft's `adapter_config.json`, where the method has one."""
    tensors: Mapping[str, Tensor]
    frozen: frozenset[str] = field(default_factory=frozenset)
    """The tensors that training never changes."""

    @classmethod
    def load(cls, source: Source) -> "Adapter":
        folder = source.folder()
        if not (folder / ADAPTER_TENSORS).exists():
            raise InputError(f"{source.location} has no {ADAPTER_TENSORS}; pickled weights are never read")
        config = read_json(folder / ADAPTER_CONFIG) if (folder / ADAPTER_CONFIG).exists() else {}
        return cls(config, TensorFiles([folder / ADAPTER_TENSORS]))

    def save(self, base: Source, folder: Path) -> None:
        save_tensors({name: x.clone() for name, x in checked(self.tensors.items(), {})}, folder / ADAPTER_TENSORS)
        if self.config:
            origin = {"base_model_name_or_path": base.location, "revision": base.commit, "inference_mode": True}
            write_json(self.config | origin, folder / ADAPTER_CONFIG)

    def sites(self, base: Weights, modules: Collection[str] | None, shared: Collection[str]) -> Iterator["Site"]:
        """The tensors of each module, read only when its turn comes."""
        keys: dict[str, dict[str, str]] = defaultdict(dict)
        wanted = "" if modules is None else tuple(modules)
        for key in self.tensors:
            module = name = key.removeprefix(PREFIX)
            if key in shared or not name.startswith(wanted):
                continue
            while f"{module}.weight" not in base:
                if not (module := module.rpartition(".")[0]):
                    raise InputError(f"the adapter's tensor {name} belongs to no module of the base")
            keys[module][name.removeprefix(f"{module}.")] = key
        common = {key: self.tensors[key] for key in shared if key in self.tensors}
        for module, parts in keys.items():
            if modules is None or module in modules:
                yield Site(module, {part: self.tensors[key] for part, key in parts.items()}, common, self.config, base)


@dataclass(frozen=True)
class Site:
    """One module's share of an adapter."""

    module: str
    parts: dict[str, Tensor]
    """By their name within the module. A method takes out those that it reads."""
    shared: dict[str, Tensor]
    config: dict[str, Any]
    base: Weights

    @property
    def weight(self) -> str:
        return f"{self.module}.weight"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shapes[self.weight]

    def take(self, part: str) -> Tensor:
        if part not in self.parts:
            raise InputError(f"the adapter lacks {self.module}.{part}")
        return self.parts.pop(part).float()

    def take_replacements(self) -> Updates:
        """Whole tensors of the base that were trained too, as with `modules_to_save`."""
        updates: Updates = {}
        for part in [part for part in self.parts if part.removeprefix("base_layer.") in ("weight", "bias")]:
            name, tensor = f"{self.module}.{part.removeprefix('base_layer.')}", self.parts.pop(part)
            if (expected := self.base.shapes.get(name)) != tuple(tensor.shape):
                raise InputError(
                    f"the base does not fit: its {name} is {expected}, the adapter's {tuple(tensor.shape)}"
                )
            if not tensor.float().equal(self.base[name].float()):
                updates[name] = Dense.ending_at(tensor)
        return updates
