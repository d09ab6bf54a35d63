"""MiSS: one [out, r] block, repeated along the inputs."""

from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from arena_ray.errors import InputError
from arena_ray.methods.adapter import Site
from arena_ray.methods.low_rank_method import LowRankMethod
from arena_ray.models.layout import Linear, ModelLayout
from arena_ray.updates import LowRank, Updates


def _repeats(block: Tensor, inputs: int) -> Tensor:
    """A [r, in]: input j goes to row j mod r of the block."""
    rank = len(block)
    return torch.arange(inputs, device=block.device) % rank == torch.arange(rank, device=block.device)[:, None]


class Miss(LowRankMethod):
    """Matrix shard sharing."""

    rank: PositiveInt = 8
    """The width of the block that is repeated."""
    dropout: float = Field(0.05, ge=0, lt=1)
    """Dropout on the adapter's input."""

    quantizes = False
    peft_type = "MISS"
    understood = frozenset({"r", "miss_dropout", "mini_r", "init_weights"})

    def targets(self, layout: ModelLayout) -> list[Linear]:
        targets = super().targets(layout)
        if self.rank > (limit := min(linear.inputs for linear in targets)):
            raise InputError(f"miss rank {self.rank} is more than the narrowest input, {limit}")
        return targets

    def peft_config(self, model: Any, modules: list[str]) -> Any:
        from peft import MissConfig

        return MissConfig(r=self.rank, miss_dropout=self.dropout, target_modules=modules)

    def count_in(self, linear: Linear, layout: ModelLayout) -> int:
        return self.rank * linear.outputs

    def factors(self, layer: Any) -> tuple[Tensor, Tensor]:
        block = layer.miss_block["default"]
        return block.T, _repeats(block, layer.in_features)

    def saved_bytes(self, linear: Linear, tokens: int, width: int) -> int:
        """A is fixed, so its input is not needed again."""
        return super().saved_bytes(linear, tokens, width) - tokens * linear.inputs * width

    @classmethod
    def settings_in(cls, config: dict[str, Any]) -> dict[str, Any]:
        if config.get("init_weights") == "bat":
            raise InputError("the bat variant of MiSS cannot be read exactly")
        return {"rank": config["r"], "dropout": config.get("miss_dropout")}

    def updates(self, site: Site) -> Updates:
        block = site.take("miss_block")
        (outputs, inputs) = site.shape
        if site.config.get("init_weights") == "mini":
            block = block.repeat(1, outputs // block.shape[1])
        return {site.weight: LowRank(block.T, _repeats(block, inputs))}
