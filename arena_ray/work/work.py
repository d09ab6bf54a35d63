"""What every piece of work says about itself. Pieces are small frozen values, and know nothing of Ray."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, TypeVar

import pyarrow as pa

from arena_ray.store.files import Store

Tools = TypeVar("Tools")
W = TypeVar("W", bound="Work[Any]")


class Work(ABC, Generic[Tools]):
    """`Tools` is whatever is costly to set up and serves many pieces, such as an engine."""

    runs_on: ClassVar[Literal["workers", "engine", "graders", "task"]]

    @property
    @abstractmethod
    def name(self) -> str:
        """Where in the store its result lies. It follows from all that decides the result, and from nothing else."""

    @property
    def needs(self) -> "tuple[Work[Any], ...]":
        return ()

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names or keys of what else it uses in the store, which no piece of work stands for."""
        return ()

    @property
    def batch(self) -> Hashable:
        """Pieces of one kind that agree on this can share their tools."""
        return self.name

    @property
    def point(self) -> str:
        """The key of the point that it scores, if any."""
        return ""

    @abstractmethod
    def is_done(self, store: Store) -> bool: ...

    @abstractmethod
    def tools(self, store: Store) -> AbstractContextManager[Tools]: ...

    @abstractmethod
    def run(self, store: Store, tools: Tools) -> None:
        """Store the result. What it needs is there already."""


@dataclass(frozen=True)
class Division:
    """How work on some questions can be cut into parts, and joined with other work."""

    questions: int
    tokens_each: int
    """The most that the replies to one question take."""
    joins: Hashable
    """Parts of one point that agree on this can be generated in one batch."""


class PointWork(Work[Tools]):
    """Work for which an engine takes on one point's weights. A scheduler needs to know no more of it than this."""

    runs_on = "engine"

    @property
    def division(self) -> Division | None:
        """None for work that is only done whole. Other work has the two methods below."""
        return None

    @staticmethod
    def run_parts(store: Store, tools: Tools, parts: Sequence[tuple[Any, range]]) -> list[pa.Table]:
        """A table for each part, which is a piece of this kind and a range of its questions."""
        raise NotImplementedError

    def save(self, store: Store, tables: Sequence[pa.Table]) -> None:
        """Store the result, from the tables of all its parts in order."""
        raise NotImplementedError


def missing(store: Store, work: Iterable[W]) -> list[W]:
    """What the store lacks, once each."""
    pieces = list({piece.name: piece for piece in work}.values())
    done = store.each(lambda piece: piece.is_done(store), pieces)
    return [piece for piece, is_done in zip(pieces, done, strict=True) if not is_done]


def with_needs(work: Iterable[Work[Any]]) -> list[Work[Any]]:
    """The pieces, and all that they need in turn, once each."""
    found, waiting = dict[str, Work[Any]](), list(work)
    while waiting:
        if (name := (piece := waiting.pop()).name) not in found:
            found[name] = piece
            waiting += piece.needs
    return list(found.values())


def ready(store: Store, work: Sequence[Work[Any]]) -> list[Work[Any]]:
    """Those that have all that they need."""
    lacking = {need.name for need in missing(store, (need for piece in work for need in piece.needs))}
    return [piece for piece in work if not any(need.name in lacking for need in piece.needs)]


def batches(work: Iterable[Work[Any]]) -> list[list[Work[Any]]]:
    found = defaultdict(list)
    for piece in work:
        found[type(piece), piece.batch].append(piece)
    return list(found.values())


def run_batch(store: Store, batch: Sequence[Work[Any]]) -> None:
    with batch[0].tools(store) as tools:
        for piece in batch:
            piece.run(store, tools)
