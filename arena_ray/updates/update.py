"""The interface of an update."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from arena_ray.models.kernels import linear
from arena_ray.updates.basis import Basis, Projection

EXACT = torch.empty(0, dtype=torch.float64)
"""Stands in for the weight where only an update's own small tensors are needed."""


def squared_norm(weight: Tensor) -> float:
    return sum(float(rows.float().square().sum()) for rows in weight.split(256))


class Update(ABC):
    """The change of one weight. Its methods take the base weight, [out, in], and work in its dtype and device."""

    @abstractmethod
    def delta(self, weight: Tensor) -> Tensor:
        """dW = W' - W."""

    @abstractmethod
    def split(self, weight: Tensor, rows: int) -> Iterator[Update]:
        """The update of each piece of `weight.split(rows)`."""

    def apply(self, weight: Tensor) -> Tensor:
        """W', as a new tensor."""
        return weight + self.delta(weight)

    def scale(self, alpha: float) -> Update:
        """Equation 5: W + alpha dW."""
        return Partial(self, alpha)

    def turn(self, factor: float) -> Update:
        """Scale the update along its own geometry, which multiplies its `strength` by about factor^2."""
        return self.scale(factor)

    def strength(self, weight: Tensor) -> float:
        """rho = ||dW||^2 / (2 ||W||^2), which for a small rotation is its 1 - cos(theta). W may be in 16 bits."""
        return squared_norm(self.delta(weight.float())) / (2 * squared_norm(weight))

    def project(self, weight: Tensor, basis: Basis) -> Projection:
        delta = self.delta(weight)
        images = linear(delta, basis.v.T)
        return Projection((basis.u * images).sum(0).abs(), images.norm(dim=0), delta)

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Whether it was made for a weight of this shape."""
        return True


Updates = dict[str, Update]
"""By the name of the base's tensor, such as `model.layers.0.mlp.down_proj.weight`."""


@dataclass(frozen=True, eq=False)
class Partial(Update):
    """A share of the straight line from the base weight to the tuned one."""

    whole: Update
    alpha: float

    def delta(self, weight: Tensor) -> Tensor:
        return self.alpha * self.whole.delta(weight)

    def split(self, weight: Tensor, rows: int) -> Iterator[Update]:
        return (Partial(part, self.alpha) for part in self.whole.split(weight, rows))

    def scale(self, alpha: float) -> Update:
        return Partial(self.whole, self.alpha * alpha)


@dataclass(frozen=True, eq=False)
class Transposed(Update):
    """The same update, for a weight that is held as [in, out]."""

    update: Update

    def delta(self, weight: Tensor) -> Tensor:
        return self.update.delta(weight.T).T

    def split(self, weight: Tensor, rows: int) -> Iterator[Update]:
        raise NotImplementedError("weights are merged as [out, in]")
