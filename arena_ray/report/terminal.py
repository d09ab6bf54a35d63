"""The terminal: the product's own lines and tables, while every library's chatter goes to a log file."""

import errno
import os
import sys
from contextlib import ExitStack, nullcontext, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Self

from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from arena_ray.errors import ArenaError, printable
from arena_ray.report.formats import Table

RESUMES = "what was finished is stored, and the same command resumes from there"


class Terminal:
    """Prints text and tables for the user, and can divert all other output to a log."""

    def __init__(self, is_quiet: bool = False) -> None:
        self._stack = ExitStack()
        self._is_quiet = is_quiet
        self.console = _console(sys.stdout, is_quiet)
        self._log: Path | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        if kind is KeyboardInterrupt:
            self.say(f"interrupted: {RESUMES}")
        is_full = isinstance(error, OSError) and error.errno == errno.ENOSPC
        with suppress(OSError) if is_full else nullcontext():  # the log cannot be flushed either
            self._stack.close()
        if is_full and self._log:
            failure = (
                error if "cannot write" in str(error) else f"cannot write {getattr(error, 'filename', 0) or self._log}"
            )
            raise ArenaError(f"the disk is full ({failure}). Free some space: {RESUMES}") from error

    def divert(self, log: Path) -> None:
        """Until this terminal closes, all other output goes to `log`, that of child processes and C code included."""
        if self._log:
            return
        self._log = log
        file = self._stack.enter_context(log.open("a", buffering=1, encoding="utf-8", errors="replace"))
        if sys.stdout is sys.__stdout__ and sys.stdout:
            sys.stdout.flush()
            self.console = _console(
                self._stack.enter_context(os.fdopen(os.dup(1), "w", errors="replace")), self._is_quiet
            )
            self._stack.callback(setattr, self, "console", _console(sys.stdout, self._is_quiet))
            for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
                saved = os.dup(descriptor)
                self._stack.callback(os.close, saved)
                self._stack.callback(os.dup2, saved, descriptor)
                self._stack.callback(stream.flush)
                os.dup2(file.fileno(), descriptor)
        else:  # a notebook, whose streams are not the process's
            self._stack.enter_context(redirect_stdout(file))
            self._stack.enter_context(redirect_stderr(file))

    def say(self, text: str) -> None:
        self.console.print(printable(text), soft_wrap=True)

    def table(self, table: Table) -> None:
        table = table.without_empty_columns()
        drawn = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for place, title in enumerate(table.header):
            drawn.add_column(
                printable(title), justify="left" if place < table.name_columns else "right", overflow="fold"
            )
        for place, row in enumerate(table.rows):
            drawn.add_row(*map(printable, row), style="bold" if place in table.marked else None)
        self.console.print(drawn)
        if table.note:
            self.say(table.note + "\n")


def _console(file: object, is_quiet: bool) -> Console:
    console = Console(file=file, markup=False, highlight=False, emoji=False, quiet=is_quiet)  # type: ignore[arg-type]
    if console.file.isatty() and not console.is_jupyter:
        console.size = tuple(os.get_terminal_size(console.file.fileno()))  # type: ignore[assignment]
    else:
        console.width = 200
    return console
