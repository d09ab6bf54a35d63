"""IA3: a learned scale on the outputs of each module, and on the inputs of a layer's last."""

from typing import Any

from torch import Tensor

from arena_ray.methods import fused
from arena_ray.methods.adapter import Site
from arena_ray.methods.peft_method import PeftMethod
from arena_ray.models.layout import Linear, ModelLayout
from arena_ray.updates import Scaling, Updates


def _scales_inputs(module: str, layout: ModelLayout) -> bool:
    return module.endswith(f".{layout.closing.kind}")


class Ia3(PeftMethod):
    """IA3, which trains one vector of scales for each module."""

    usual_rate = 8e-3
    peft_type = "IA3"
    understood = frozenset({"feedforward_modules", "init_ia3_weights"})

    def peft_config(self, model: Any, modules: list[str]) -> Any:
        from peft import IA3Config

        layout = ModelLayout.of_model(model)
        last = [module for module in modules if _scales_inputs(module, layout)]
        return IA3Config(target_modules=modules, feedforward_modules=last)

    def count_in(self, linear: Linear, layout: ModelLayout) -> int:
        return linear.inputs if _scales_inputs(linear.name, layout) else linear.outputs

    def forward(self, layer: Any, x: Tensor) -> Tensor:
        growth = layer.ia3_l["default"].flatten() - 1
        if layer.is_feedforward:
            return layer.base_layer(fused.grow(x, growth))
        return fused.grow(layer.base_layer(x), growth)

    def saved_bytes(self, linear: Linear, tokens: int, width: int) -> int:
        """What is scaled: a layer's last module's input, which is its wider side, or another's output."""
        return tokens * max(linear.inputs, linear.outputs) * width

    @classmethod
    def settings_in(cls, config: dict[str, Any]) -> dict[str, Any]:
        return {}

    def updates(self, site: Site) -> Updates:
        growth = site.take("ia3_l") - 1
        bias = f"{site.module}.bias"
        updates: Updates = {site.weight: Scaling(growth)}
        if growth.shape[1] == 1 and bias in site.base:
            updates[bias] = Scaling(growth[:, 0])
        return updates
