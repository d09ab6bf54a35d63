"""How far a running sweep is. Its driver keeps that in the store, where any other process can read it."""

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from threading import Lock
from typing import Self

from arena_ray.events import Answered, Event, Failed, Stepped
from arena_ray.store.files import Store

BEAT_SECONDS = 10
SILENT_SECONDS = 90
"""A driver that has said nothing for so long has died."""


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, seconds):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


@dataclass(frozen=True)
class Stage:
    name: str
    done: int
    total: int
    unit: str
    share: float
    """Done, from 0 to 1. It counts the steps of trials that are under way."""
    seconds_left: float | None
    remark: str = ""

    def __str__(self) -> str:
        text = f"{self.name}: {self.done:,} of {self.total:,} {self.unit} ({int(100 * self.share)}%)"
        if self.seconds_left:
            text += f", about {duration(self.seconds_left)} left"
        return f"{text}; {self.remark}" if self.remark else text


@dataclass(frozen=True)
class Heartbeat:
    """It is in the store from a run's start until its report is written."""

    stages: list[Stage]
    stopped: bool = False
    at: float = field(default_factory=time.time)

    @property
    def is_running(self) -> bool:
        return not self.stopped and time.time() < self.at + SILENT_SECONDS

    def save(self, store: Store, sweep: str) -> None:
        store.write_json(_name(sweep), asdict(self))

    @classmethod
    def load(cls, store: Store, sweep: str) -> Self | None:
        if (found := store.read_json(_name(sweep))) is None:
            return None
        return cls([Stage(**stage) for stage in found["stages"]], found["stopped"], found["at"])

    @staticmethod
    def clear(store: Store, sweep: str) -> None:
        store.remove_file(_name(sweep))


def _name(sweep: str) -> str:
    return f"sweeps/{sweep}/progress.json"


class Tally:
    """Of the work that this run has to do. The time left follows from its own pace so far."""

    def __init__(self, to_suggest: int = 0, may_grow: str = "") -> None:
        self._to_suggest, self._may_grow = to_suggest, may_grow
        self._trained: dict[str, float] = {}
        self._lock = Lock()
        self._trained_here, self._first_step, self._started = 0.0, 0.0, time.monotonic()
        self._asked: dict[str, tuple[str, int]] = {}
        self._answered = 0

    def expect(self, owner: str, trains: bool, answers: Mapping[str, int], was_suggested: bool = False) -> None:
        """`answers` are by the name of each grading."""
        with self._lock:
            self._to_suggest -= was_suggested
            self._asked.update({name: (owner, count) for name, count in answers.items()})
            if trains:
                self._trained[owner] = 0.0

    def count(self, event: Event) -> None:
        with self._lock:
            match event:
                case Stepped(owner, step, steps, metrics) if metrics:  # an SFT start has none
                    self._trained_here += 1 / steps if self._first_step else 0
                    self._first_step = self._first_step or time.monotonic()
                    self._trained[owner] = step / steps
                case Answered(name) if name in self._asked:
                    self._answered += self._asked.pop(name)[1]
                case Failed(work=tuple(names)):
                    self._asked = {name: asked for name, asked in self._asked.items() if name not in names}
                case Failed(owner):  # what it had left will not be done
                    self._asked = {name: asked for name, asked in self._asked.items() if asked[0] != owner}
                    if self._trained.get(owner) != 1:
                        self._trained.pop(owner, None)

    def close(self) -> None:
        """No more work will be asked for."""
        self._to_suggest, self._may_grow = 0, ""

    def stages(self) -> list[Stage]:
        with self._lock:
            shares, waiting = list(self._trained.values()), sum(count for _, count in self._asked.values())
        now, found, training_left = time.monotonic(), [], None
        if trials := len(shares) + self._to_suggest:
            if self._trained_here:
                training_left = (trials - sum(shares)) * (now - self._first_step) / self._trained_here
            found.append(Stage("training", shares.count(1), trials, "trials", sum(shares) / trials, training_left))
        if total := self._answered + waiting:
            pace = (now - self._started) / self._answered if self._answered else None
            left = max(pace * waiting, training_left or 0) if pace and waiting else None
            share = self._answered / total
            found.append(Stage("scoring", self._answered, total, "answers", share, left, self._may_grow))
        return found
