"""SHA-256 of files. That of a large one is remembered on this node until the file changes."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from arena_ray.store.cache import local_cache
from arena_ray.store.keys import key_of

LARGE_BYTES = 2**26


def stream_digest(open_file: Callable[[], Any], size: int, version: object) -> str:
    """`version` is plain data that names the file and changes when it does."""
    memo = local_cache("digests") / key_of(size, version) if size > LARGE_BYTES else None
    if memo and memo.exists() and len(known := memo.read_text()) == 64:
        return known
    with open_file() as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if memo:
        memo.write_text(digest)
    return digest


def file_digest(path: Path) -> str:
    stat = path.stat()
    return stream_digest(lambda: path.open("rb"), stat.st_size, (stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns))
