"""Writing a local file whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4


@contextmanager
def naming(path: Path | str) -> Iterator[None]:
    """A failure in the block is told of this path, and not of a draft that the user never heard of."""
    try:
        yield
    except OSError as error:
        named = OSError(f"cannot write {path}: {error.strerror or error}")
        named.errno = error.errno
        raise named from error


def sync(path: Path) -> None:
    with path.open("r+b") as file:  # Windows flushes only a handle that may write
        os.fsync(file.fileno())


def write_whole(path: Path, content: bytes, replace: bool = True) -> None:
    draft = path.with_name(f".{uuid4().hex}")
    with naming(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(content)
            sync(draft)
            if replace or not path.exists():
                draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
