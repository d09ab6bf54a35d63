"""A process of its own for each of many objects. They are forked from one that has imported the user's module."""

import faulthandler
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any


class CrashError(Exception):
    """A call raised, or its process ended."""


class Fork:
    """One object in its own process. A call is sent, and its result is read once `connection` is ready."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def send(self, seconds: float, method: str, *arguments: Any) -> Connection:
        """The process ends itself if the call takes longer than `seconds`."""
        with suppress(OSError):  # `result` tells of a process that has died
            self.connection.send((seconds, method, arguments))
        return self.connection

    def result(self) -> Any:
        try:
            result, error = self.connection.recv()
        except (EOFError, OSError):
            raise CrashError("its process died, or did not answer in time") from None
        if error:
            raise CrashError(error)
        return result

    def close(self) -> None:
        self.connection.close()


class ForkServer:
    """`make` is called once, with no time limit. Each fork gets its own copy of what that returns."""

    def __init__(self, make: Callable[[], object]) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=2,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "0"},
            )
        assert self._process.stdin
        with self._process.stdin as pipe:
            pickle.dump(make, pipe)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def fork(self) -> Fork:
        ours, theirs = Pipe()
        with theirs, suppress(OSError):
            socket.send_fds(self._socket, [b"."], [theirs.fileno()])
        return Fork(ours)

    def close(self) -> None:
        self._socket.close()
        self._process.kill()
        self._process.wait()


def _serve(requests: socket.socket) -> None:
    """Returns once its parent has gone."""
    original = pickle.load(sys.stdin.buffer)()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the system reaps the forks
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        if os.fork() == 0:
            requests.close()
            _live(original, Connection(descriptors[0]))
        os.close(descriptors[0])


def _live(own: object, calls: Connection) -> None:
    """Answers calls until the caller hangs up. It then ends, with every process that it has started."""
    os.setsid()
    os.set_inheritable(calls.fileno(), False)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        with open(os.devnull, "w") as nowhere:
            while True:
                seconds, method, arguments = calls.recv()
                faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
                try:
                    calls.send((getattr(own, method)(*arguments), None))
                except Exception as error:
                    calls.send((None, f"{type(error).__name__}: {error}"))
                faulthandler.cancel_dump_traceback_later()
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        _serve(socket.socket(fileno=int(sys.argv[1])))
