"""Calls in processes of their own, which end themselves when a call overruns its time limit."""

import faulthandler
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from queue import LifoQueue
from typing import IO, Any, Self, TypeVar, cast

T = TypeVar("T")


class GradingError(Exception):
    """A call raised, overran its limit, or took its process down."""


class _DiedError(GradingError):
    """A grading process ended in the middle of a call."""


class _Process:
    """One grading process, which takes one call at a time."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    def call(self, seconds: float, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        if self._child is None:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],  # or a user's `math.py` would be taken for Python's
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "0"},
            )
        calls = cast(IO[bytes], self._child.stdin)
        results = cast(IO[bytes], self._child.stdout)
        started = time.monotonic()
        try:
            calls.write(pickle.dumps((seconds, function, arguments)))
            calls.flush()
            result, error = pickle.load(results)
        except (EOFError, BrokenPipeError):
            self.close()
            if time.monotonic() - started >= seconds:
                raise GradingError(f"no verdict within {seconds:g} s") from None
            raise _DiedError("the grader's process died") from None
        if error:
            raise GradingError(error)
        return result

    def close(self) -> None:
        if child := self._child:
            self._child = None
            with suppress(BrokenPipeError), child:
                child.kill()


class GradingPool:
    """Runs graders in a few processes, so that one which hangs or crashes costs only its own verdict."""

    def __init__(self, processes: int, seconds: float) -> None:
        self._seconds = seconds
        self._size = processes
        self._threads = ThreadPoolExecutor(processes)
        self._waiting_threads: ThreadPool | None = None
        self._idle: LifoQueue[_Process] = LifoQueue()  # last in, first out: a second one starts only when needed
        for _ in range(processes):
            self._idle.put(_Process())

    def submit(self, function: Callable[..., T], *arguments: Any, limits: float = 1) -> Future[T]:
        """The future raises `GradingError` if the call fails, or takes `limits` times the time limit.

        A method's owner may `prepare()` first, untimed.
        """
        return self._threads.submit(self._call, function, arguments, limits * self._seconds)

    def submit_here(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """Runs a call that mostly waits in a thread of this process. It has no time limit, and no exit waits for it."""
        self._waiting_threads = self._waiting_threads or ThreadPool(self._size)
        future: Future[T] = Future()
        self._waiting_threads.apply_async(function, arguments, {}, future.set_result, future.set_exception)
        return future

    def _call(self, function: Callable[..., T], arguments: tuple[Any, ...], seconds: float) -> T:
        process = self._idle.get()
        try:
            with suppress(_DiedError):  # something else may have killed it
                return process.call(seconds, function, arguments)
            return process.call(seconds, function, arguments)
        finally:
            self._idle.put(process)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._waiting_threads:
            self._waiting_threads.terminate()
        self._threads.shutdown(cancel_futures=True)
        while not self._idle.empty():
            self._idle.get().close()


def _serve() -> None:
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a grader prints must not reach the pipe
    with open(os.devnull, "w") as nowhere, suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            seconds, function, arguments = pickle.load(sys.stdin.buffer)
            reply: tuple[Any, str | None]
            try:
                getattr(getattr(function, "__self__", None), "prepare", lambda: None)()
                # This watchdog is a C thread: it needs no signal and no GIL, and it also ends an orphan.
                faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
                reply = function(*arguments), None
            except Exception as error:
                reply = None, f"{type(error).__name__}: {error}"
            faulthandler.cancel_dump_traceback_later()
            results.write(pickle.dumps(reply))
            results.flush()


if __name__ == "__main__":
    _serve()
