"""The tools that a process keeps between pieces of work, such as an engine or the grading processes."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ExitStack, closing
from threading import Lock
from typing import Any, NamedTuple, Self

from arena_ray.store.files import Store
from arena_ray.work.engines import EngineSpec
from arena_ray.work.generator import Generator
from arena_ray.work.work import Work


class _Kept(NamedTuple):
    """Tools that are in use, with the key of the work that can share them."""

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
        return self._kept_or_new(piece.runs_on, piece.tools_key, lambda: piece.tools(self._store))

    def engine(self, spec: EngineSpec) -> Generator:
        """Returns the engine that also does the engine work of this spec."""
        return self._kept_or_new("engine", spec, lambda: closing(Generator(spec)))

    @property
    def engine_key(self) -> Hashable:
        """The `tools_key` of the engine that it holds, or None."""
        return self._kept["engine"].key if "engine" in self._kept else None

    def rest_engine(self) -> None:
        """Has the engine give its memory back until it is next given weights."""
        if "engine" in self._kept:
            self._kept["engine"].tools.sleep()

    def _kept_or_new(self, kind: str, key: Hashable, start: Callable[[], AbstractContextManager[Any]]) -> Any:
        with self._lock:
            if kind not in self._kept or self._kept[kind].key != key:
                self.put_away(kind)
                stack = ExitStack()
                self._kept[kind] = _Kept(key, stack.enter_context(start()), stack)
            return self._kept[kind].tools

    def run(self, piece: Work[Any]) -> None:
        piece.run(self._store, self.tools_for(piece))

    def put_away(self, kind: str) -> None:
        if kind in self._kept:
            self._kept.pop(kind).stack.close()
