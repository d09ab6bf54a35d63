"""The trainer's side of sampling: it orders a step's episodes from the policy as it is, and collects them later."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch

from arena_ray.errors import ArenaError
from arena_ray.training.episodes import Episode, Opening
from arena_ray.training.policy_update import Probe
from arena_ray.training.ranks import Ranks
from arena_ray.training.sampler import Sampler, SamplerLostError
from arena_ray.training.weight_sync import Link, Policy

ATTEMPTS = 4


@dataclass(eq=False)
class Order:
    """The episodes of one step, which are all sampled by one version of the weights."""

    openings: Sequence[Opening]
    version: str
    on_episode: Callable[[int, Episode], None]
    """It is called once for each opening, with its place."""
    probe: Probe | None = None
    """It is of this version. Each engine's log-probabilities are held against it."""
    metrics: dict[str, float] = field(default_factory=lambda: {"sync_seconds": 0, "rollout_seconds": 0})
    done: set[int] = field(default_factory=set)

    def play(self, sampler: Sampler, places: Sequence[int]) -> None:
        """Has a sampler that holds this version play some of the openings."""
        if self.probe:
            transcript, expected = self.probe
            gap = float(np.abs(np.array(sampler.logprobs(transcript)) - expected).mean())
            self.metrics["logprob_gap"] = float(np.maximum(gap, self.metrics.get("logprob_gap", 0)))
        for index, episode in sampler.play([self.openings[place] for place in places]):
            if episode.version != self.version:
                raise ArenaError(f"a rollout came from weights {episode.version}, not {self.version}")
            self.on_episode(places[index], episode)
            self.done.add(places[index])


class Rollouts(ABC):
    """Every rank calls each method together."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._ranks = Ranks()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        return

    @abstractmethod
    def share(self, prompts: int) -> range:
        """Returns the places of the prompts that this rank has sampled."""

    @abstractmethod
    def begin(self, order: Order) -> None:
        """The trainer may change its weights once this returns."""

    @abstractmethod
    def wait(self, order: Order) -> None:
        """Returns once all its episodes have ended."""


class RolloutsInTurn(Rollouts):
    """Each rank has an engine on its own GPU, which samples while the rank waits, and then sleeps."""

    def __init__(self, policy: Policy, sampler: Sampler) -> None:
        super().__init__(policy)
        self._sampler = sampler
        self._link = Link(sampler)

    def share(self, prompts: int) -> range:
        return range(self._ranks.rank, prompts, self._ranks.size)

    def begin(self, order: Order) -> None:
        torch.cuda.empty_cache()
        for _ in range(ATTEMPTS):
            # Gathering ZeRO's weights takes every rank, so all go round again if any lost its engine.
            if all(self._ranks.gather(self._survives(order))):
                return
        raise ArenaError(f"a rollout engine died {ATTEMPTS} times in one step")

    def wait(self, order: Order) -> None:
        """`begin` has sampled them."""

    def _survives(self, order: Order) -> bool:
        calls = self._policy.calls(order.version, self._sampler.takes_disk_form)
        try:
            started = time.perf_counter()
            self._sampler.get_ready()
            sent = self._link.send(calls)
            order.metrics |= {"update_kept": self._policy.kept} | sent
            synced = time.perf_counter()
            order.metrics["sync_seconds"] += synced - started
            order.play(self._sampler, [place for place in range(len(order.openings)) if place not in order.done])
            self._sampler.sleep()
            order.metrics["rollout_seconds"] += time.perf_counter() - synced
        except SamplerLostError:
            deque(calls, maxlen=0)  # the other ranks are still gathering
            self._link = Link(self._sampler)
            return False
        return True
