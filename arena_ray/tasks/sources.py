"""Where a task's rows come from: the catalog, a file, the Hub or reasoning-gym."""

import glob
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn

from arena_ray.errors import InputError, unknown
from arena_ray.models.source import require_pinned
from arena_ray.store.keys import key_of
from arena_ray.tasks import gym
from arena_ray.tasks.catalog import BENCHMARKS, TRAINING_SETS, Entry
from arena_ray.tasks.files import SUFFIXES, read_rows, suffix_of
from arena_ray.tasks.hub import Hub
from arena_ray.tasks.row import Row
from arena_ray.tasks.task import DataSettings, TaskSettings

_OF_THE_HUB = ("config", "split", "file", "revision")
_HUB_ID = r"\w[\w.-]*/[\w.-]+"
_NO_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_SPLIT = r"(?<![a-z])(train|test|validation|val|dev)(?![a-z])"


@dataclass(frozen=True)
class Locations:
    """Where relative paths are looked for, and at which revisions the Hub is read."""

    folders: tuple[Path, ...] = ()
    data_dir: Path | None = None
    pinned: Mapping[str, str] = field(default_factory=dict)

    def find(self, path: str) -> Path | None:
        folders = (*self.folders, Path.cwd(), *filter(None, [self.data_dir]))
        return next((candidate for folder in folders if (candidate := folder / Path(path).expanduser()).exists()), None)

    def shards(self, path: str) -> list[Path]:
        """The file itself, or the data files of a folder or of a pattern."""
        if (located := self.find(path)) and not located.is_dir():
            return [located]
        folders = [located] if located else [*self.folders, Path.cwd(), *filter(None, [self.data_dir])]
        for folder in folders:
            names = sorted(glob.glob("**" if located else os.path.expanduser(path), root_dir=folder, recursive=True))
            names = [name for name in names if suffix_of(Path(name)) in SUFFIXES and Path(name).name not in _NO_DATA]
            splits = {split for name in names for split in re.findall(_SPLIT, "/".join(Path(name).parts[-2:]))}
            if len(splits) > 1:
                raise InputError(f"{path} holds the splits {', '.join(sorted(splits))}: name the files of one")
            if names:
                return [folder / name for name in names]
        return []


def _is_local(path: str, locations: Locations) -> bool:
    return suffix_of(Path(path)) in SUFFIXES or locations.find(path) is not None


def _missing(path: str, kind: str) -> NoReturn:
    if nearby := [file.name for file in Path(path).parent.glob("*") if suffix_of(file) in SUFFIXES]:
        raise unknown(f"{kind} file", path, nearby)
    raise InputError(f"{kind} file '{path}' does not exist, or holds no data file")


class RowSource:
    """A name or a path that is known to be good. Its rows are read on request."""

    def __init__(self, settings: TaskSettings, locations: Locations) -> None:
        self._data_dir = locations.data_dir
        training = isinstance(settings, DataSettings)
        catalog, kind = (TRAINING_SETS, "training set") if training else (BENCHMARKS, "benchmark")
        self._pinned = locations.pinned
        self.revisions: dict[str, str] = {}
        """By Hub id, the commit that its rows were read at."""
        self._copy: str | None = None  # its place in a data folder that `fetch` has filled
        if (path := settings.path) is None:
            if settings.name not in catalog:
                raise unknown(kind, settings.name, catalog)
            self.entry = catalog[settings.name]
            self._copy = None if self.entry.synthetic else f"{settings.name}.{'train' if training else 'test'}"
        elif isinstance(path, str) and path.startswith(gym.PREFIX):
            task = path.removeprefix(gym.PREFIX)
            gym.require_allowed(task)
            self.entry = Entry(lambda read: gym.rows(task, settings.config), gym.GRADER)
            return
        elif isinstance(path, str) and re.fullmatch(_HUB_ID, path) and not _is_local(path, locations):
            split = settings.split or ("train" if training else "test")
            hub = Hub(path, split, settings.config, settings.file, revision=settings.revision)
            self.entry = Entry(hub.rows, None)
            self._copy = f"{path}.{key_of(vars(hub))[:8]}"
            return
        else:
            files = [file for given in settings.paths for file in locations.shards(given) or _missing(given, kind)]
            named = list(map(str, settings.columns.values()))
            self.entry = Entry(lambda read: (row for file in files for row in read_rows(file, named)), None)
        for key in (key for key in _OF_THE_HUB if getattr(settings, key) is not None):
            raise InputError(
                f"{path or settings.name}: `{key}` is only for a Hub id, and would be ignored; "
                "to take a part of the rows, use `limit` or `holdout`"
            )

    def _at_hand(self) -> Iterable[Row] | None:
        if not (self._data_dir and self._copy):
            return None
        copy = self._data_dir / "datasets" / f"{self._copy}.jsonl"
        if not copy.exists():
            return self.entry.local(self._data_dir)
        if (record := copy.with_suffix(".revisions.json")).exists():
            self.revisions = json.loads(record.read_bytes())
        for repository, commit in self.revisions.items():
            require_pinned(copy, commit, self._pinned.get(repository))
        return read_rows(copy)

    def _read(self, hub: Hub) -> Iterable[Row]:
        rows, commit = replace(hub, revision=hub.revision or self._pinned.get(hub.repository)).read()
        self.revisions |= {hub.repository: commit} if commit else {}
        return rows

    def fetch(self) -> None:
        """Copy it from the Hub into the data folder, unless it is there."""
        if self._data_dir and self._copy and self._at_hand() is None:
            copy = self._data_dir / "datasets" / f"{self._copy}.jsonl"
            lines = [json.dumps(dict(row), default=str) + "\n" for row in self.entry.source(self._read)]
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.with_suffix(".part").write_text("".join(lines))
            copy.with_suffix(".revisions.json").write_text(json.dumps(self.revisions))
            copy.with_suffix(".part").replace(copy)

    def rows(self) -> list[Row]:
        return list(self.entry.complete(self._at_hand() or self.entry.source(self._read)))
