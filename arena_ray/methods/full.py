"""Full fine-tuning."""

from typing import ClassVar

from torch import nn

from arena_ray.methods.method import Method
from arena_ray.models.architecture import Architecture, Linear


class Full(Method):
    target_modules: None = None

    rates: ClassVar[dict[str, float]] = {"sft": 5e-5, "grpo": 1e-6}
    whole_model = True

    def attach(self, model: nn.Module, modules: list[str]) -> None:
        model.requires_grad_(True)

    def count(self, architecture: Architecture) -> int:
        return architecture.parameters

    def saved_bytes(self, linear: Linear, tokens: int, width: int) -> int:
        return tokens * linear.inputs * width
