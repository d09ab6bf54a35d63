"""The mathematics of GRPO and its variants."""

from collections.abc import Sequence
from statistics import fmean, stdev

import torch
from torch import Tensor

from arena_ray.training.settings import Grpo

MOST_KL = 10.0


def advantages(rewards: Sequence[float | None], is_scaled: bool = True) -> list[float]:
    """(r - mean) / (std + 1e-6) within one group, and exactly zero when its rewards are equal.

    A reply whose reward is None has no part in the mean or the deviation, and no advantage.
    """
    known = [reward for reward in rewards if reward is not None]
    if len(set(known)) < 2:
        return [0.0] * len(rewards)
    mean = fmean(known)
    deviation = stdev(known) + 1e-6 if is_scaled else 1.0
    return [0.0 if reward is None else (reward - mean) / deviation for reward in rewards]


def token_shares(lengths: Sequence[int], settings: Grpo) -> list[float]:
    """Returns what one token of each reply counts for in an update's loss. A masked reply has length 0."""
    if settings.divisor == "tokens":
        return [1 / max(1, sum(lengths))] * len(lengths)
    if settings.divisor == "reply":
        return [1 / (len(lengths) * max(1, length)) for length in lengths]
    return [1 / (len(lengths) * settings.max_response_tokens)] * len(lengths)


def clipped_loss(log_ratio: Tensor, advantage: Tensor, settings: Grpo) -> tuple[Tensor, Tensor]:
    """max(-A r, -A clip(r)), at most -A c where A < 0; and which tokens a clip stopped. All are [tokens]."""
    ratio = log_ratio.clamp(-20, 20).exp()
    plain = -advantage * ratio
    clipped = -advantage * ratio.clamp(1 - settings.clip, 1 + (settings.clip_high or settings.clip))
    loss = torch.maximum(plain, clipped)
    loss = torch.where(advantage < 0, torch.minimum(loss, -advantage * settings.dual_clip), loss)
    return loss, loss != plain


def reply_means(values: Tensor, lengths: Sequence[int]) -> Tensor:
    """Puts each reply's mean in place of its tokens' values."""
    return torch.cat([values[:0], *(reply.mean().expand(len(reply)) for reply in values.split(list(lengths)))])


def k3(logprobs: Tensor, reference: Tensor) -> Tensor:
    """An estimate of KL(policy || reference) that is never negative: r - 1 - log r, with r = reference / policy.

    It is capped, since one token that the policy has all but ruled out would otherwise take over the gradient.
    """
    log_ratio = (reference - logprobs).clamp(-20, 20)
    return (log_ratio.expm1() - log_ratio).clamp(max=MOST_KL)


def importance_weight(trainer: Tensor, sampler: Tensor, cap: float) -> Tensor:
    """The truncated correction for tokens that a lower-precision copy of the policy drew."""
    return (trainer - sampler).exp().clamp(max=cap)
