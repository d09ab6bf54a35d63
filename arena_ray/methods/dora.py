"""DoRA: LoRA gives each row's direction, and a learned magnitude its length."""

from typing import Any

from torch import Tensor

from arena_ray.errors import InputError
from arena_ray.methods.adapter import Adapter, Site, stored_name
from arena_ray.methods.lora import Lora, read_factors
from arena_ray.models.architecture import Architecture, Linear
from arena_ray.updates import Rescaled, Updates


class Dora(Lora):
    def peft_config(self, model: Any, modules: list[str]) -> Any:
        config = super().peft_config(model, modules)
        config.use_dora = True
        return config

    def attach(self, model: Any, modules: list[str]) -> None:
        super().attach(model, modules)
        for layer in map(model.get_submodule, modules):
            # peft takes the first norms in the base's dtype; in bf16 the run would not start at the base.
            layer.lora_magnitude_vector["default"].weight.data = layer.base_layer.weight.float().norm(dim=1)

    def count_in(self, linear: Linear, architecture: Architecture) -> int:
        return super().count_in(linear, architecture) + linear.outputs

    @classmethod
    def matches(cls, start: object, dora: bool) -> bool:
        return dora

    def trained_tensor(self, adapter: Adapter, parameter: str) -> Tensor:
        return adapter.tensors[stored_name(parameter).replace("magnitude_vector.weight", "magnitude_vector")]

    def updates(self, site: Site) -> Updates:
        if "lora_embedding_A" in site.parts:
            raise InputError(f"DoRA on the embedding {site.module} cannot be read exactly")
        return {site.weight: Rescaled(read_factors(site), site.take("lora_magnitude_vector"))}
