"""How far an update moves a module's activations. Rows are tokens: inputs are [n, in] and outputs [n, out]."""

import torch
from torch import Tensor


def drift(inputs: Tensor, weight: Tensor, delta: Tensor) -> dict[str, float]:
    """E||dW h||^2 on the base's inputs h; that over E||W h||^2; and that over ||dW||_F^2 E||h||^2."""
    moved, whole, size = (float(x.square().sum(1).mean()) for x in (inputs @ delta.T, inputs @ weight.T, inputs))
    aimed = moved / (float(delta.square().sum()) * size) if moved else 0.0
    return {"drift": moved, "relative_drift": moved / whole, "directional_drift": aimed}


def _centred(x: Tensor) -> Tensor:
    return x.double() - x.double().mean(0)


def procrustes_residual(base: Tensor, tuned: Tensor) -> float:
    """min over orthogonal R of ||X1 R - X0|| / ||X0||, centred."""
    x0 = _centred(base)
    x1 = _centred(tuned)
    if x0.shape[1] > len(x0):  # the rows span at most n directions
        x0, x1 = (torch.linalg.qr(x.T, mode="r").R.T for x in (x0, x1))
    gap = x0.square().sum() + x1.square().sum() - 2 * torch.linalg.svdvals(x1.T @ x0).sum()
    return float(gap.clamp(min=0).sqrt() / x0.norm())


def gram_distortion(base: Tensor, tuned: Tensor) -> float:
    """||Z1 Z1^T - Z0 Z0^T|| / ||Z0 Z0^T||, with the rows of Z of unit length."""
    z0, z1 = (torch.nn.functional.normalize(x.double(), dim=1) for x in (base, tuned))
    gram = z0 @ z0.T
    return float((z1 @ z1.T - gram).norm() / gram.norm())


def cka(base: Tensor, tuned: Tensor) -> float:
    """Linear centred kernel alignment."""
    g0, g1 = (x @ x.T for x in map(_centred, (base, tuned)))
    return float((g0 * g1).sum() / (g0.norm() * g1.norm()))


def divergence(base: Tensor, tuned: Tensor) -> float:
    """KL(base || tuned) in nats a token, exact over the vocabulary, from log-probabilities [n, vocabulary]."""
    return max(0.0, float((base.exp() * (base - tuned)).sum(1).mean()))
