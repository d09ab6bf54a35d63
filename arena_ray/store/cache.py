"""This node's own cache."""

import os
from pathlib import Path


def local_cache(*parts: str) -> Path:
    """A folder on this node for what can be made again."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "arena-ray")
    folder = Path(os.environ.get("ARENA_CACHE") or usual, *parts).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    return folder
