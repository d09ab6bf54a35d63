"""Keeping an engine fed. A runner's `Feed` hands parts to the engine's `Serving` as soon as that has room for them."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

import pyarrow as pa

from arena_ray.store.files import Store
from arena_ray.work.backlog import Backlog, Order, Part
from arena_ray.work.toolbox import Toolbox
from arena_ray.work.work import PointWork

Batch = Sequence[tuple[int, PointWork[Any], range]]
"""Parts of one point's work, each with its ticket and its questions."""
Tables = dict[int, pa.Table | None]
"""By ticket. Work that is only done whole stores its own result, and has no table."""


class Serving:
    """The engine's side. The longest replies of one batch are written beside the first ones of the next."""

    def __init__(self, store: Store, toolbox: Toolbox) -> None:
        self._store, self._toolbox = store, toolbox
        self._tools: Any = None
        self._unfinished = 0
        self._ended: Tables = {}

    def serve(self, batch: Batch) -> Tables:
        """Returns the parts that have ended, once the engine has room for more. Given nothing, it waits for a part."""
        try:
            for ticket, work, questions in batch:
                if work.division:
                    self._tools = self._toolbox.tools_for(work)
                    self._unfinished += 1
                    work.begin(self._store, self._tools, questions, partial(self._end, ticket))
                else:
                    self._toolbox.run(work)
                    self._ended[ticket] = None
            while self._unfinished and not (self._tools.has_room if batch else self._ended):
                self._tools.episodes.step()
        except BaseException:
            self.cancel()
            raise
        ended, self._ended = self._ended, {}
        return ended

    def cancel(self) -> None:
        """Drops the parts that it has begun on."""
        if self._unfinished:
            self._tools.episodes.cancel()
        self._unfinished = 0
        self._ended = {}

    def _end(self, ticket: int, table: pa.Table) -> None:
        self._unfinished -= 1
        self._ended[ticket] = table


class Feed:
    """The runner's side. It knows the parts that one engine has begun on."""

    def __init__(self, backlog: Backlog) -> None:
        self.backlog = backlog
        self.begun: dict[int, Part] = {}
        self._held: str | None = None
        self._tickets = count()

    def take(self, engines: int) -> list[Part]:
        """Returns what the engine can take now. Until its parts have ended, that is only more of the same point's."""
        if self.begun:
            return self.backlog.take_more(str(self._held), engines)
        parts = self.backlog.take(self._held, engines)
        self._held = parts[0].order.work.point
        return parts

    def begin(self, parts: Sequence[Part]) -> Batch:
        new = {next(self._tickets): part for part in parts}
        self.begun |= new
        return [(ticket, part.order.work, part.questions) for ticket, part in new.items()]

    def deliver(self, tables: Mapping[int, pa.Table | None]) -> list[Order]:
        """Hands the tables to their orders. Returns the orders that are now answered."""
        orders = []
        for ticket, table in tables.items():
            part = self.begun.pop(ticket)
            orders.append(part.order)
            if table is not None:
                part.order.tables[part.questions] = table
        return [order for order in dict.fromkeys(orders) if order.is_answered]

    def abandon(self) -> list[Part]:
        """Returns the parts that the engine had begun on when it failed."""
        parts = list(self.begun.values())
        self.begun = {}
        return parts
