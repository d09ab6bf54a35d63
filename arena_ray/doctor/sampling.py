"""An engine beside a trainer: it takes the trainer's weights, samples, sleeps and wakes, as in a step of GRPO."""

from pathlib import Path

import torch

from arena_ray.doctor.finding import Measured
from arena_ray.doctor.numerics import TOLERANCES, new_learner, require_close, step
from arena_ray.doctor.specimen import random_rows
from arena_ray.engines.engine import Request
from arena_ray.methods import Method
from arena_ray.models.weights import Weights
from arena_ray.training.episodes import Episode, Opening
from arena_ray.training.learner import Learner
from arena_ray.training.rollouts import Order, Rollouts, RolloutsInTurn
from arena_ray.training.sampler import Sampler
from arena_ray.training.settings import Train
from arena_ray.training.weight_sync import Policy

CONTEXT = 512
REPLIES = {"cuda": (256, 128), "cpu": (16, 32)}  # how many, and how long
COMPARED = 8
MOST_STEPS = 12


def _requests(learner: Learner) -> list[Request]:
    count, length = REPLIES[learner.model.device.type]
    return [Request((*range(16), 16 + seed % 32), length, temperature=1.0, seed=seed) for seed in range(count)]


def _sample(learner: Learner, rollouts: Rollouts, version: str, dtype: str) -> dict[str, float]:
    episodes: dict[int, Episode] = {}
    order = Order(list(map(Opening, _requests(learner))), version, episodes.__setitem__)
    rollouts.begin(order)
    rows = [episodes[place].transcript for place in range(COMPARED)]
    sampled = torch.tensor([logprob for place in range(COMPARED) for logprob in episodes[place].logprobs])
    gap = float((learner.logprobs(rows).cpu() - sampled).abs().mean())
    require_close("the engine's log-probabilities differ from the trainer's", gap, _tolerance(learner, dtype))
    return order.metrics


def _tolerance(learner: Learner, dtype: str) -> float:
    return max(TOLERANCES[dtype], TOLERANCES[learner.settings.dtype])


def _move_far(learner: Learner, distance: float) -> None:
    """Train until the log-probabilities have moved so far that an engine with the old weights cannot pass."""
    rows, watched = (random_rows(CONTEXT, learner.model.config.vocab_size, seed) for seed in range(2))
    before = learner.logprobs(watched)
    for _ in range(MOST_STEPS):
        step(learner, rows, rate=3e-3)
        if (learner.logprobs(watched) - before).abs().mean() > distance:
            return


def _sample_twice(
    method: Method, settings: Train, sampler: Sampler, folder: Path, dtype: str
) -> tuple[Learner, dict[str, float]]:
    """Before and after a large update, with a sleep between. Returns the second round's metrics."""
    learner = new_learner(method, settings)
    rollouts = RolloutsInTurn(Policy(learner, Weights.of_model(folder), getattr(torch, dtype)), sampler)
    _sample(learner, rollouts, "before", dtype)
    _move_far(learner, 4 * _tolerance(learner, dtype))
    return learner, _sample(learner, rollouts, "after", dtype)


def check_engine(method: Method, settings: Train, sampler: Sampler, folder: Path, dtype: str) -> Measured:
    learner, metrics = _sample_twice(method, settings, sampler, folder, dtype)
    rate = sum(request.max_tokens for request in _requests(learner)) / metrics["rollout_seconds"]
    flops = 2 * learner.layout.parameters * rate
    return Measured(f"{rate:,.0f} tokens/s, {flops / 1e12:.3g} TFLOP/s, with sleep and wake", flops)


def check_sync(method: Method, settings: Train, sampler: Sampler, folder: Path, dtype: str) -> Measured:
    _, metrics = _sample_twice(method, settings, sampler, folder, dtype)
    sent = f"{metrics['sync_bytes'] / 1e6:,.2f} MB in {metrics['sync_seconds']:.2g} s"
    return Measured(f"{sent}, {metrics['update_kept']:.1%} of the update kept")
