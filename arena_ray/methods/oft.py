"""OFT: a block-diagonal rotation of each module's inputs."""

import re
from typing import Any

from pydantic import Field
from torch import Tensor

from arena_ray.errors import InputError
from arena_ray.methods import fused
from arena_ray.methods.adapter import Site
from arena_ray.methods.peft_method import PeftMethod
from arena_ray.models.layout import Linear, ModelLayout
from arena_ray.updates import Rotation, Updates


def neumann_series(terms: int, halves_last: bool = True) -> tuple[float, ...]:
    """The coefficients of Q, Q^2, ... in peft's Cayley-Neumann map. Before peft 0.18 they were all 2."""
    if terms <= 2 or not halves_last:
        return (2.0,) * (terms - 1)
    return (2.0,) * max(2, terms - 2) + (1.0,)


def _series_in(config: dict[str, Any]) -> tuple[float, ...] | None:
    if not config["use_cayley_neumann"]:
        return None
    version = [int(number) for number in re.findall(r"\d+", config.get("peft_version") or "0.0")[:2]]
    return neumann_series(config["num_cayley_neumann_terms"], halves_last=version >= [0, 18])


class Oft(PeftMethod):
    """Orthogonal fine-tuning."""

    block_size: int = Field(32, ge=2)
    """The size of each rotation block. It must divide every adapted module's input width."""
    exact: bool = False
    """Use the exact Cayley map, in place of five terms of its series."""

    usual_rate = 8e-4
    peft_type = "OFT"
    understood = frozenset(
        {"r", "oft_block_size", "module_dropout", "init_weights", "eps", "block_share"}
        | {"use_cayley_neumann", "num_cayley_neumann_terms"}
    )
    rotates = True
    compiles = True

    def targets(self, layout: ModelLayout) -> list[Linear]:
        targets = super().targets(layout)
        widths = sorted({linear.inputs for linear in targets})
        if any(width % self.block_size for width in widths):
            fitting = [size for size in range(2, widths[0] + 1) if not any(width % size for width in widths)]
            nearest = min(fitting, key=lambda size: abs(size - self.block_size), default=None)
            raise InputError(
                f"oft block_size {self.block_size} does not divide the layers' input widths {widths}; {nearest} does"
            )
        return targets

    def peft_config(self, model: Any, modules: list[str]) -> Any:
        from peft import OFTConfig

        return OFTConfig(oft_block_size=self.block_size, use_cayley_neumann=not self.exact, target_modules=modules)

    def count_in(self, linear: Linear, layout: ModelLayout) -> int:
        return linear.inputs * (self.block_size - 1) // 2

    def forward(self, layer: Any, x: Tensor) -> Tensor:
        module = layer.oft_R["default"]
        rotation = Rotation(module.weight, None if self.exact else neumann_series(module.num_cayley_neumann_terms))
        return layer.base_layer(fused.rotate(x, rotation.offset(module.weight)))

    def saved_bytes(self, linear: Linear, tokens: int, width: int) -> int:
        """The input, and in fp32 the terms of the series."""
        return linear.inputs * (tokens * width + 6 * 4 * self.block_size)

    @classmethod
    def settings_in(cls, config: dict[str, Any]) -> dict[str, Any]:
        return {"block_size": config["oft_block_size"], "exact": not config["use_cayley_neumann"]}

    def updates(self, site: Site) -> Updates:
        if site.weight == site.base.embedding:
            raise InputError(f"OFT on the embedding {site.module} cannot be read exactly")
        rotation = Rotation(site.take("oft_R.weight"), _series_in(site.config))
        if site.config.get("block_share"):
            rotation = Rotation(rotation.generator.repeat(site.shape[1] // rotation.block_size, 1), rotation.series)
        return {site.weight: rotation}
