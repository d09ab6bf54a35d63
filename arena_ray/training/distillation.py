"""Distillation rows: text, and what a teacher model expects at each of its supervised positions.

A teacher's distribution is kept as its k likeliest tokens and the mass that remains, so training needs no second model.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from arena_ray.models.chat import Transcript


@dataclass(frozen=True)
class Teacher:
    """A teacher's likeliest tokens and their probabilities, at each supervised position."""

    tokens: Tensor
    """[positions, k]"""
    probabilities: Tensor
    """[positions, k + 1]. The last is that of all other tokens together."""

    @classmethod
    def sure_of(cls, transcript: Transcript, k: int) -> "Teacher":
        """One that expects exactly the transcript's tokens. The KL from it is the cross-entropy."""
        own = torch.tensor([transcript.tokens[position] for position in transcript.supervised])
        tokens = torch.arange(k).repeat(len(own), 1)
        tokens[tokens == own[:, None]] = 0  # so that each row stays distinct when its own token takes the first place
        tokens[:, 0] = own
        return cls(tokens, torch.eye(1, k + 1).expand(len(own), -1))


@dataclass(frozen=True)
class DistillationRow:
    """A text to train on. With no teacher, its own tokens are the targets."""

    transcript: Transcript
    teacher: Teacher | None = None
    """Without one, the transcript's own tokens are taught."""


def divergence(probabilities: Tensor, logprobs: Tensor) -> Tensor:
    """KL(teacher, model) at each position, over the k tokens and the rest."""
    return (torch.xlogy(probabilities, probabilities) - probabilities * logprobs).sum(1)
