"""Where a task's rows come from: the catalog, a file or the Hub."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from arena_ray.errors import InputError, unknown
from arena_ray.store.keys import key_of
from arena_ray.tasks.catalog import BENCHMARKS, TRAINING_SETS, Entry
from arena_ray.tasks.files import SUFFIXES, read_rows, suffix_of
from arena_ray.tasks.hub import Hub
from arena_ray.tasks.row import Row
from arena_ray.tasks.task import DataSettings, TaskSettings

_OF_THE_HUB = ("config", "split", "file", "revision")


@dataclass(frozen=True)
class Locations:
    """Where relative paths are looked for."""

    folders: tuple[Path, ...] = ()
    data_dir: Path | None = None

    def find(self, path: str) -> Path | None:
        folders = (*self.folders, Path.cwd(), *filter(None, [self.data_dir]))
        return next((found for folder in folders if (found := folder / Path(path).expanduser()).exists()), None)


class RowSource:
    """A name or a path that is known to be good. Its rows are read on request."""

    def __init__(self, settings: TaskSettings, locations: Locations) -> None:
        self._data_dir, training = locations.data_dir, isinstance(settings, DataSettings)
        catalog, kind = (TRAINING_SETS, "training set") if training else (BENCHMARKS, "benchmark")
        self._copy: str | None = None  # its place in a data folder that `fetch` has filled
        if (path := settings.path) is None:
            if settings.name not in catalog:
                raise unknown(kind, settings.name, catalog)
            self.entry = catalog[settings.name]
            self._copy = None if self.entry.synthetic else f"{settings.name}.{'train' if training else 'test'}"
        elif found := locations.find(path):
            self.entry = Entry(lambda: read_rows(found), None, max_tokens=512)
        elif suffix_of(Path(path)) not in SUFFIXES and re.fullmatch(r"\w[\w.-]*/[\w.-]+", path):
            split = settings.split or ("train" if training else "test")
            hub = Hub(path, split, settings.config, settings.file, revision=settings.revision)
            self.entry, self._copy = Entry(hub.rows, None, max_tokens=512), f"{path}.{key_of(vars(hub))[:8]}"
            return
        else:
            nearby = [file.name for file in Path(path).parent.glob("*") if suffix_of(file) in SUFFIXES]
            raise (
                unknown(f"{kind} file", path, nearby) if nearby else InputError(f"{kind} file '{path}' does not exist")
            )
        for key in (key for key in _OF_THE_HUB if getattr(settings, key) is not None):
            raise InputError(
                f"{path or settings.name}: `{key}` is only for a Hub id, and would be ignored; "
                "to take a part of the rows, use `limit` or `holdout`"
            )

    def _at_hand(self) -> Iterable[Row] | None:
        if not (self._data_dir and self._copy):
            return None
        copy = self._data_dir / "datasets" / f"{self._copy}.jsonl"
        return read_rows(copy) if copy.exists() else self.entry.local(self._data_dir)

    def fetch(self) -> None:
        """Copy it from the Hub into the data folder, unless it is there."""
        if self._data_dir and self._copy and self._at_hand() is None:
            copy = self._data_dir / "datasets" / f"{self._copy}.jsonl"
            lines = [json.dumps(dict(row), default=str) + "\n" for row in self.entry.source()]
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.with_suffix(".part").write_text("".join(lines))
            copy.with_suffix(".part").replace(copy)

    def rows(self) -> list[Row]:
        return list(self.entry.complete(self._at_hand() or self.entry.source()))
