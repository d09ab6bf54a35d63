"""What every piece of work says about itself. Pieces are small frozen values, and know nothing of a runner."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Generic, Literal, TypeVar

import pyarrow as pa

from arena_ray.store.files import Store
from arena_ray.work.cost import Cost

Tools = TypeVar("Tools")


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
    def tools_key(self) -> Hashable:
        """Pieces that run on the same thing and agree on this can share their tools."""
        return self.name

    @property
    def point(self) -> str:
        """The key of the point that it scores, if any."""
        return ""

    @property
    def cost(self) -> Cost:
        return Cost()

    @abstractmethod
    def is_done(self, store: Store) -> bool: ...

    def stored_failure(self, store: Store) -> str | None:
        """Returns why it failed in an earlier run, if it would fail in the same way again. A crash is not stored."""
        return None

    @abstractmethod
    def tools(self, store: Store) -> AbstractContextManager[Tools]: ...

    @abstractmethod
    def run(self, store: Store, tools: Tools) -> None:
        """Store the result. What it needs is there already."""


class PointWork(Work[Tools]):
    """Work for which an engine loads one point's weights. A runner needs to know no more of it than this."""

    runs_on = "engine"

    @property
    def division(self) -> tuple[int, int] | None:
        """Its questions, and the most tokens that one takes. With these it can be cut up, and joined with other work.

        It is None for work that is only done whole. Other work has the two methods below.
        """
        return None

    def begin(self, store: Store, tools: Tools, questions: range, on_end: Callable[[pa.Table], None]) -> None:
        """Hands some of its questions to the engine. A later step of the engine calls `on_end` with their table."""
        raise NotImplementedError

    def save(self, store: Store, tables: Sequence[pa.Table]) -> None:
        """Store the result, from the tables of all its parts in order."""
        raise NotImplementedError
