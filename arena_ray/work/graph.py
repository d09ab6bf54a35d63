"""The work that a store lacks, as a graph. A runner takes what is ready, and tells it what happened."""

import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import compress
from typing import Any

from arena_ray.events import Done, Event, Failed
from arena_ray.store.files import Store
from arena_ray.store.keys import keys_in
from arena_ray.work.work import Work

Outcomes = dict[str, str | None]
"""By name, each piece that this run has tried: None, or why it failed. No piece is tried twice."""


def with_needs(work: Iterable[Work[Any]]) -> list[Work[Any]]:
    """The pieces, and all that they need in turn, once each."""
    pieces: dict[str, Work[Any]] = {}
    waiting = list(work)
    while waiting:
        piece = waiting.pop()
        if (name := piece.name) not in pieces:
            pieces[name] = piece
            waiting += piece.needs
    return list(pieces.values())


def keys_used_by(work: Iterable[Work[Any]]) -> set[str]:
    """Returns the keys in the names of all that the pieces and their needs read and write."""
    names = (name for piece in with_needs(work) for name in (piece.name, *piece.inputs))
    return set(keys_in(" ".join(names)))


def trainings_behind(piece: Work[Any]) -> Iterator[str]:
    """The names of the runs whose weights it is computed from. A checkpoint, once trained, stands by itself."""
    if piece.runs_on == "workers":
        return
    for need in piece.needs:
        if need.runs_on == "workers":
            yield need.name
        else:
            yield from trainings_behind(need)


class Graph:
    """The pieces that are wanted and that the store lacks, with whatever they need that it lacks too."""

    def __init__(self, store: Store, wanted: Iterable[Work[Any]], outcomes: Outcomes | None = None) -> None:
        self.outcomes = {} if outcomes is None else outcomes
        self.pending: dict[str, Work[Any]] = {}
        self.listener: Callable[[Event], None] = lambda event: None
        self._find_lacking(store, list(wanted))
        self._waits_for = {name: {x.name for x in piece.needs} for name, piece in self.pending.items()}
        self._needed_by = defaultdict(list)
        for name, needs in self._waits_for.items():
            for need in needs:
                self._needed_by[need].append(name)
            needs.intersection_update([need for need in needs if need in self.pending])
        self._ready = [name for name, needs in self._waits_for.items() if not needs]
        for need, cause in list(self.outcomes.items()):
            if cause:
                for name in self._needed_by[need]:
                    self.tell(Failed(name, cause))

    def _find_lacking(self, store: Store, wanted: list[Work[Any]]) -> None:
        """Training need not repeat bit for bit, so whatever follows from a lost checkpoint is lacking too."""
        seen = set(self.outcomes)

        def is_lacking(piece: Work[Any]) -> bool:
            return any(name in self.pending for name in trainings_behind(piece)) or not piece.is_done(store)

        while wanted:
            trainings = [piece for piece in wanted if piece.runs_on == "workers" and piece.name not in seen]
            level = {name: piece for piece in trainings or wanted if (name := piece.name) not in seen}
            seen.update(level)
            lacking = dict(compress(level.items(), store.each(is_lacking, level.values())))
            causes = store.each(lambda piece: piece.stored_failure(store), lacking.values())
            for name, cause in zip(list(lacking), causes, strict=True):
                if cause:
                    self.outcomes[name] = cause
                    del lacking[name]
            self.pending |= lacking
            needs = [need for piece in lacking.values() for need in piece.needs]
            wanted = wanted + needs if trainings else needs

    def __bool__(self) -> bool:
        return bool(self.pending)

    def take_ready(self) -> list[Work[Any]]:
        """The pieces that have all that they need. Each is handed out once."""
        names, self._ready = self._ready, []
        return [self.pending[name] for name in names if name in self.pending]

    def tell(self, event: Event) -> None:
        """A failure fails all that needs the piece. A fault in the listener stops no work and hides no later event."""
        if isinstance(event, Done | Failed):
            if self.pending.pop(event.work, None) is None:
                return
            self.outcomes[event.work] = event.cause if isinstance(event, Failed) else None
        try:
            self.listener(event)
        except Exception:
            traceback.print_exc()
        if not isinstance(event, Done | Failed):
            return
        for name in self._needed_by[event.work]:
            self._waits_for[name].discard(event.work)
            if isinstance(event, Failed):
                self.tell(Failed(name, event.cause))
            elif not self._waits_for[name]:
                self._ready.append(name)
