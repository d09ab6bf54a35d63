"""Supervised fine-tuning: the mean cross-entropy of the whole batch's response tokens."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from arena_ray.models.chat import Transcript
from arena_ray.training.learner import Learner


def cross_entropy(logprobs: Tensor, chunk: slice) -> Tensor:
    return -logprobs


class SftObjective:
    def __init__(self, learner: Learner, transcripts: Callable[[int], Sequence[Transcript]]) -> None:
        self._learner, self._transcripts = learner, transcripts

    def step(self, step: int, rows: Sequence[int], rate: float) -> dict[str, float]:
        batch = [transcript for row in rows for transcript in self._transcripts(row)]
        tokens = sum(end - start for transcript in batch for start, end in transcript.spans)
        passes = [([batch[index] for index in indices], cross_entropy) for indices in self._learner.deal(batch)]
        return self._learner.update(passes, tokens, rate) | {"tokens": sum(len(one.tokens) for one in batch)}


def validation_loss(learner: Learner, batch: Sequence[Transcript]) -> float:
    """The same mean on rows that are not trained on, without dropout."""
    learner.model.eval()
    passes = [learner.logprobs([batch[index] for index in indices]).sum() for indices in learner.deal(batch)]
    learner.model.train()
    total = learner.ranks.sum(sum(passes, torch.zeros((), device=learner.model.device)))
    return -float(total) / sum(len(transcript.supervised) for transcript in batch)
