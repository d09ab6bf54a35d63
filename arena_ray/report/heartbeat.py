"""How far a running sweep is. Its driver keeps that in the store, where any other process can read it."""

import time
from dataclasses import asdict, dataclass, field
from typing import Self

from arena_ray.store.files import Store

BEAT_SECONDS = 10
SILENT_SECONDS = 90
"""A driver that has said nothing for so long has died."""


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, seconds):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


@dataclass(frozen=True)
class Heartbeat:
    """It is in the store from a run's start until its report is written."""

    progress: str
    stopped: bool = False
    at: float = field(default_factory=time.time)

    @property
    def is_running(self) -> bool:
        return not self.stopped and time.time() < self.at + SILENT_SECONDS

    def save(self, store: Store, sweep: str) -> None:
        store.write_json(_name(sweep), asdict(self))

    @classmethod
    def load(cls, store: Store, sweep: str) -> Self | None:
        if (stored := store.read_json(_name(sweep))) is None:
            return None
        return cls(stored.get("progress", ""), stored["stopped"], stored["at"])

    @staticmethod
    def clear(store: Store, sweep: str) -> None:
        store.remove_file(_name(sweep))


def _name(sweep: str) -> str:
    return f"sweeps/{sweep}/progress.json"


def is_finished(store: Store, sweep: str) -> bool:
    """Whether its last run went on to its report, with or without failures."""
    return "results.parquet" in store.names(f"sweeps/{sweep}") and Heartbeat.load(store, sweep) is None
