"""Merging updates into the untouched base, a few rows at a time. Engines and exports all get their weights here."""

from collections.abc import Iterator

import torch
from torch import Tensor

from arena_ray.models.weights import Weights
from arena_ray.updates.rounding import dither, round_stochastically
from arena_ray.updates.update import Update, Updates

PIECE_VALUES = 2**23  # beside the merged tensor, a device holds a few pieces of this size


def rounding_in(dtype: str) -> tuple[str, ...]:
    """What a name holds of how an update is rounded. Names of 16-bit work without it are of rounding to nearest."""
    return () if dtype == "float32" else ("stochastic",)


class Merge:
    """Yields every tensor of the merged model, and measures what rounding to `dtype` does to the update."""

    def __init__(
        self,
        base: Weights,
        updates: Updates,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
        untie: bool = False,
        is_exact: bool = True,
    ) -> None:
        """An exact merge to 16 bits works in float64, so that devices that sum in different orders still round alike.

        Rollouts need no such match with an export, and work in fp32.
        """
        self._working = torch.float64 if is_exact else torch.float32
        self._base = base
        self._updates = updates
        self._dtype = dtype
        self._device = device or torch.device("cpu")
        self._names = [*base, base.head] if untie and base.tied else list(base)
        # With dW the true change and dS the served one: <dW, dW>, <dS, dW> and <dS - dW, dS - dW>.
        self._sums = torch.zeros(3, dtype=torch.float64, device=self._device)

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for name in self._names:
            yield name, self.tensor(name, self._updates.get(name))

    def tensor(self, name: str, update: Update | None) -> Tensor:
        weight = self._base[name]
        dtype = self._dtype if self._dtype and weight.is_floating_point() else weight.dtype
        if update is None:
            return weight.to(dtype).to(self._device)
        size = max(1, PIECE_VALUES // weight.shape[1:].numel())
        if len(weight) <= size:
            (whole,) = update.split(weight, size)
            return self._piece(name, 0, weight, whole, dtype)
        merged = torch.empty(weight.shape, dtype=dtype, device=self._device)
        for start, part in zip(range(0, len(weight), size), update.split(weight, size), strict=True):
            merged[start : start + size] = self._piece(name, start, weight[start : start + size], part, dtype)
        return merged

    def _piece(self, name: str, start: int, weight: Tensor, update: Update, dtype: torch.dtype) -> Tensor:
        weight = weight.to(self._device)
        if dtype.itemsize > 2:
            return update.apply(weight.float()).to(dtype)
        # The change is added to the base as an engine of this dtype holds it, so that a point differs from the scored
        # base by its update alone.
        wide = weight.to(self._working)
        change = update.delta(wide)
        served_base = wide if weight.dtype == dtype else weight.to(dtype).to(self._working)
        uniforms = dither(name, range(start, start + len(weight)), weight.shape[1:].numel(), wide)
        served = round_stochastically(served_base + change, uniforms.view(weight.shape), dtype)
        change = change.flatten()
        served_change = (served - served_base).flatten()
        error = served_change - change
        self._sums += torch.stack([change @ change, served_change @ change, error @ error])
        return served

    @property
    def kept(self) -> float:
        """The share of the update that is served, <dS, dW> / <dW, dW>, over the tensors merged so far."""
        size, projection, _ = self._sums.tolist()
        return projection / size if size else 1.0

    @property
    def rounding_error(self) -> float:
        """The noise that rounding adds, ||dS - dW|| / ||dW||, over the tensors merged so far."""
        size, _, error = self._sums.tolist()
        return (error / size) ** 0.5 if size else 0.0
