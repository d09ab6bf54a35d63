"""The update of LoRA, AdaLoRA, MiSS, VeRA, PiSSA and MiLoRA."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from arena_ray.updates.basis import Basis, Projection
from arena_ray.updates.update import EXACT, Update, squared_norm


@dataclass(frozen=True, eq=False)
class LowRank(Update):
    """dW = gain B A. The gain is apart so that weights can share B and A, as in VeRA."""

    b: Tensor  # [out, r]
    a: Tensor  # [r, in]
    gain: float = 1.0
    rows: Tensor | None = None  # [out], multiplies the rows of B
    ranks: Tensor | None = None  # [r], multiplies the rows of A

    def factors(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """B and A with every scale folded in."""
        b = self.gain * self.b.to(like)
        a = self.a.to(like)
        return (
            b if self.rows is None else self.rows.to(like)[:, None] * b,
            a if self.ranks is None else self.ranks.to(like)[:, None] * a,
        )

    def delta(self, weight: Tensor) -> Tensor:
        return torch.mm(*self.factors(weight))

    def apply(self, weight: Tensor) -> Tensor:
        return torch.addmm(weight, *self.factors(weight))

    def split(self, weight: Tensor, rows: int) -> Iterator["LowRank"]:
        for start in range(0, len(weight), rows):
            piece = slice(start, start + rows)
            yield replace(self, b=self.b[piece], rows=None if self.rows is None else self.rows[piece])

    def scale(self, alpha: float) -> "LowRank":
        return replace(self, gain=self.gain * alpha)

    def project(self, weight: Tensor, basis: Basis) -> Projection:
        b, a = self.factors(basis.s)
        coordinates = a @ basis.v  # [r, k]
        triangle = torch.linalg.qr(b, mode="r").R  # ||B x|| = ||R x||
        retention = ((b.T @ basis.u) * coordinates).sum(0).abs()
        return Projection(retention, (triangle @ coordinates).norm(dim=0), triangle @ a)

    def strength(self, weight: Tensor) -> float:
        b, a = self.factors(EXACT)
        return float((torch.linalg.qr(b, mode="r").R @ a).square().sum()) / (2 * squared_norm(weight))

    def fits(self, shape: tuple[int, ...]) -> bool:
        return shape == (self.b.shape[0], self.a.shape[1]) and (self.rows is None or len(self.rows) == shape[0])
