"""A supervised update: the weighted sum of several terms, each the mean loss over its own batch's tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from arena_ray.models.chat import Transcript
from arena_ray.training.distillation import DistillationRow, Teacher, divergence
from arena_ray.training.learner import Learner, Pass
from arena_ray.training.steps import Step, Stepper


@dataclass(frozen=True)
class Batch:
    """The rows that one term gives to a step. A row that is a conversation can have several texts."""

    rows: Sequence[Sequence[DistillationRow]]
    weight: float = 1.0
    metric: str = "loss"

    @classmethod
    def of(cls, transcripts: Sequence[Transcript], metric: str = "loss") -> Self:
        return cls([[DistillationRow(transcript)] for transcript in transcripts], metric=metric)


class _Text(NamedTuple):
    """A row of a batch, with the term that it belongs to and its share of that term's loss."""

    row: DistillationRow
    term: int
    """The place of its batch."""
    share: float
    """What each of its tokens counts for in its term's mean."""


class SupervisedPasses:
    """This rank's passes over some terms' batches. They share passes, which on small batches is far cheaper."""

    def __init__(self, learner: Learner, batches: Sequence[Batch], first_in_pairs: bool = False) -> None:
        self._learner, self._batches = learner, batches
        texts: list[_Text] = []
        for term, batch in enumerate(batches):
            texts += _texts(batch, term, 2 if first_in_pairs and term == 0 else len(batch.rows))
        self.tokens = sum(len(text.row.transcript.tokens) for text in texts)
        self._means = torch.zeros(len(batches), device=learner.model.device)
        weights = [batch.weight for batch in batches]
        micro_batches = learner.micro_batches([text.row.transcript for text in texts]) if texts else []
        self.passes = [_pass([texts[index] for index in indices], weights, self._means) for indices in micro_batches]

    def means(self) -> dict[str, float]:
        """Returns each term's mean loss by its metric, once the passes have run."""
        if not self._batches:
            return {}
        means = self._learner.ranks.sum(self._means).tolist()
        return {batch.metric: mean for batch, mean in zip(self._batches, means, strict=True)}


def update(learner: Learner, batches: Sequence[Batch], rate: float) -> dict[str, float]:
    """Takes one optimiser step."""
    supervised = SupervisedPasses(learner, batches, getattr(learner.settings, "loss", None) == "pairs")
    metrics = learner.update(supervised.passes, rate)
    if len(batches) > 1:
        metrics |= supervised.means()
    return metrics | {"tokens": supervised.tokens}


def measure(learner: Learner, batch: Batch) -> dict[str, float]:
    """Returns the mean loss on rows that are not trained on, by its metric. It is taken without dropout."""
    learner.model.eval()
    supervised = SupervisedPasses(learner, [batch])
    for micro_batch in supervised.passes:
        learner.losses(micro_batch)
    learner.model.train()
    return supervised.means()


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


class SupervisedStepper(Stepper):
    """Takes one update for each step's batches."""

    def __init__(self, learner: Learner, batches: Callable[[int], Sequence[Batch]]) -> None:
        self._learner, self._batches = learner, batches

    def step(self, step: int, rate: float) -> Step:
        return Step(update(self._learner, self._batches(step), rate))
