"""The paper's retention and adaptation profiles of one weight's update, and what is read off them."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from arena_ray.models.layout import layer_of
from arena_ray.updates import Rotation, Update
from arena_ray.updates.basis import Basis

WINDOW = 5
LANCZOS_FROM = 32
JAGGED_RETENTION = 0.5
"""Independent noise from one index to the next gives about 0.55 to 0.65."""
SPIKY_ENERGY = 0.1
"""Random energy in a rank 8 update gives about 0.18, and in a dense one 0.02 or less."""


@dataclass(frozen=True)
class Spectrum:
    """How one weight's update lies along the singular directions of the base weight."""

    module: Annotated[str, "The linear module"]
    layer: Annotated[int | None, "Its decoder layer", "int32"]
    retention: Annotated[np.ndarray, "The size of u' dW v along each singular pair of the base"]
    energy: Annotated[np.ndarray, "The norm of dW v along each right singular vector"]
    sva: Annotated[np.ndarray | None, "For a rotation, each right singular vector's alignment with its image"]
    retention_fluctuation: Annotated[float, "The mean distance of `retention` from its moving average"]
    energy_fluctuation: Annotated[float, "The mean distance of `energy` from its moving average"]
    retention_relative_fluctuation: Annotated[float, "The fluctuation of `retention`, divided by its mean"]
    energy_relative_fluctuation: Annotated[float, "The fluctuation of `energy`, divided by its mean"]
    mode: Annotated[str | None, "A if only retention is jagged, B if only energy, C if neither, D if both"]
    stable_rank: Annotated[float, "The update's squared Frobenius norm over its largest squared singular value"]
    rho: Annotated[float, "The update's size, relative to the weight's"]
    orthogonality_error: Annotated[float | None, "For a rotation, how far it is from orthogonal"]


def fluctuation(profile: Tensor) -> float:
    """mean |x - moving average of x|, with a centred window that is reflected at the ends."""
    padded = torch.nn.functional.pad(profile.double()[None], (WINDOW // 2, WINDOW // 2), mode="reflect")[0]
    return float((profile - padded.unfold(0, WINDOW, 1).mean(1)).abs().mean())


def mode(retention: float, energy: float) -> str:
    """A: only retention is jagged. B: only energy. C: neither. D: both. Takes fluctuations over their means."""
    return "CBAD"[2 * (retention > JAGGED_RETENTION) + (energy > SPIKY_ENERGY)]


def stable_rank(matrix: Tensor, size: float) -> float:
    """size / ||M||_2^2, where size = ||M||_F^2. Lanczos steps find the one singular value without the others."""
    short = matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T
    if len(short) <= LANCZOS_FROM:
        return size / float(torch.linalg.eigvalsh(short @ short.T)[-1])
    vector = torch.randn(len(short), generator=torch.Generator().manual_seed(0)).to(short)
    vector = vector / vector.norm()
    previous = torch.zeros_like(vector)
    largest = 0.0
    diagonal, beside = [], [0.0]
    while True:
        image = short @ (vector @ short / size)
        diagonal.append(float(image @ vector))
        image = image - diagonal[-1] * vector - beside[-1] * previous
        length = float(image.norm())
        if (exhausted := length <= 1e-6 * max(diagonal)) or len(diagonal) % 8 == 0:
            tridiagonal = torch.tensor(diagonal).double().diag() + torch.tensor(beside[1:]).double().diag(-1)
            earlier = largest
            largest = float(torch.linalg.eigvalsh(tridiagonal)[-1])
            if exhausted or not largest > earlier * (1 + 1e-5):
                return 1 / largest
        beside.append(length)
        vector, previous = image / length, vector


def spectrum(update: Update, weight: Tensor, basis: Basis, module: str) -> Spectrum:
    projection = update.project(weight, basis)
    profiles = projection.retention, projection.energy
    absolute = [fluctuation(profile) for profile in profiles]
    relative = [value / (float(profile.mean()) or 1) for value, profile in zip(absolute, profiles, strict=True)]
    size = float(projection.core.norm(dim=1).square().sum())  # ||dW||_F^2
    rotation = update if isinstance(update, Rotation) else None
    return Spectrum(
        module=module,
        layer=layer_of(module),
        retention=projection.retention.cpu().numpy(),
        energy=projection.energy.cpu().numpy(),
        sva=None if projection.alignment is None else projection.alignment.cpu().numpy(),
        retention_fluctuation=absolute[0],
        energy_fluctuation=absolute[1],
        retention_relative_fluctuation=relative[0],
        energy_relative_fluctuation=relative[1],
        mode=mode(*relative) if size else None,
        stable_rank=stable_rank(projection.core, size) if size else 0.0,
        rho=rotation.strength(weight) if rotation else size / (2 * float(basis.s.square().sum())),
        orthogonality_error=rotation.orthogonality_error() if rotation else None,
    )
