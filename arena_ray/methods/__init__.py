"""The fine-tuning methods, by name."""

from typing import Any

from arena_ray import plugins
from arena_ray.errors import InputError, unknown
from arena_ray.methods.adalora import AdaLora
from arena_ray.methods.dora import Dora
from arena_ray.methods.full import Full
from arena_ray.methods.ia3 import Ia3
from arena_ray.methods.keeplora import KeepLora
from arena_ray.methods.lora import Lora
from arena_ray.methods.method import Method
from arena_ray.methods.miss import Miss
from arena_ray.methods.oft import Oft
from arena_ray.methods.peft_method import PeftMethod
from arena_ray.methods.pissa import MiLora, Pissa
from arena_ray.methods.vera import Vera

METHODS: dict[str, type[Method]] = {
    "full": Full,
    "oft": Oft,
    "lora": Lora,
    "adalora": AdaLora,
    "dora": Dora,
    "pissa": Pissa,
    "milora": MiLora,
    "miss": Miss,
    "vera": Vera,
    "ia3": Ia3,
    "keeplora": KeepLora,
}


def method_class(name: str) -> type[Method]:
    if ":" in name:
        resolved = plugins.resolve(name)
        if not (isinstance(resolved, type) and issubclass(resolved, Method)):
            raise InputError(f"'{name}' does not extend arena_ray.Method")
        if resolved.__abstractmethods__ or (resolved.merged_weight, resolved.updates) == (
            Method.merged_weight,
            Method.updates,
        ):
            raise InputError(f"'{name}' must define attach and merged_weight")
        return resolved
    if name not in METHODS:
        raise unknown("method", name, METHODS)
    return METHODS[name]


def code_of(name: str) -> str | tuple[str, str]:
    """What stands for a method in a name: ours by what it is called, and a user's by its class and source."""
    return (name.partition(":")[2], plugins.source_of(name)) if ":" in name else name


def identify(config: dict[str, Any]) -> tuple[str, Method]:
    """The method that wrote a peft `adapter_config.json`."""
    for name, method in METHODS.items():
        if issubclass(method, PeftMethod) and (identified := method.from_peft(config)):
            return name, identified
    raise InputError(f"adapters of type {config.get('peft_type')} cannot be read; the methods are {', '.join(METHODS)}")


__all__ = ["METHODS", "Full", "Method", "code_of", "identify", "method_class"]
