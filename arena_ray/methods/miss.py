"""MiSS: one [out, r] block, repeated along the inputs."""

from typing import Any

import torch
from pydantic import Field, PositiveInt

from arena_ray.errors import InputError
from arena_ray.methods.adapter import Site
from arena_ray.methods.peft_method import PeftMethod
from arena_ray.models.architecture import Architecture, Linear
from arena_ray.updates import LowRank, Updates


class Miss(PeftMethod):
    rank: PositiveInt = 8
    dropout: float = Field(0.05, ge=0, lt=1)

    peft_type = "MISS"
    understood = frozenset({"r", "miss_dropout", "mini_r", "init_weights"})

    def targets(self, architecture: Architecture) -> list[Linear]:
        targets = super().targets(architecture)
        if self.rank > (limit := min(linear.inputs for linear in targets)):
            raise InputError(f"miss rank {self.rank} is more than the narrowest input, {limit}")
        return targets

    def peft_config(self, model: Any, modules: list[str]) -> Any:
        from peft import MissConfig

        return MissConfig(r=self.rank, miss_dropout=self.dropout, target_modules=modules)

    def count_in(self, linear: Linear, architecture: Architecture) -> int:
        return self.rank * linear.outputs

    @classmethod
    def settings_in(cls, config: dict[str, Any]) -> dict[str, Any]:
        if config.get("init_weights") == "bat":
            raise InputError("the bat variant of MiSS cannot be read exactly")
        return {"rank": config["r"]}

    def updates(self, site: Site) -> Updates:
        block, (outputs, inputs) = site.take("miss_block"), site.shape
        if site.config.get("init_weights") == "mini":
            block = block.repeat(1, outputs // block.shape[1])
        repeats = torch.arange(inputs) % len(block) == torch.arange(len(block))[:, None]
        return {site.weight: LowRank(block.T, repeats)}
