"""DoRA: LoRA gives each row's direction, and a learned magnitude its length."""

from typing import Any, Literal

import torch
from torch import Tensor

from arena_ray.errors import InputError
from arena_ray.methods import fused
from arena_ray.methods.adapter import Adapter, Site, stored_name
from arena_ray.methods.lora import Lora, read_factors
from arena_ray.models import kernels
from arena_ray.models.layout import Linear, ModelLayout
from arena_ray.models.quantised import is_quantised
from arena_ray.updates import Rescaled, Updates


@torch.no_grad()
def row_norms(weight: Tensor, base_norms: Tensor, b: Tensor, a: Tensor) -> Tensor:
    """||W + BA|| of each row, from ||W||^2 + 2 <B, W A^T> + <B, B A A^T>, so that W + BA is never formed."""
    cross = (weight @ a.T.to(weight.dtype)).float()
    return (base_norms.square() + (b * (2 * cross + b @ (a @ a.T))).sum(1)).sqrt()


class Dora(Lora):
    """Weight-decomposed low-rank adaptation."""

    experts: Literal[False] = False

    def peft_config(self, model: Any, modules: list[str]) -> Any:
        config = super().peft_config(model, modules)
        config.use_dora = True
        return config

    def attach(self, model: Any, modules: list[str]) -> None:
        super().attach(model, modules)
        if not is_quantised(model):
            for layer in map(model.get_submodule, modules):
                # peft takes the first norms in the base's dtype; in bf16 the run would not start at the base.
                layer.base_norms = layer.base_layer.weight.float().norm(dim=1)
                layer.lora_magnitude_vector["default"].weight.data = layer.base_norms.clone()

    def count_in(self, linear: Linear, layout: ModelLayout) -> int:
        return super().count_in(linear, layout) + linear.outputs

    def forward(self, layer: Any, x: Tensor) -> Tensor:
        """As in the DoRA paper's section 4.3 the norm gets no gradient. As in peft, dropout spares only W itself."""
        base = layer.base_layer
        (b, a) = self.factors(layer)
        ratio = layer.lora_magnitude_vector["default"].weight / row_norms(base.weight, layer.base_norms, b, a)
        dropped = fused.dropout(x, self.dropout if layer.training else 0)
        output = fused.grow(fused.low_rank(x if dropped is None else dropped, base.weight, b, a), ratio - 1)
        if dropped is not None:
            output = output + kernels.linear(x - dropped, base.weight)
        return fused.biased(output, base.bias)

    def saved_bytes(self, linear: Linear, tokens: int, width: int) -> int:
        return super().saved_bytes(linear, tokens, width) + tokens * linear.outputs * width

    @classmethod
    def matches(cls, start: object, dora: bool) -> bool:
        return dora

    def trained_tensor(self, adapter: Adapter, parameter: str) -> Tensor:
        return adapter.tensors[stored_name(parameter).replace("magnitude_vector.weight", "magnitude_vector")]

    def updates(self, site: Site) -> Updates:
        if "lora_embedding_A" in site.parts:
            raise InputError(f"DoRA on the embedding {site.module} cannot be read exactly")
        return {site.weight: Rescaled(read_factors(site), site.take("lora_magnitude_vector"))}
