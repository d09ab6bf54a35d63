"""Rows from a dataset on the Hugging Face Hub."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from arena_ray.errors import InputError, cause
from arena_ray.tasks.files import checked_row, read_rows
from arena_ray.tasks.row import FileFacts, Row


class UnreachableError(InputError):
    """The Hub did not give a dataset."""


@dataclass(frozen=True)
class Hub:
    repository: str
    split: str = "train"
    config: str | None = None
    file: str | None = None
    """Read this one file, in place of a split."""
    key: str | None = None
    """The file is a JSON object, with the rows under this key."""
    revision: str | None = None

    def rows(self) -> Iterator[Row]:
        try:
            if self.file:
                from huggingface_hub import hf_hub_download

                path = Path(hf_hub_download(self.repository, self.file, repo_type="dataset", revision=self.revision))
                if not self.key:
                    return read_rows(path)
                records = json.loads(path.read_bytes())[self.key]
            else:
                from datasets import load_dataset

                records = load_dataset(self.repository, self.config, split=self.split, revision=self.revision)
        except Exception as error:
            raise UnreachableError(
                f"the Hub did not give the dataset {self.repository} ({cause(error)[:160]}); "
                "without a network, name a folder that holds it as --data-dir"
            ) from error
        facts = FileFacts(pads_records=True)
        rows = (checked_row(cells, f"{self.repository}, row {n}", facts) for n, cells in enumerate(records, 1))
        return (row for row in rows if row is not None)
