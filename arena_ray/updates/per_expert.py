"""The update of LoRA on a stack of experts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from arena_ray.updates.update import Update


@dataclass(frozen=True, eq=False)
class PerExpert(Update):
    """dW[e] = gain left[e] right[e]."""

    left: Tensor  # [experts, rows, r]
    right: Tensor  # [experts, r, columns]
    gain: float

    def delta(self, weight: Tensor) -> Tensor:
        return self.gain * self.left.to(weight) @ self.right.to(weight)

    def split(self, weight: Tensor, rows: int) -> Iterator["PerExpert"]:
        return (PerExpert(*pair, self.gain) for pair in zip(self.left.split(rows), self.right.split(rows), strict=True))

    def scale(self, alpha: float) -> "PerExpert":
        return replace(self, gain=self.gain * alpha)

    def fits(self, shape: tuple[int, ...]) -> bool:
        return shape == (*self.left.shape[:2], self.right.shape[2])
