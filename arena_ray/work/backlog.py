"""The work that waits for engines, and how it is cut into batches that leave no engine idle."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from arena_ray.store.files import Store
from arena_ray.work.work import PointWork

GPU_BATCH_TOKENS, CPU_BATCH_TOKENS = 2**23, 2**16
"""How many tokens of replies an engine is handed at once. That is some minutes' work, which a failure loses."""
SPLITS = 16
"""A batch is not cut finer than this share of the largest, as it would leave its engine half empty."""


@dataclass(eq=False)
class Order:
    """A piece of work that waits for an engine, and that may be done in several parts."""

    work: PointWork[Any]
    tables: dict[range, pa.Table] = field(default_factory=dict)
    """Of the parts that are done, by their questions."""

    def whole(self) -> "Part":
        division = self.work.division
        return Part(self, range(division[0] if division else 0))

    @property
    def is_answered(self) -> bool:
        return sum(map(len, self.tables)) == len(self.whole().questions)

    def save(self, store: Store) -> None:
        """Stores the result of an order that is answered. Work that is only done whole has stored its own."""
        if self.tables:
            self.work.save(store, [self.tables[questions] for questions in sorted(self.tables, key=min)])


@dataclass(frozen=True, eq=False)
class Part:
    """Some of an order's questions."""

    order: Order
    questions: range
    """Empty for work that is only done whole."""
    attempts: int = 0


class Backlog:
    """The parts that wait for one kind of engine, by the point whose weights they need."""

    def __init__(self, on_gpu: bool) -> None:
        self._most = GPU_BATCH_TOKENS if on_gpu else CPU_BATCH_TOKENS
        self._least = self._most // SPLITS
        self._by_point: dict[str, list[Part]] = {}
        self._begun: set[str] = set()
        self._tokens = 0

    def __bool__(self) -> bool:
        return bool(self._by_point)

    def _size(self, part: Part) -> int:
        division = part.order.work.division
        return len(part.questions) * division[1] if division else self._least

    def add(self, part: Part) -> None:
        self._by_point.setdefault(part.order.work.point, []).append(part)
        self._tokens += self._size(part)

    @property
    def engines_wanted(self) -> int:
        return max(len(self._by_point), math.ceil(self._tokens / self._least))

    @property
    def any_work(self) -> PointWork[Any]:
        return next(iter(self._by_point.values()))[0].order.work

    def take_all(self) -> list[Part]:
        return [part for point in list(self._by_point) for part in self._take_point(point)]

    def _take_point(self, point: str) -> list[Part]:
        parts = self._by_point.pop(point)
        self._tokens -= sum(map(self._size, parts))
        return parts

    def take(self, held: str | None, engines: int) -> list[Part]:
        """A batch of one point, and at most a fair share of the backlog among so many engines.

        The point that the engine holds comes first, and then one that no other engine has begun on.
        """
        untouched = (point for point in self._by_point if point not in self._begun)
        point = held if held in self._by_point else next(untouched, next(iter(self._by_point)))
        self._begun.add(point)
        return self._batch_of(point, engines)

    def take_more(self, point: str, engines: int) -> list[Part]:
        """Returns a batch that can join what an engine is writing as that point. It is empty if there is none."""
        parts = self._by_point.get(point, [])
        parts.sort(key=lambda part: part.order.work.division is None)
        return self._batch_of(point, engines) if parts and parts[0].order.work.division else []

    def _batch_of(self, point: str, engines: int) -> list[Part]:
        room = min(self._most, max(self._least, self._tokens // engines))
        batch, rest = _fill(self._by_point[point], room)
        self._tokens -= sum(map(self._size, batch))
        self._by_point[point] = rest
        if not rest:
            del self._by_point[point]
        return batch


def _fill(parts: list[Part], room: int) -> tuple[list[Part], list[Part]]:
    """The first part and what can join it, up to `room` tokens; and the rest."""
    if parts[0].order.work.division is None:
        return parts[:1], parts[1:]
    batch, rest = [], []
    for part in parts:
        division = part.order.work.division
        if room <= 0 or division is None:
            rest.append(part)
            continue
        count = math.ceil(room / division[1])
        batch.append(replace(part, questions=part.questions[:count]))
        room -= len(batch[-1].questions) * division[1]
        if part.questions[count:]:
            rest.append(replace(part, questions=part.questions[count:]))
    return batch, rest
