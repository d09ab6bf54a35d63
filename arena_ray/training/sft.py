"""A supervised update: the weighted sum of several terms, each the mean loss over its own batch's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from arena_ray.models.chat import Transcript
from arena_ray.training.distillation import DistillationRow, Teacher, divergence
from arena_ray.training.learner import Learner, Pass


@dataclass(frozen=True)
class Batch:
    """The rows that one term gives to a step. A row that is a conversation can have several texts."""

    rows: Sequence[Sequence[DistillationRow]]
    weight: float = 1.0
    metric: str = "loss"

    @classmethod
    def of(cls, transcripts: Sequence[Transcript]) -> Self:
        return cls([[DistillationRow(transcript)] for transcript in transcripts])


class _Text(NamedTuple):
    row: DistillationRow
    term: int
    """The place of its batch."""
    share: float
    """What each of its tokens counts for in its term's mean."""


def update(learner: Learner, batches: Sequence[Batch], rate: float) -> dict[str, float]:
    """Takes one optimiser step. The terms share their passes, which on small batches is far cheaper."""
    first, *others = batches
    rows_a_group = 2 if getattr(learner.settings, "loss", None) == "pairs" else len(first.rows)
    texts = _texts(first, 0, rows_a_group)
    for term, batch in enumerate(others, 1):
        texts += _texts(batch, term, len(batch.rows))
    tokens = _supervised_tokens([text.row for text in texts if text.term == 0])
    weights = [batch.weight * tokens for batch in batches]  # the learner divides by the tokens
    means = torch.zeros(len(batches), device=learner.model.device)
    micro_batches = learner.micro_batches([text.row.transcript for text in texts])
    passes = [_pass([texts[index] for index in indices], weights, means) for indices in micro_batches]
    metrics = learner.update(passes, tokens, rate)
    if others:
        metrics |= zip([batch.metric for batch in batches], learner.ranks.sum(means).tolist(), strict=True)
    return metrics | {"tokens": sum(len(text.row.transcript.tokens) for text in texts)}


def _supervised_tokens(rows: Sequence[DistillationRow]) -> int:
    return sum(len(row.transcript.supervised) for row in rows)


def _texts(batch: Batch, term: int, rows_a_group: int) -> list[_Text]:
    """Every group of rows counts the same, and within a group so does every token."""
    starts = range(0, len(batch.rows), rows_a_group)
    texts = []
    for start in starts:
        group = [text for row in batch.rows[start : start + rows_a_group] for text in row]
        share = 1 / (len(starts) * _supervised_tokens(group))
        texts += [_Text(row, term, share) for row in group]
    return texts


def _pass(texts: Sequence[_Text], term_weights: Sequence[float], means: Tensor) -> Pass:
    """Returns one forward and backward pass. It adds its part of each term's mean loss to `means`."""
    transcripts = [text.row.transcript for text in texts]
    lengths = torch.tensor([len(transcript.supervised) for transcript in transcripts], dtype=torch.long)

    def by_token(values: list[float], dtype: torch.dtype) -> Tensor:
        return torch.tensor(values, dtype=dtype).repeat_interleave(lengths).to(means.device)

    terms = by_token([text.term for text in texts], torch.long)
    shares = by_token([text.share for text in texts], torch.float32)
    weights = by_token([term_weights[text.term] * text.share for text in texts], torch.float32)
    targets = probabilities = None
    top_k = max((text.row.teacher.tokens.shape[1] for text in texts if text.row.teacher), default=0)
    if top_k:
        teachers = [text.row.teacher or Teacher.sure_of(text.row.transcript, top_k) for text in texts]
        targets = torch.cat([teacher.tokens for teacher in teachers])
        probabilities = torch.cat([teacher.probabilities for teacher in teachers]).to(means.device)

    def loss(logprobs: Tensor, chunk: slice) -> Tensor:
        losses = -logprobs if probabilities is None else divergence(probabilities[chunk], logprobs)
        means.index_add_(0, terms[chunk], shares[chunk] * losses.detach())
        return weights[chunk] * losses

    return Pass(transcripts, loss, targets)


def validation_loss(learner: Learner, batch: Sequence[Transcript]) -> float:
    """Returns the mean loss on rows that are not trained on, without dropout."""
    learner.model.eval()
    passes = [learner.logprobs([batch[index] for index in indices]).sum() for indices in learner.micro_batches(batch)]
    learner.model.train()
    total = learner.ranks.sum(sum(passes, torch.zeros((), device=learner.model.device)))
    return -float(total) / sum(len(transcript.supervised) for transcript in batch)
