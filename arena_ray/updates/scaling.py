"""The update of IA3."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from arena_ray.updates.update import Update


@dataclass(frozen=True, eq=False)
class Scaling(Update):
    """dW = growth * W."""

    growth: Tensor
    """The learned scale less one: [out, 1] on outputs, [1, in] on inputs, [out] on a bias."""

    def delta(self, weight: Tensor) -> Tensor:
        return self.growth.to(weight) * weight

    def split(self, weight: Tensor, rows: int) -> Iterator["Scaling"]:
        return map(Scaling, self.growth.expand(len(weight), *self.growth.shape[1:]).split(rows))

    def scale(self, alpha: float) -> "Scaling":
        return Scaling(alpha * self.growth)

    def fits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == self.growth.ndim and all(
            n in (1, m) for n, m in zip(self.growth.shape, shape, strict=True)
        )
