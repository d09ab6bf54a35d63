"""The tools that a process keeps between pieces of work, such as an engine or the grading processes."""

from collections.abc import Hashable
from contextlib import ExitStack
from threading import Lock
from typing import Any, NamedTuple, Self

from arena_ray.store.files import Store
from arena_ray.work.work import Work


class _Kept(NamedTuple):
    key: Hashable
    tools: Any
    stack: ExitStack


class Toolbox:
    """Holds one set of tools for each kind of work, until a piece asks for others."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._kept: dict[str, _Kept] = {}
        self._lock = Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for kind in list(self._kept):
            self.put_away(kind)

    def tools_for(self, piece: Work[Any]) -> Any:
        kind = piece.runs_on
        with self._lock:
            if kind not in self._kept or self._kept[kind].key != piece.tools_key:
                self.put_away(kind)
                stack = ExitStack()
                self._kept[kind] = _Kept(piece.tools_key, stack.enter_context(piece.tools(self._store)), stack)
            return self._kept[kind].tools

    def run(self, piece: Work[Any]) -> None:
        piece.run(self._store, self.tools_for(piece))

    def put_away(self, kind: str) -> None:
        if kind in self._kept:
            self._kept.pop(kind).stack.close()
