"""How a process manages its memory.

A worker that computes on a CPU keeps the memory that it frees, as torch does on a GPU. Otherwise glibc returns each
large tensor to the system, and the next one faults its pages in again.
"""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_MAX = -1, -2, -4  # from malloc.h
_THREAD_HEAP = 2**26  # a thread's heap is kept only if the padding is as large as it
_CACHED_SHAPES = 256  # oneDNN compiles a megabyte for each shape of a product, and most shapes last for one pass
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def keep_freed_memory() -> None:
    """For the rest of this process's life, so it is for workers and the command line, not for a user's own process."""
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, str(_CACHED_SHAPES))
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_MMAP_MAX, 0), (_TRIM_THRESHOLD, -1), (_TOP_PAD, _THREAD_HEAP)):
            ctypes.CDLL(None).mallopt(option, value)


def release_freed_memory() -> None:
    """For when a model is done with. What comes next needs blocks of other sizes."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Imports and a file's rows make millions of objects that last.

    At its usual pace, Python's collector would search them for cycles again and again, for a third of the time.
    """
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
