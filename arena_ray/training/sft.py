"""Supervised fine-tuning: the mean loss over a batch's response tokens, plus that over an anchor's, weighted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from arena_ray.models.chat import Transcript
from arena_ray.training.distillation import DistillationRow, Teacher, divergence
from arena_ray.training.learner import Learner, Pass


@dataclass(frozen=True)
class AnchorTerm:
    rows_of_anchor: Callable[[int], Sequence[DistillationRow]]
    weight: float


class SftObjective:
    """A row is transcripts to imitate or, in a repair, texts of the tuned model's."""

    def __init__(
        self,
        learner: Learner,
        row: Callable[[int], Sequence[Transcript | DistillationRow]],
        anchor: AnchorTerm | None = None,
    ) -> None:
        self._learner, self._row, self._anchor = learner, row, anchor

    def step(self, step: int, rows: Sequence[int], rate: float) -> dict[str, float]:
        """Both terms share their passes, which on a small batch costs far less than passes of their own."""
        by_row = [
            [one if isinstance(one, DistillationRow) else DistillationRow(one) for one in self._row(row)]
            for row in rows
        ]
        task = [one for row in by_row for one in row]
        anchors = self._anchor.rows_of_anchor(step) if self._anchor else ()
        tokens, anchor_tokens = (sum(len(one.transcript.supervised) for one in term) for term in (task, anchors))
        anchor_weight = self._anchor.weight * tokens / anchor_tokens if self._anchor else 0.0
        texts, weights = [*task, *anchors], self._weights(by_row, tokens) + [anchor_weight] * len(anchors)
        self._sums = torch.zeros(2, device=self._learner.model.device)  # of the task's losses and of the anchor's
        passes = [
            self._pass([texts[i] for i in indices], [(weights[i], i >= len(task)) for i in indices])
            for indices in self._learner.micro_batches([one.transcript for one in texts])
        ]
        metrics = self._learner.update(passes, tokens, rate)
        if self._anchor:
            of_task, of_anchor = self._learner.ranks.sum(self._sums).tolist()
            metrics |= {"loss": of_task / tokens, "anchor_loss": of_anchor / anchor_tokens}
        return metrics | {"tokens": sum(len(one.transcript.tokens) for one in texts)}

    def _weights(self, by_row: Sequence[Sequence[DistillationRow]], tokens: int) -> list[float]:
        """Of each of the task's texts. Every group of rows counts the same, and within it every token."""
        size = 2 if getattr(self._learner.settings, "loss", None) == "pairs" else len(by_row)
        groups = [[one for row in by_row[start : start + size] for one in row] for start in range(0, len(by_row), size)]
        counts = [sum(len(one.transcript.supervised) for one in group) for group in groups]
        return [tokens / (len(groups) * count) for group, count in zip(groups, counts, strict=True) for _ in group]

    def _pass(self, texts: Sequence[DistillationRow], terms: Sequence[tuple[float, bool]]) -> Pass:
        """`terms` gives each text's weight, and whether it is an anchor's."""
        batch, device = [one.transcript for one in texts], self._learner.model.device
        lengths = torch.tensor([len(one.supervised) for one in batch], dtype=torch.long)
        weights, is_anchor = torch.tensor(terms).view(-1, 2).repeat_interleave(lengths, 0).to(device).unbind(1)
        targets = probabilities = None
        if k := max((one.teacher.tokens.shape[1] for one in texts if one.teacher), default=0):
            teachers = [one.teacher or Teacher.sure_of(one.transcript, k) for one in texts]
            targets = torch.cat([teacher.tokens for teacher in teachers])
            probabilities = torch.cat([teacher.probabilities for teacher in teachers]).to(device)

        def loss(logprobs: Tensor, chunk: slice) -> Tensor:
            losses = -logprobs if probabilities is None else divergence(probabilities[chunk], logprobs)
            counted = torch.where(is_anchor[chunk].bool(), 1, weights[chunk]) * losses.detach()
            self._sums.index_add_(0, is_anchor[chunk].long(), counted)
            return weights[chunk] * losses

        return Pass(batch, loss, targets)


def validation_loss(learner: Learner, batch: Sequence[Transcript]) -> float:
    """The same mean on rows that are not trained on, without dropout."""
    learner.model.eval()
    passes = [learner.logprobs([batch[index] for index in indices]).sum() for indices in learner.micro_batches(batch)]
    learner.model.train()
    total = learner.ranks.sum(sum(passes, torch.zeros((), device=learner.model.device)))
    return -float(total) / sum(len(transcript.supervised) for transcript in batch)
