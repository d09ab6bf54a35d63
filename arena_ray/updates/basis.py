"""The singular basis of a base weight, and an update's coordinates in it."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Basis:
    """W = U diag(S) V^T, thin, with k = min(out, in) and S falling."""

    u: Tensor  # [out, k]
    s: Tensor  # [k]
    v: Tensor  # [in, k]

    @classmethod
    def of(cls, weight: Tensor) -> "Basis":
        """Computed in float64 and kept in fp32, since near-ties mix the vectors of an fp32 decomposition.

        The smaller Gram matrix gives it several times faster than an SVD, unless W is close to singular.
        """
        wide = weight.shape[0] <= weight.shape[1]
        matrix = weight.double() if wide else weight.double().T
        values, left = torch.linalg.eigh(matrix @ matrix.T)
        if values[0] > 1e-11 * values[-1]:
            s = values.flip(0).sqrt()
            left = left.flip(1)
            right = matrix.T @ left / s
        else:
            left, s, right = torch.linalg.svd(matrix, full_matrices=False)
            right = right.T
        u, v = (left, right) if wide else (right, left)
        return cls(u.float().contiguous(), s.float(), v.float().contiguous())


@dataclass(frozen=True)
class Projection:
    """An update as it is seen along the singular directions of the base weight."""

    retention: Tensor
    """|u_i^T dW v_i|: the change of the paper's equation 1."""
    energy: Tensor
    """||dW v_i||: equation 2."""
    core: Tensor
    """A matrix with the singular values of dW, and no larger."""
    alignment: Tensor | None = None
    """|cos| between v_i before and after, for a rotation."""
