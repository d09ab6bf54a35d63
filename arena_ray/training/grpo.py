"""GRPO: sample a group of replies to each prompt, and move towards those that beat their group."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from math import isnan, nan
from statistics import fmean
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from arena_ray.engines.engine import Completion, Request
from arena_ray.models.chat import Transcript
from arena_ray.store.keys import seed_of
from arena_ray.tasks.grading_pool import GradingError, UnscoredError
from arena_ray.training import policy_loss
from arena_ray.training.head import use_chunked_head
from arena_ray.training.learner import Learner, Pass, StoppedError
from arena_ray.training.rollout import Rollouts
from arena_ray.training.settings import Grpo


class Prompts(Protocol):
    stop: tuple[int, ...]

    def tokens(self, row: int) -> tuple[int, ...]: ...
    def reward(self, row: int, completion: Completion) -> Future[float]: ...


@dataclass(frozen=True)
class Sample:
    transcript: Transcript
    logprobs: np.ndarray
    """The sampler's."""
    truncated: bool
    reward: float
    error: str | None = None


@dataclass
class _MicroBatch:
    """A micro-batch, with a value for each of its response tokens."""

    batch: list[Transcript]
    advantage: Tensor
    sampler: Tensor
    old: Tensor | None = None
    """None while the weights are still those that sampled, when the pass itself gives it."""
    reference: Tensor | None = None


class PolicyUpdate:
    """The updates of one step, from its graded groups."""

    def __init__(
        self,
        learner: Learner,
        settings: Grpo,
        corrects: bool,
        reference: Callable[[Sequence[Transcript]], Tensor] | None = None,
    ) -> None:
        self._learner, self._settings, self._corrects, self._reference = learner, settings, corrects, reference

    def __call__(self, groups: Sequence[Sequence[Sample]], rate: float) -> dict[str, float]:
        learner, size = self._learner, self._settings.mini_batch_size
        self._sums = torch.zeros(4, device=learner.model.device)  # tokens, gap, clipped, KL
        mini_batches = [groups[start : start + size] for start in range(0, len(groups), size)]
        split = [self._micro_batches(mini_batch) for mini_batch in mini_batches]
        if not any(split):  # nothing to learn from, but the sampler is still checked
            sample = groups[0][0]
            gap = learner.logprobs([sample.transcript]).cpu() - torch.from_numpy(sample.logprobs)
            self._sums[:2] = torch.stack([torch.tensor(len(gap)), gap.abs().sum()])
        for number, passes in enumerate(split):
            for one in passes:
                one.old = learner.logprobs(one.batch) if number else None
                one.reference = self._reference(one.batch) if self._reference else None
        results = []
        for mini_batch, passes in zip(mini_batches, split, strict=True):
            tokens = sum(len(sample.logprobs) for group in mini_batch for sample in group)
            results.append(learner.update([Pass(one.batch, partial(self._loss, one)) for one in passes], tokens, rate))
        seen, gap, clipped, kl = learner.ranks.sum(self._sums).tolist()
        every = sum(len(sample.logprobs) for group in groups for sample in group)
        metrics = {name: fmean(result[name] for result in results) for name in results[0]}
        metrics |= {"logprob_gap": gap / seen, "clip_fraction": clipped / every}
        return metrics | ({"kl": kl / every} if self._reference else {})

    def _micro_batches(self, groups: Sequence[Sequence[Sample]]) -> list[_MicroBatch]:
        """Without a KL term a sample of zero advantage has no gradient, so it gets no pass."""
        scored = [
            (sample, advantage)
            for group in groups
            for sample, advantage in zip(group, policy_loss.advantages([one.reward for one in group]), strict=True)
            if advantage or self._reference
        ]
        passes = []
        for indices in self._learner.micro_batches([sample.transcript for sample, _ in scored]):
            chosen = [scored[index] for index in indices]
            advantage = self._per_token([np.full(len(sample.logprobs), value) for sample, value in chosen])
            sampler = self._per_token([sample.logprobs for sample, _ in chosen])
            passes.append(_MicroBatch([sample.transcript for sample, _ in chosen], advantage, sampler))
        return passes

    def _per_token(self, values: list[np.ndarray]) -> Tensor:
        return torch.tensor(np.concatenate([[], *values]), dtype=torch.float32, device=self._learner.model.device)

    def _loss(self, one: _MicroBatch, logprobs: Tensor, chunk: slice) -> Tensor:
        settings, sampler = self._settings, one.sampler[chunk]
        old = logprobs.detach() if one.old is None else one.old[chunk]
        loss, clipped = policy_loss.clipped_loss(
            logprobs - old, one.advantage[chunk], settings.clip, settings.dual_clip
        )
        if self._corrects:
            loss = loss * policy_loss.importance_weight(old, sampler, settings.importance_cap)
        kl = torch.zeros_like(old) if one.reference is None else policy_loss.k3(logprobs, one.reference[chunk])
        self._sums += torch.stack([torch.ones_like(old), (old - sampler).abs(), clipped.float(), kl.detach()]).sum(1)
        return loss + settings.kl * kl


class GrpoStepper:
    """Takes the steps of GRPO: it samples and grades a group for each prompt, and updates the policy on them."""

    def __init__(
        self, learner: Learner, settings: Grpo, prompts: Prompts, rollouts: Rollouts, update: PolicyUpdate, seed: int
    ) -> None:
        self._ranks, self._settings, self._seed = learner.ranks, settings, seed
        self._prompts, self._rollouts, self._update = prompts, rollouts, update

    def step(self, step: int, rows: Sequence[int], rate: float) -> dict[str, float]:
        groups, metrics = self._sample(step, rows)
        groups = list(map(_with_unscored_at_the_mean, groups))
        samples = [sample for group in groups for sample in group]
        if all(sample.error for sample in samples):
            raise StoppedError(f"the reward failed on every reply of step {step}: {samples[0].error}")
        started = time.perf_counter()
        metrics |= self._update(groups, rate)
        if not metrics["logprob_gap"] <= self._settings.max_logprob_gap:
            raise StoppedError(
                f"at step {step} the sampler's log-probabilities are {metrics['logprob_gap']:.3g} from the trainer's, "
                f"past max_logprob_gap={self._settings.max_logprob_gap:g}: the engine is not running the trained policy"
            )
        logprobs = np.concatenate([sample.logprobs for sample in samples])
        return metrics | {
            "train_seconds": time.perf_counter() - started,
            "reward": fmean(sample.reward for sample in samples),
            "response_length": len(logprobs) / len(samples),
            "truncated": fmean(sample.truncated for sample in samples),
            "grader_errors": fmean(bool(sample.error) for sample in samples),
            "equal_reward_groups": fmean(len({sample.reward for sample in group}) == 1 for group in groups),
            "entropy": -float(logprobs.mean()),  # estimated from the tokens drawn
        }

    def _sample(self, step: int, rows: Sequence[int]) -> tuple[list[list[Sample]], dict[str, float]]:
        """Each rank samples its share of the prompts; all of them get every group."""
        settings, ranks, size = self._settings, self._ranks, self._settings.group_size
        mine = [(row, draw) for row in rows[ranks.rank :: ranks.size] for draw in range(size)]
        requests = [
            Request(
                self._prompts.tokens(row),
                settings.max_response_tokens,
                self._prompts.stop,
                settings.temperature,
                seed_of("rollout", self._seed, step, row, draw),
            )
            for row, draw in mine
        ]
        replies = self._rollouts.collect(requests, str(step - 1), lambda i, one: self._prompts.reward(mine[i][0], one))
        started = time.perf_counter()
        samples = [_graded(request, *reply) for request, reply in zip(requests, replies, strict=True)]
        metrics = self._rollouts.metrics | {"grading_seconds": time.perf_counter() - started}
        shares = ranks.gather(samples)
        places = [divmod(place, ranks.size) for place in range(len(rows))]
        return [shares[rank][group * size : (group + 1) * size] for group, rank in places], metrics


def _graded(request: Request, completion: Completion, reward: Future[float]) -> Sample:
    transcript = Transcript.of_reply(request.prompt, completion.tokens)
    logprobs = np.array(completion.logprobs, dtype=np.float32)
    try:
        return Sample(transcript, logprobs, completion.truncated, reward.result())
    except GradingError as error:
        return Sample(
            transcript, logprobs, completion.truncated, nan if isinstance(error, UnscoredError) else 0.0, str(error)
        )


def _with_unscored_at_the_mean(group: list[Sample]) -> list[Sample]:
    """So that they have no advantage."""
    mean = fmean([sample.reward for sample in group if not isnan(sample.reward)] or [0])
    return [replace(sample, reward=mean) if isnan(sample.reward) else sample for sample in group]


def reference_policy(learner: Learner, load_base: Callable[[], Any]) -> Callable[[Sequence[Transcript]], Tensor]:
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
