"""KeepLoRA: LoRA whose A is frozen, at the directions that the task needs and that the base uses least."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from arena_ray.errors import InputError
from arena_ray.methods.adapter import Adapter, stored_name
from arena_ray.methods.lora import Lora
from arena_ray.methods.method import Method, Workers
from arena_ray.models.layout import Linear, ModelLayout
from arena_ray.models.source import Source
from arena_ray.models.weights import Weights
from arena_ray.updates.basis import Basis


def _layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, layer) for name, layer in model.named_modules() if hasattr(layer, "lora_A"))


def _has_started(model: nn.Module) -> bool:
    return getattr(model, "keeplora_started", False)


class KeepLora(Lora):
    """A comes from the first gradient G of W, less its part along W's top right singular vectors."""

    principal_rank: PositiveInt | None = None
    """How many of the weight's top singular directions the update avoids. By default four times the rank."""
    starts_at_base: bool = True
    """Start B at zero. If false, B starts from the first gradient, as in the paper's code."""
    experts: Literal[False] = False

    quantizes = False  # it needs the gradient of W itself
    compiles = False  # a compiled layer does not give it that gradient

    @property
    def kept_clear(self) -> int:
        return self.principal_rank or 4 * self.rank

    def targets(self, layout: ModelLayout) -> list[Linear]:
        targets = super().targets(layout)
        for linear in targets:
            if self.rank > min(linear.outputs, linear.inputs - min(self.kept_clear, linear.outputs)):
                raise InputError(f"keeplora's rank and principal_rank leave no room in {linear.name}: lower them")
        return targets

    def count_in(self, linear: Linear, layout: ModelLayout) -> int:
        return self.rank * linear.outputs

    def saved_bytes(self, linear: Linear, tokens: int, width: int) -> int:
        """The first step keeps the input, for the gradient of W. Later ones keep less, since A is frozen."""
        return tokens * linear.inputs * width

    def extra_gradient_bytes(self, layout: ModelLayout) -> int:
        """The first step's gradient of every adapted weight, taken as 16 bits, is held beside all else."""
        return 2 * sum(linear.inputs * linear.outputs for linear in self.targets(layout))

    def for_rl(self) -> Method:
        """The first replies are sampled before there is a gradient, so the policy must not move when one comes."""
        return super().for_rl().model_copy(update={"starts_at_base": True})

    def attach(self, model: Any, modules: list[str]) -> None:
        super().attach(model, modules)
        for _, layer in _layers(model):
            layer.lora_A.requires_grad_(False)

    def forward(self, layer: Any, x: Tensor) -> Tensor:
        return layer.base_layer(x) if layer.base_layer.weight.requires_grad else super().forward(layer, x)

    def before_passes(self, model: nn.Module) -> None:
        if not _has_started(model):
            for _, layer in _layers(model):
                layer.base_layer.weight.requires_grad_(True)

    @torch.no_grad()
    def after_passes(self, model: Any, workers: Workers) -> None:
        """B's first gradient follows from W's, so no pass is repeated. GRPO's can be zero; then it waits a step."""
        if _has_started(model):
            return
        for _, layer in _layers(model):
            weight = layer.base_layer.weight
            (a, b) = (x["default"].weight for x in (layer.lora_A, layer.lora_B))
            own = torch.zeros_like(weight, dtype=torch.float32) if weight.grad is None else weight.grad.float()
            weight.requires_grad_(False).grad = None
            if (gradient := workers.sum(own.clone())).any():
                principal = Basis.of(weight).v[:, : self.kept_clear]
                rest = gradient - gradient @ principal @ principal.T
                # A singular vector's sign can differ between machines, so every worker takes the first one's.
                a.copy_(workers.sum(Basis.of(rest).v[:, : self.rank].T.contiguous() * (workers.rank == 0)))
                if not self.starts_at_base:
                    b.copy_(rest @ a.T)
                b.grad, model.keeplora_started = self.gain * own @ a.T, True

    def state(self, model: nn.Module) -> dict[str, Tensor]:
        return {name: layer.lora_A["default"].weight for name, layer in _layers(model) if _has_started(model)}

    @torch.no_grad()
    def restore(self, model: Any, state: Mapping[str, Tensor]) -> None:
        for name, tensor in state.items():
            model.get_submodule(name).lora_A["default"].weight.copy_(tensor)
            model.keeplora_started = True

    def snapshot(self, model: nn.Module) -> Adapter:
        adapter = super().snapshot(model)
        settled = {name for name in adapter.tensors if "lora_A" in name and _has_started(model)}
        return Adapter(adapter.config, adapter.tensors, adapter.frozen | settled)

    def start_from(self, model: Any, source: Source, base: Weights) -> None:
        tensors = Adapter.load(source, base).tensors
        self.restore(model, {name: tensors[stored_name(f"{name}.lora_A.weight")] for name, _ in _layers(model)})
        super().start_from(model, source, base)

    @classmethod
    def matches(cls, start: object, dora: bool) -> bool:
        return False  # on disk it is a plain LoRA
