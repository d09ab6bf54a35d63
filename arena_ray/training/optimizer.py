"""AdamW over replicas: every rank holds all that trains, and gradients are summed once per update."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from arena_ray.models.weights import buckets
from arena_ray.training.ranks import Ranks
from arena_ray.training.settings import Train

MOMENTS = ("exp_avg", "exp_avg_sq")
BUCKET_BYTES = 2**28


class Optimizer:
    """AdamW over the parameters that train, with its state whole on every rank."""

    def __init__(
        self, model: Any, settings: Train, ranks: Ranks, rate_factor: Callable[[str], float] = lambda name: 1.0
    ) -> None:
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.settings, self.ranks, self.model = settings, ranks, model
        groups = defaultdict(list)
        for name, parameter in self.parameters.items():
            groups[rate_factor(name)].append(parameter)
        self.adamw = torch.optim.AdamW(
            [{"params": parameters, "factor": factor} for factor, parameters in groups.items()],
            betas=(settings.beta1, settings.beta2),
            weight_decay=settings.weight_decay,
            fused=True,
        )

    def forward(self, function: Callable[[], Tensor]) -> Tensor:
        with torch.autocast(self.model.device.type, torch.bfloat16, enabled=self.settings.dtype == "bfloat16"):
            return function()

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self, rate: float) -> float:
        """Returns the gradient's norm before clipping."""
        for parameter in self.parameters.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        if self.ranks.size > 1:
            grads = ((name, p.grad) for name, p in self.parameters.items())
            for bucket in buckets(grads, BUCKET_BYTES):
                flat = self.ranks.sum(torch.cat([grad.flatten() for grad in bucket.values()]))
                for grad, summed in zip(bucket.values(), flat.split([g.numel() for g in bucket.values()]), strict=True):
                    grad.copy_(summed.view_as(grad))
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), self.settings.max_grad_norm)
        for group in self.adamw.param_groups:
            group["lr"] = rate * group["factor"]
        self.adamw.step()
        return float(norm)

    def zero_grad(self) -> None:
        self.adamw.zero_grad()

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """All that trains, whole and in fp32. Every rank must read it to the end."""
        for name, parameter in self.parameters.items():
            yield name, parameter.detach()

    def moments(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self.parameters.items():
            for moment in MOMENTS:
                yield f"{moment}/{name}", self.adamw.state[parameter][moment]

    @torch.no_grad()
    def restore(self, state: Mapping[str, Tensor], updates: int) -> None:
        """Take back `weights` and `moments`, saved after so many updates by any number of ranks."""
        for name, parameter in self.parameters.items():
            parameter.copy_(state[name])
            moments = {moment: state[f"{moment}/{name}"].to(parameter.device, copy=True) for moment in MOMENTS}
            self.adamw.state[parameter] = {"step": torch.tensor(float(updates), device=parameter.device), **moments}
