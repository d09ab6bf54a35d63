"""Rows from a dataset on the Hugging Face Hub."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from arena_ray.errors import InputError
from arena_ray.models.hub_errors import explained
from arena_ray.tasks.files import checked_rows, read_rows, with_class_names
from arena_ray.tasks.row import FileFacts, Row


class UnreachableError(InputError):
    """The Hub did not give a dataset."""


@dataclass(frozen=True)
class Hub:
    """The address of some rows on the Hub: a dataset, and a split or a file of it."""

    repository: str
    split: str = "train"
    config: str | None = None
    file: str | None = None
    """Read this one file, in place of a split."""
    key: str | None = None
    """The file is a JSON object, with the rows under this key."""
    revision: str | None = None

    def rows(self, read: "HubReader") -> Iterable[Row]:
        return read(self)

    def read(self) -> tuple[Iterator[Row], str | None]:
        """Its rows and their commit, which both libraries put in the path of what they cache."""
        try:
            if self.file:
                from huggingface_hub import hf_hub_download

                path = Path(hf_hub_download(self.repository, self.file, repo_type="dataset", revision=self.revision))
                records = json.loads(path.read_bytes())[self.key] if self.key else None
                cached = str(path)
            else:
                from datasets import load_dataset

                records = load_dataset(self.repository, self.config, split=self.split, revision=self.revision)
                cached = str(records.cache_files)
        except Exception as error:
            raise UnreachableError(explained(error, self.repository)) from error
        commit = next(iter(re.findall(r"/([0-9a-f]{40})/", cached)), None)
        if records is None:
            return read_rows(path), commit
        named = with_class_names(records, getattr(records, "features", {}))
        return checked_rows(named, self.repository, FileFacts(pads_records=True)), commit


HubReader = Callable[[Hub], Iterable[Row]]
"""Reads a dataset at the revision that a sweep pins, and notes its commit."""
