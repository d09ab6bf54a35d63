"""Rollouts beside training, on engines that have GPUs of their own. They may come and go while the run goes on."""

import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from threading import Condition, Thread

from arena_ray.errors import ArenaError
from arena_ray.training.rollouts import ATTEMPTS, Order, Rollouts
from arena_ray.training.sampler import Sampler, SamplerLostError
from arena_ray.training.weight_sync import Call, Link, Policy

PATIENCE_SECONDS = 1800
"""A trainer that has had no engine for so long gives its own GPUs up, in case they are what others wait for."""


class NoEngineError(ArenaError):
    """The job may be started again."""


@dataclass(eq=False)
class _Open:
    """An order that has not been collected. It keeps its weights, so that any engine can take its episodes over."""

    order: Order
    weights: Sequence[Call]
    waiting: deque[int]
    began: float = field(default_factory=time.perf_counter)
    losses: int = 0


class Fleet(Rollouts):
    """The first rank drives each engine from a thread. An engine that is free takes a share of the oldest order."""

    def __init__(self, policy: Policy, samplers: Sequence[Sampler], lag: int) -> None:
        """Only the first rank has samplers."""
        super().__init__(policy)
        self._samplers, self._lag = samplers, lag
        self._open: list[_Open] = []
        self._ready: set[int] = set()
        self._fault: Exception | None = None
        self._is_closed = False
        self._changed = Condition()
        for number in range(len(samplers)):
            Thread(target=self._drive, args=(number,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def share(self, prompts: int) -> range:
        return range(prompts if self._samplers else 0)

    def begin(self, order: Order) -> None:
        if not self._samplers:
            return self._policy.follow()
        started = time.perf_counter()
        weights = [call.lasting() for call in self._policy.calls(order.version, self._samplers[0].takes_disk_form)]
        order.metrics |= {"sync_seconds": time.perf_counter() - started, "update_kept": self._policy.kept}
        with self._changed:
            self._open.append(_Open(order, weights, deque(range(len(order.openings)))))
            self._changed.notify_all()

    def wait(self, order: Order) -> None:
        def is_settled() -> bool:
            return len(order.done) == len(order.openings) or self._fault is not None

        with self._changed:
            while not self._changed.wait_for(is_settled, PATIENCE_SECONDS):
                if not self._ready:
                    raise NoEngineError(f"no rollout engine has had a GPU for {PATIENCE_SECONDS // 60} minutes")
            if self._fault:
                raise self._fault
            self._open = [entry for entry in self._open if entry.order is not order]

    def _drive(self, number: int) -> None:
        losses = 0
        while not self._is_closed and self._fault is None:
            try:
                self._samplers[number].get_ready()
                losses = 0
                self._serve(number)
            except SamplerLostError:
                losses += 1
                if losses == ATTEMPTS:
                    self._fault = ArenaError(f"a rollout engine died {ATTEMPTS} times as it started")
            except Exception as error:
                self._fault = self._fault or error
            with self._changed:
                self._ready.discard(number)
                self._changed.notify_all()

    def _serve(self, number: int) -> None:
        """Until the fleet is closed or the engine is lost. What it then leaves unplayed goes to the others."""
        sampler = self._samplers[number]
        link = Link(sampler)
        version = None
        while taken := self._take(number):
            entry, places = taken
            order = entry.order
            try:
                if version != order.version:
                    order.metrics |= link.send(entry.weights)
                    version = order.version
                order.play(sampler, places)
            except SamplerLostError:
                self._put_back(entry, [place for place in places if place not in order.done])
                raise
            with self._changed:
                order.metrics["rollout_seconds"] = time.perf_counter() - entry.began
                self._changed.notify_all()

    def _take(self, number: int) -> tuple[_Open, list[int]] | None:
        """With a lag of n, the engines work on n steps at a time, so fewer wait for each step's longest reply."""
        with self._changed:
            self._ready.add(number)
            self._changed.wait_for(lambda: self._is_closed or any(entry.waiting for entry in self._open))
            if self._is_closed:
                return None
            entry = next(entry for entry in self._open if entry.waiting)
            engines = math.ceil(len(self._samplers) / max(1, self._lag))
            size = min(len(entry.waiting), math.ceil(len(entry.order.openings) / engines))
            return entry, [entry.waiting.popleft() for _ in range(size)]

    def _put_back(self, entry: _Open, places: Sequence[int]) -> None:
        with self._changed:
            entry.waiting.extend(places)
            entry.losses += 1
            if entry.losses >= ATTEMPTS * len(self._samplers):
                self._fault = ArenaError(f"rollout engines died {entry.losses} times in one step")
