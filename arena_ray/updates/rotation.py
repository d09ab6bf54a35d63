"""The update of OFT. The block-diagonal rotation is only ever held as its blocks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import isqrt

import torch
from torch import Tensor

from arena_ray.models.kernels import linear
from arena_ray.updates.basis import Basis, Projection
from arena_ray.updates.update import EXACT, Update


@dataclass(frozen=True, eq=False)
class Rotation(Update):
    """W' = W R^T, with R = R(Q) block-diagonal and Q skew-symmetric."""

    generator: Tensor
    """[blocks, b(b-1)/2]: the strict upper triangle U of each block, with Q = U - U^T."""
    series: tuple[float, ...] | None
    """The coefficients of Q, Q^2, ... in R - I; None for the exact map R = (I - Q)(I + Q)^-1."""

    @property
    def block_size(self) -> int:
        return (1 + isqrt(1 + 8 * self.generator.shape[1])) // 2

    def offset(self, like: Tensor) -> Tensor:
        """R - I, [blocks, b, b]. Leaving the identity out keeps a small rotation's digits."""
        size = self.block_size
        q = like.new_zeros(len(self.generator), size, size)
        rows, columns = torch.triu_indices(size, size, 1, device=like.device)
        q[:, rows, columns] = self.generator.to(like)
        q = q - q.mT
        if self.series is None:
            return torch.linalg.solve(torch.eye(size, dtype=like.dtype, device=like.device) + q, -2 * q)
        *lower, highest = self.series or (0.0,)
        total = highest * q
        for coefficient in reversed(lower):
            total = torch.baddbmm(q, q, total, beta=coefficient)
        return total

    def delta(self, weight: Tensor) -> Tensor:
        blocks = weight.unflatten(1, (-1, self.block_size)).transpose(0, 1)
        return (blocks @ self.offset(weight).mT).transpose(0, 1).flatten(1)

    def split(self, weight: Tensor, rows: int) -> Iterator["Rotation"]:
        """Every row is rotated alike."""
        return (self for _ in weight.split(rows))

    def turn(self, factor: float) -> "Rotation":
        """Equation 8: R(factor Q)."""
        return replace(self, generator=factor * self.generator)

    def without_blocks(self, dropped: Tensor) -> "Rotation":
        return replace(self, generator=self.generator.masked_fill(dropped[:, None], 0))

    def strength(self, weight: Tensor) -> float:
        """Equation 9, pooled over the directions: rho = 1 - tr(R) / d."""
        return -float(self.offset(EXACT).diagonal(dim1=1, dim2=2).mean())

    def orthogonality_error(self) -> float:
        """The largest ||R^T R - I||_2 of any block."""
        offset = self.offset(torch.empty(0))
        return float(torch.linalg.eigvalsh(offset + offset.mT + offset.mT @ offset).abs().max())

    def project(self, weight: Tensor, basis: Basis) -> Projection:
        """dW = U S C with C = V^T (R^T - I), so everything follows from the k rows of C."""
        moved = self.delta(basis.v.T)
        mixing = linear(moved, basis.v.T)  # v_i^T (R^T - I) v_j
        diagonal = mixing.diagonal()
        energy = (basis.s.square() @ mixing.square()).sqrt()
        return Projection(basis.s * diagonal.abs(), energy, moved.mul_(basis.s[:, None]), (1 + diagonal).abs())

    def fits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == 2 and shape[1] == len(self.generator) * self.block_size
