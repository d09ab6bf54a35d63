"""The mathematics of GRPO."""

from collections.abc import Sequence
from statistics import fmean, stdev

import torch
from torch import Tensor


def advantages(rewards: Sequence[float]) -> list[float]:
    """(r - mean) / (std + 1e-6) within one group, and exactly zero when its rewards are equal."""
    if min(rewards) == max(rewards):
        return [0.0] * len(rewards)
    mean, deviation = fmean(rewards), stdev(rewards)
    return [(reward - mean) / (deviation + 1e-6) for reward in rewards]


def clipped_loss(log_ratio: Tensor, advantage: Tensor, clip: float, dual_clip: float) -> tuple[Tensor, Tensor]:
    """max(-A r, -A clip(r)), at most -A c where A < 0; and which tokens a clip stopped. All are [tokens]."""
    ratio = log_ratio.clamp(-20, 20).exp()
    plain = -advantage * ratio
    loss = torch.maximum(plain, -advantage * ratio.clamp(1 - clip, 1 + clip))
    loss = torch.where(advantage < 0, torch.minimum(loss, -advantage * dual_clip), loss)
    return loss, loss != plain


def k3(logprobs: Tensor, reference: Tensor) -> Tensor:
    """An estimate of KL(policy || reference) that is never negative: r - 1 - log r, with r = reference / policy."""
    log_ratio = (reference - logprobs).clamp(-20, 20)
    return log_ratio.expm1() - log_ratio


def importance_weight(trainer: Tensor, sampler: Tensor, cap: float) -> Tensor:
    """The truncated correction for tokens that a lower-precision copy of the policy drew."""
    return (trainer - sampler).exp().clamp(max=cap)
