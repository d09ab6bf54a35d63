"""Which store a command uses."""

import os
from pathlib import Path

from arena_ray.store.files import Store


def open_store(storage: str | None) -> Store:
    """Ray runs a job in a copy of its folder that it later deletes, so there a relative path starts from the home."""
    uri = storage or os.environ.get("ARENA_STORAGE") or "arena-results"
    if "://" not in uri and "working_dir_files" in Path.cwd().parts:
        uri = str(Path.home() / Path(uri).expanduser())
    return Store(uri)
