"""Ending a private Ray whose driver was killed. Its agents would otherwise wait for their dead head for good."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def reaping(others: set[psutil.Process]) -> Iterator[None]:
    """If this process dies in the block, so do the descendants that it has now, apart from these."""
    family = [str(process.pid) for process in set(psutil.Process().children(recursive=True)) - others]
    command = [sys.executable, "-m", __name__, *family]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as reaper:
        try:
            yield
        finally:
            reaper.kill()


def _reap(pids: list[str]) -> None:
    """psutil knows a process by its start time too, so an id that has been reused is safe."""
    family = []
    for pid in pids:
        with suppress(psutil.Error):
            family.append(psutil.Process(int(pid)))
    sys.stdin.read()  # until the driver's end of the pipe closes
    for process in family:
        with suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    _reap(sys.argv[1:])
