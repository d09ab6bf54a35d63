"""Merging updates into the untouched base, one tensor at a time, in fp32."""

from collections.abc import Iterator

import torch
from torch import Tensor

from arena_ray.models.weights import HEAD, Weights
from arena_ray.updates.update import Updates


class Merge:
    """Yields every tensor of the merged model, and measures how much of the update the cast to `dtype` loses."""

    def __init__(
        self,
        base: Weights,
        updates: Updates,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
        untie: bool = False,
    ) -> None:
        self._base, self._updates, self._dtype, self._device = base, updates, dtype, device
        self._names = [*base, HEAD] if untie and base.tied else list(base)
        self._lost = self._size = 0.0

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for name in self._names:
            weight = self._base[name].to(self._device)
            dtype = self._dtype if self._dtype and weight.is_floating_point() else weight.dtype
            if name not in self._updates:
                yield name, weight.to(dtype)
                continue
            weight = weight.float()
            merged = self._updates[name].apply(weight)
            cast = merged.to(dtype)
            if dtype != torch.float32:
                self._lost += float(torch.dist(cast.float(), merged)) ** 2
                self._size += float(torch.dist(merged, weight)) ** 2
            yield name, cast

    @property
    def rounding_error(self) -> float:
        """||cast(W') - W'|| / ||dW|| over the tensors yielded so far."""
        return (self._lost / self._size) ** 0.5 if self._size else 0.0
