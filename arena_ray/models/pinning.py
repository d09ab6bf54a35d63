"""Page-locked memory, which a GPU reads many times as fast as a mapped file."""

from pathlib import Path

import psutil
import torch
from filelock import FileLock
from torch import Tensor

from arena_ray.store.cache import local_cache

MOST_SHARE = 1 / 3
"""Of the host's free memory."""
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def pinned_block(size: int) -> Tensor | None:
    """Returns so many bytes, or None if the host lacks the room. A node's processes ask in turn."""
    taken = 2 ** (size - 1).bit_length()
    with FileLock(local_cache("locks") / "pinning.lock"):
        if taken > MOST_SHARE * free_host_bytes():
            return None
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)


def free_host_bytes() -> int:
    """In a container, psutil sees the whole machine."""
    free = psutil.virtual_memory().available
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.exists() else "max"
    return free if limit == "max" else min(free, int(limit))
