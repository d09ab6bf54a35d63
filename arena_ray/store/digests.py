"""SHA-256 of files. That of a large one is remembered on this node until the file changes."""

import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from arena_ray.store.cache import local_cache
from arena_ray.store.keys import key_of

LARGE_BYTES = 2**26
READ_BYTES, READS_AT_ONCE = 2**25, 16


def _remembered(compute: Callable[[], str], size: int, version: object) -> str:
    """`version` is plain data that names the file and changes when it does."""
    memo = local_cache("digests") / key_of(size, version) if size > LARGE_BYTES else None
    if memo and memo.exists() and len(known := memo.read_text()) == 64:
        return known
    digest = compute()
    if memo:
        memo.write_text(digest)
    return digest


def file_digest(path: Path) -> str:
    def compute() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    stat = path.stat()
    return _remembered(compute, stat.st_size, (stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns))


def object_digest(open_file: Callable[[], Any], size: int, version: object) -> str:
    """Of a file in an object store, where each read is a request. So reads are large, and several go at once."""

    def compute() -> str:
        digest = hashlib.sha256()
        with open_file() as file, ThreadPoolExecutor(READS_AT_ONCE) as threads:
            for first in range(0, size, READS_AT_ONCE * READ_BYTES):
                starts = range(first, min(size, first + READS_AT_ONCE * READ_BYTES), READ_BYTES)
                for part in threads.map(lambda start: file.read_at(min(READ_BYTES, size - start), start), starts):
                    digest.update(part)
        return digest.hexdigest()

    return _remembered(compute, size, version)
