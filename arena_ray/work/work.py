"""What every piece of work says about itself. Pieces are small frozen values, and know nothing of Ray."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Generic, Literal, TypeVar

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
    def batch(self) -> Hashable:
        """Pieces of one kind that agree on this can share their tools."""
        return self.name

    @abstractmethod
    def is_done(self, store: Store) -> bool: ...

    @abstractmethod
    def tools(self, store: Store) -> AbstractContextManager[Tools]: ...

    @abstractmethod
    def run(self, store: Store, tools: Tools) -> None:
        """Store the result. What it needs is there already."""


def missing(store: Store, work: Iterable[W]) -> list[W]:
    """What the store lacks, once each."""
    return [piece for piece in {piece.name: piece for piece in work}.values() if not piece.is_done(store)]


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
