"""What the terminal shows while a sweep runs: training steps, failures, and each score as it arrives."""

import time
from collections import defaultdict
from pathlib import Path
from typing import Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from arena_ray.errors import printable
from arena_ray.events import Event, Failed, Graded, Note, Stepped
from arena_ray.planning.plan import Plan
from arena_ray.report.naming import number
from arena_ray.report.terminal import Terminal
from arena_ray.scoring.scorer import Scorer
from arena_ray.store.files import Store

LINE_SECONDS = 20


class LiveProgress:
    def __init__(self, store: Store, terminal: Terminal, points: int | None) -> None:
        self._store, self._say, self._has_bars = store, terminal.say, terminal.console.is_terminal
        self._progress = Progress(
            *(TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()),
            console=terminal.console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=2,
        )
        self._points = self._progress.add_task("points scored", total=points)
        self._graded: set[tuple[str, str]] = set()
        self._bars: dict[str, TaskID] = {}
        self._said_at: dict[str, float] = {}
        self._scorers: dict[str, Scorer] = {}
        self._unshown: dict[str, list[Graded]] = defaultdict(list)

    def __enter__(self) -> Self:
        if self._has_bars:
            self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_bars:
            self._progress.stop()

    def show(self, event: Event, plan: Plan) -> None:
        name = _name(plan, event.owner) if event.owner else ""
        match event:
            case Note(text):
                self._say(name + text)
            case Failed(cause=cause):
                self._say(f"failed: {name}{cause}")
            case Stepped():
                self._show_step(event, name)
            case Graded():
                self._graded.add((event.owner, event.point))
                self._progress.update(self._points, completed=len(self._graded))
                self._show_scores(event, plan)

    def _show_scores(self, event: Graded, plan: Plan) -> None:
        """A score is taken against the base, so it waits for the base's."""
        arena, _ = plan.find(event.owner)
        if arena.key not in self._scorers:
            self._scorers[arena.key] = Scorer(self._store, arena)
        scorer = self._scorers[arena.key]
        self._unshown[arena.key].append(event)
        scorer.refresh(arena)
        if scorer.score(arena.base.key).complete:
            for graded in self._unshown.pop(arena.key):
                self._say(_score_line(scorer, plan, graded))

    def _show_step(self, event: Stepped, name: str) -> None:
        key, last = event.owner, event.step == event.steps
        metric = next((f"{x} {event.metrics[x]:.3f}" for x in ("reward", "loss") if x in event.metrics), "SFT start")
        if validated := "validation_loss" in event.metrics:
            metric += f", validation loss {event.metrics['validation_loss']:.3f}"
        if key not in self._bars:
            self._bars[key] = self._progress.add_task(printable(name))
        self._progress.update(
            self._bars[key],
            description=printable(name + metric),
            completed=event.step,
            total=event.steps,
            visible=not last,
        )
        if last or validated or (not self._has_bars and time.monotonic() > self._said_at.get(key, 0) + LINE_SECONDS):
            self._said_at[key] = time.monotonic()
            self._say(f"{'trained' if last else 'training'} {name}step {event.step}/{event.steps}: {metric}")


def _name(plan: Plan, owner: str) -> str:
    arena, trial = plan.find(owner)
    where = f"[{Path(arena.model).name} {arena.domain}] " if len(plan.arenas) > 1 else ""
    return where + (f"{trial.name} " if trial else "")


def _score_line(scorer: Scorer, plan: Plan, event: Graded) -> str:
    arena, trial = plan.find(event.owner)
    label = next(point.label for point in (trial.points if trial else [arena.base]) if point.key == event.point)
    name, result = _name(plan, event.owner) + label, scorer.score(event.point)
    if result.failure:
        return f"no score so far for {name}: {result.failure}"
    target = (number(result.target.value) or "-") + " (of the largest gain so far)" * bool(scorer.gains)
    ungraded = "; the grader failed on some replies" * result.has_grader_errors
    name += "" if result.complete else f" on {result.questions} questions"
    return f"scored {name}: target {target}, general {number(result.general.value)}{ungraded}"
