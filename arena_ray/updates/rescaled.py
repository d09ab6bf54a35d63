"""The update of DoRA."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from arena_ray.updates.low_rank import LowRank
from arena_ray.updates.update import Update


@dataclass(frozen=True, eq=False)
class Rescaled(Update):
    """W' = W + alpha (m (W + BA) / ||W + BA|| - W), with the norm and the magnitude m for each row."""

    direction: LowRank
    magnitude: Tensor  # [out]
    alpha: float = 1.0

    def parts(self, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """g [out, 1], B' and A such that dW = g W + B'A."""
        b, a = self.direction.factors(weight)
        ratio = (self.magnitude.to(weight) / self.direction.apply(weight).norm(dim=1))[:, None]
        return self.alpha * (ratio - 1), self.alpha * ratio * b, a

    def delta(self, weight: Tensor) -> Tensor:
        growth, b, a = self.parts(weight)
        return (growth * weight).addmm_(b, a)

    def split(self, weight: Tensor, rows: int) -> Iterator["Rescaled"]:
        pieces = zip(self.direction.split(weight, rows), self.magnitude.split(rows), strict=True)
        return (Rescaled(direction, magnitude, self.alpha) for direction, magnitude in pieces)

    def scale(self, alpha: float) -> "Rescaled":
        return Rescaled(self.direction, self.magnitude, self.alpha * alpha)

    def fits(self, shape: tuple[int, ...]) -> bool:
        return self.direction.fits(shape)
