"""An adapter's tensors, and how they map onto the modules of a base."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from arena_ray.errors import InputError
from arena_ray.models.naming import unwrapped
from arena_ray.models.source import Source, read_json, write_json
from arena_ray.models.weights import TensorFiles, Weights, checked, save_tensors
from arena_ray.updates import Dense, Updates

PREFIX = "base_model.model."
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_TENSORS = "adapter_model.safetensors"
TOKEN_ROWS = "token_adapter.trainable_tokens_delta"


def stored_name(parameter: str) -> str:
    """A parameter's name as peft stores it."""
    return PREFIX + parameter.removeprefix(PREFIX).replace(".default", "")


def base_name(key: str) -> str:
    """What the base would call a tensor that peft holds or stores."""
    return key.removeprefix(PREFIX).replace(".token_adapter", "").replace(".base_layer", "")


@dataclass(frozen=True)
class Adapter:
    """An adapter in peft's format: its configuration and its tensors."""

    config: dict[str, Any]
    """peft's `adapter_config.json`, where the method has one."""
    tensors: Mapping[str, Tensor]
    frozen: frozenset[str] = field(default_factory=frozenset)
    """The tensors that training never changes."""

    called: Mapping[str, str] = field(default_factory=dict)
    """By module: the name that its trainer knew it by, where that is another. Patterns in `config` speak of those."""

    @classmethod
    def load(cls, source: Source, base: Weights | None = None) -> "Adapter":
        """With a base, its tensors get the names that the base's modules have."""
        folder = source.folder()
        config = read_json(folder / ADAPTER_CONFIG) if (folder / ADAPTER_CONFIG).exists() else {}
        files = TensorFiles([adapter_file(folder)])
        # Beside a whole tensor that it trained, peft can store that tensor's first value and a second copy.
        stored = {_plain_key(key): key for key in files if not re.search(r"\.(original_module|modules_to_save)\.", key)}
        if base is None:
            return cls(config, _Renamed(files, stored))
        keys, called = {}, {}
        for key, name_in_file in stored.items():
            module, part = _split(key.removeprefix(PREFIX), base)
            renamed = _module_in(module, base) or module
            keys[f"{PREFIX}{renamed}.{part}" if module else key], called[renamed] = name_in_file, module
        embedding, head = (f"{PREFIX}{name}.{TOKEN_ROWS}" for name in (base.layout.embedding, base.layout.head))
        if base.tied and embedding in keys:  # peft's head then shares these rows, unless it has its own
            keys.setdefault(head, keys[embedding])
        return cls(config, _Renamed(files, keys), called=called)

    def save(self, base: Source, folder: Path) -> None:
        save_tensors({name: x.clone() for name, x in checked(self.tensors.items(), {})}, folder / ADAPTER_TENSORS)
        if self.config:
            origin = {"base_model_name_or_path": base.path, "revision": base.commit, "inference_mode": True}
            write_json(self.config | origin, folder / ADAPTER_CONFIG)

    def sites(self, base: Weights, modules: Collection[str] | None, shared: Collection[str]) -> Iterator["Site"]:
        """The tensors of each module, read only when its turn comes."""
        keys: dict[str, dict[str, str]] = defaultdict(dict)
        wanted = "" if modules is None else tuple(modules)
        for key in self.tensors:
            if key in shared or not (name := key.removeprefix(PREFIX)).startswith(wanted):
                continue
            module, part = _split(name, base)
            if not module:
                raise InputError(f"the adapter's tensor {name} belongs to no module of the base")
            keys[module][part] = key
        common = {key: self.tensors[key] for key in shared if key in self.tensors}
        for module, parts in keys.items():
            if modules is None or module in modules:
                tensors = {part: self.tensors[key] for part, key in parts.items()}
                yield Site(module, tensors, common, self.config, base, self.called.get(module, module))


def adapter_file(folder: Path) -> Path:
    for name in (ADAPTER_TENSORS, "adapter_model.bin"):
        if (folder / name).exists():
            return folder / name
    raise InputError(f"{folder} has neither {ADAPTER_TENSORS} nor adapter_model.bin")


def _plain_key(key: str) -> str:
    """Without wrappers, and without the adapter's name, which a plain state dict has."""
    return unwrapped(key).replace(".default.", ".").removesuffix(".default")


def _module_in(module: str, base: Weights) -> str | None:
    """What the base calls a module that has a weight or a stack of experts."""
    stacks = dict.fromkeys(experts.name.rpartition(".")[2] for experts in base.layout.experts)
    for tensor in ("weight", *stacks):
        if (name := base.naming.renamed(f"{module}.{tensor}")) in base:
            return name.rpartition(".")[0]
    return None


def _split(name: str, base: Weights) -> tuple[str, str]:
    """A tensor's module and its name within that. The module is empty if the base has none such."""
    module = name
    while module and not _module_in(module, base):
        module = module.rpartition(".")[0]
    return module, name.removeprefix(f"{module}.")


class _Renamed(Mapping[str, Tensor]):
    """A view of some tensors under other names."""

    def __init__(self, files: TensorFiles, names: Mapping[str, str]) -> None:
        self._files, self._names = files, names

    def __getitem__(self, name: str) -> Tensor:
        return self._files[self._names[name]]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@dataclass(frozen=True)
class Site:
    """One module's share of an adapter."""

    module: str
    parts: dict[str, Tensor]
    """By their name within the module. A method takes out those that it reads."""
    shared: dict[str, Tensor]
    config: dict[str, Any]
    base: Weights
    called: str = ""

    @property
    def weight(self) -> str:
        return f"{self.module}.weight"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shapes[self.weight]

    @property
    def is_adapted(self) -> bool:
        """Whether it holds more than whole tensors of the base."""
        return any(base_name(f"{self.module}.{part}") not in self.base for part in self.parts)

    def take(self, part: str) -> Tensor:
        if part not in self.parts:
            raise InputError(f"the adapter lacks {self.module}.{part}")
        return self.parts.pop(part).float()

    def take_replacements(self) -> Updates:
        """Whole tensors of the base that were trained too, as with `modules_to_save`, or some tokens' rows of them."""
        tuned = {}
        for part in list(self.parts):
            if (name := base_name(f"{self.module}.{part}")) in self.base:
                tensor = self.parts.pop(part)
                tuned[name] = tensor.T if name in self.base.layout.transposed else tensor
                if (expected := self.base.shapes[name]) != (shape := tuple(tuned[name].shape)):
                    raise InputError(f"the base does not fit: its {name} is {expected}, the adapter's {shape}")
        if TOKEN_ROWS in self.parts:  # in spite of their name, they replace the rows
            whole = (tuned[self.weight] if self.weight in tuned else self.base[self.weight]).float()
            tuned[self.weight] = whole.index_copy(0, self._trained_tokens(len(whole)), self.take(TOKEN_ROWS))
        return {name: Dense.ending_at(x) for name, x in tuned.items() if not x.float().equal(self.base[name].float())}

    def _trained_tokens(self, vocabulary: int) -> Tensor:
        tokens = self.config.get("trainable_token_indices") or []
        if isinstance(tokens, dict):
            modules = self.called, self.base.layout.embedding
            tokens = next((x for module in modules for name, x in tokens.items() if module.endswith(name)), [])
        if len(tokens) != len(self.parts[TOKEN_ROWS]) or max(tokens) >= vocabulary:
            raise InputError(
                f"trainable_token_indices does not fit the adapter's rows of {self.module} and the base's "
                f"{vocabulary} tokens: if tokens were added, save the adapter again with save_embedding_layers=True"
            )
        return torch.tensor(tokens)
