"""The updates of one step of GRPO, from its graded groups."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from arena_ray.models.chat import Transcript
from arena_ray.training import policy_loss
from arena_ray.training.head import use_chunked_head
from arena_ray.training.learner import Learner, Pass
from arena_ray.training.settings import Grpo
from arena_ray.training.sft import Batch, SupervisedPasses

Reference = Callable[[Sequence[Transcript]], Tensor]
"""Gives the log-probabilities of some replies under the policy before the first update."""
Probe = tuple[Transcript, np.ndarray]
"""A text, with the trainer's log-probabilities of its supervised tokens at temperature 1."""


@dataclass(frozen=True)
class Sample:
    """A reply that the policy wrote, with its reward."""

    transcript: Transcript
    logprobs: np.ndarray
    """The sampler's."""
    truncated: bool
    reward: float | None
    """None where the reward failed, which says nothing of the reply."""
    error: str | None = None
    text: str = ""
    parts: dict[str, float] = field(default_factory=dict)
    """The value of each of several rewards, and of each entry of a reward's mapping."""
    has_answer: bool = True
    """False where a user's function has found none."""
    counts: dict[str, int] = field(default_factory=dict)
    """Of an episode in an environment: its turns, its calls, the calls that failed, and whether it crashed."""


Group = Sequence[Sample]


def first_written(groups: Sequence[Group]) -> Sample:
    """An episode that crashed at its start has no tokens of the model's."""
    return next(sample for group in groups for sample in group if len(sample.logprobs))


@dataclass
class _MicroBatch:
    """A micro-batch, with a value for each of its response tokens."""

    batch: list[Transcript]
    advantage: Tensor
    share: Tensor
    sampler: Tensor
    old: Tensor | None = None
    """None while the weights are still those that sampled, when the pass itself gives it."""
    reference: Tensor | None = None
    reply_log_ratio: Tensor | None = None
    reply_importance: Tensor | None = None


class PolicyUpdate:
    """One loss serves GRPO, DAPO, Dr. GRPO and GSPO. They differ only in its settings."""

    def __init__(self, learner: Learner, settings: Grpo, corrects: bool, reference: Reference | None = None) -> None:
        self._learner = learner
        self._settings = settings
        self._corrects = corrects
        self._reference = reference

    def __call__(self, groups: Sequence[Group], rate: float, anchors: Sequence[Batch] = ()) -> dict[str, float]:
        """Takes an update for each mini-batch of groups. The anchors join each one."""
        learner, size = self._learner, self._settings.mini_batch_size
        self._sums = torch.zeros(4, device=learner.model.device)  # tokens, gap, clipped, KL
        split = [self._micro_batches(groups[start : start + size]) for start in range(0, len(groups), size)]
        if not any(split):  # nothing to learn from, but the sampler is still checked
            sample = first_written(groups)
            gap = learner.logprobs([sample.transcript]).cpu() - torch.from_numpy(sample.logprobs)
            self._sums[:2] = torch.stack([torch.tensor(len(gap)), gap.abs().sum()])
        for number, micro_batches in enumerate(split):
            for micro_batch in micro_batches:
                micro_batch.old = learner.logprobs(micro_batch.batch) if number else None
                micro_batch.reference = self._reference(micro_batch.batch) if self._reference else None
        results = [self._update(micro_batches, anchors, rate) for micro_batches in split]
        seen, gap, clipped, kl = learner.ranks.sum(self._sums).tolist()
        every = sum(len(sample.logprobs) for group in groups for sample in group)
        metrics = {name: fmean(result[name] for result in results) for name in results[0]}
        metrics |= {"logprob_gap": gap / seen, "clip_fraction": clipped / every}
        return metrics | ({"kl": kl / every} if self._reference else {})

    def probe(self, transcript: Transcript) -> Probe:
        """Leaves out a reply's last token, since an engine cannot score a sequence that fills its context."""
        if len(transcript.supervised) > 1:
            length = transcript.supervised[-1]
            spans = tuple((start, min(end, length)) for start, end in transcript.spans if start < length)
            transcript = Transcript(transcript.tokens[:length], spans)
        logprobs = self._learner.losses(Pass([transcript], lambda values, chunk: values))
        return transcript, logprobs.float().cpu().numpy()

    def _update(self, micro_batches: Sequence[_MicroBatch], anchors: Sequence[Batch], rate: float) -> dict[str, float]:
        if self._settings.ratio == "sequence":
            for micro_batch in micro_batches:
                self._take_reply_ratios(micro_batch)
        temperature = self._settings.temperature
        passes = [Pass(x.batch, partial(self._loss, x), temperature=temperature) for x in micro_batches]
        anchored = SupervisedPasses(self._learner, anchors)
        return self._learner.update([*passes, *anchored.passes], rate) | anchored.means()

    def _micro_batches(self, groups: Sequence[Group]) -> list[_MicroBatch]:
        """Without a KL term a sample of zero advantage has no gradient, so it gets no pass."""
        settings = self._settings
        samples = [sample for group in groups for sample in group]
        by_group = (policy_loss.advantages([x.reward for x in group], settings.scale_rewards) for group in groups)
        advantages = [advantage for group in by_group for advantage in group]
        lengths = [0 if settings.mask_truncated and x.truncated else len(x.logprobs) for x in samples]
        shares = policy_loss.token_shares(lengths, settings)
        trained = [place for place, length in enumerate(lengths) if length and (advantages[place] or self._reference)]
        micro_batches = []
        for indices in self._learner.micro_batches([samples[place].transcript for place in trained]):
            places = [trained[index] for index in indices]
            micro_batch = _MicroBatch(
                batch=[samples[place].transcript for place in places],
                advantage=self._per_token([np.full(lengths[place], advantages[place]) for place in places]),
                share=self._per_token([np.full(lengths[place], shares[place]) for place in places]),
                sampler=self._per_token([samples[place].logprobs for place in places]),
            )
            micro_batches.append(micro_batch)
        return micro_batches

    def _per_token(self, values: list[np.ndarray]) -> Tensor:
        return torch.tensor(np.concatenate([[], *values]), dtype=torch.float32, device=self._learner.model.device)

    def _take_reply_ratios(self, micro_batch: _MicroBatch) -> None:
        """The loss sees a chunk of tokens at a time, so a whole reply's ratio takes a pass of its own beforehand."""
        now = self._learner.logprobs(micro_batch.batch)
        old = now if micro_batch.old is None else micro_batch.old
        lengths = [len(transcript.supervised) for transcript in micro_batch.batch]
        importance = policy_loss.importance_weight(old, micro_batch.sampler, self._settings.importance_cap)
        micro_batch.reply_log_ratio = policy_loss.reply_means(now - old, lengths)
        micro_batch.reply_importance = policy_loss.reply_means(importance, lengths)

    def _loss(self, micro_batch: _MicroBatch, logprobs: Tensor, chunk: slice) -> Tensor:
        settings, sampler = self._settings, micro_batch.sampler[chunk]
        old = logprobs.detach() if micro_batch.old is None else micro_batch.old[chunk]
        if micro_batch.reply_log_ratio is None or micro_batch.reply_importance is None:
            log_ratio = logprobs - old
            importance = policy_loss.importance_weight(old, sampler, settings.importance_cap)
        else:  # each token has its reply's ratio and its own gradient, and those add up to the gradient of that ratio
            log_ratio = micro_batch.reply_log_ratio[chunk] + logprobs - logprobs.detach()
            importance = micro_batch.reply_importance[chunk]
        loss, clipped = policy_loss.clipped_loss(log_ratio, micro_batch.advantage[chunk], settings)
        if self._corrects:
            loss = loss * importance
        kl = torch.zeros_like(old)
        if micro_batch.reference is not None:
            kl = policy_loss.k3(logprobs, micro_batch.reference[chunk])
        self._sums += torch.stack([torch.ones_like(old), (old - sampler).abs(), clipped.float(), kl.detach()]).sum(1)
        return micro_batch.share[chunk] * (loss + settings.kl * kl)


def reference_policy(learner: Learner, load_base: Callable[[], Any]) -> Reference:
    """Returns the policy before the first update. It is the first values of what trains, or under ZeRO a copy."""
    if learner.zero:
        model = load_base().requires_grad_(False)
        for name, tensor in learner.optimizer.weights():
            model.get_parameter(name).copy_(tensor)
        use_chunked_head(model)
        return partial(learner.logprobs, model=model)
    first = {name: tensor.clone() for name, tensor in learner.optimizer.weights()}

    def reference(batch: Sequence[Transcript]) -> Tensor:
        with learner.swapped(first):
            return learner.logprobs(batch)

    return reference
