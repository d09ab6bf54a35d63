"""The terminal: progress and each score as it arrives, while every library's chatter goes to a log file."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Self

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Table as RichTable

from arena_ray.events import Event, Failed, Note, Scored, Stepped
from arena_ray.planning.planner import Planner
from arena_ray.planning.trial import Trial
from arena_ray.report.formats import Table
from arena_ray.report.naming import number

LINE_SECONDS = 20


class Terminal:
    def __init__(self) -> None:
        self._stack = ExitStack()
        self._console = _console(sys.stdout)
        self._diverted = False
        self._progress: Progress | None = None
        self._bars: dict[str, TaskID] = {}
        self._said: dict[str, float] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._end_progress()
        if kind is KeyboardInterrupt:
            self.say("interrupted: what was finished is stored, and the same command goes on from there")
        self._stack.close()

    def divert(self, log: Path) -> None:
        """Until this terminal closes, all other output goes to `log`, that of child processes and C code included."""
        self._end_progress()
        if self._diverted:
            return
        self._diverted, self._log = True, log
        file = self._stack.enter_context(log.open("a", buffering=1, errors="replace"))
        if sys.stdout is sys.__stdout__ and sys.stdout:
            sys.stdout.flush()
            self._console = _console(self._stack.enter_context(os.fdopen(os.dup(1), "w", errors="replace")))
            self._stack.callback(setattr, self, "_console", _console(sys.stdout))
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
        self._console.print("".join(x if x.isprintable() or x == "\n" else " " for x in text), soft_wrap=True)

    def table(self, table: Table) -> None:
        self._end_progress()
        drawn = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for place, title in enumerate(table.header):
            drawn.add_column(title, justify="left" if place < 2 else "right", overflow="fold")
        for place, row in enumerate(table.rows):
            drawn.add_row(*row, style="bold" if place in table.marked else None)
        self._console.print(drawn)
        if table.note:
            self.say(table.note + "\n")

    def begin(self, planner: Planner, trials: Sequence[Trial], bases: int) -> None:
        self._planner = planner
        points = None if planner.searches else bases + sum(len(trial.points) for trial in trials)
        self.say(f"trials to run: {planner.sweep.trials or len(trials)}; the log is {self._log}")
        columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        quiet = {"transient": True, "redirect_stdout": False, "redirect_stderr": False, "refresh_per_second": 2}
        self._progress = Progress(*columns, console=self._console, disable=not self._console.is_terminal, **quiet)  # type: ignore[arg-type]
        self._bars = {"": self._progress.add_task("points scored", total=points)}
        self._progress.start()

    def _end_progress(self) -> None:
        if self._progress and not self._progress.disable:
            self._progress.stop()
        self._progress = None

    def _name(self, key: str) -> str:
        trial = self._planner.trials.get(key)
        arena = self._planner.arenas.get(trial.arena if trial else key)
        where = f"[{Path(arena.model.name).name} {arena.domain}] " if arena and len(self._planner.arenas) > 1 else ""
        return where + (f"{trial.name} " if trial else "")

    def show(self, event: Event) -> None:
        match event:
            case Note(text, key):
                self.say(self._name(key) + text)
            case Failed(key, cause):
                self.say(f"failed: {self._name(key)}{cause}")
            case Scored(key, point, target, general):
                self.say(f"scored {self._name(key)}{point}: target {number(target) or '-'}, general {number(general)}")
                if self._progress:
                    self._progress.advance(self._bars[""])
            case Stepped():
                self._show_step(event)

    def _show_step(self, event: Stepped) -> None:
        name, key, last = self._name(event.trial), event.trial, event.step == event.steps
        metric = next((f"{x} {event.metrics[x]:.3f}" for x in ("reward", "loss") if x in event.metrics), "SFT start")
        if self._progress and self._console.is_terminal:
            if key not in self._bars:
                self._bars[key] = self._progress.add_task(name)
            self._progress.update(
                self._bars[key], description=name + metric, completed=event.step, total=event.steps, visible=not last
            )
        if last or (not self._console.is_terminal and time.monotonic() > self._said.get(key, 0) + LINE_SECONDS):
            self._said[key] = time.monotonic()
            self.say(f"{'trained' if last else 'training'} {name}step {event.step}/{event.steps}: {metric}")


def _console(file: object) -> Console:
    console = Console(file=file, markup=False, highlight=False, emoji=False)  # type: ignore[arg-type]
    if console.is_terminal and not console.is_jupyter:
        console.size = tuple(os.get_terminal_size(console.file.fileno()))  # type: ignore[assignment]
    else:
        console.width = 200
    return console
