"""What the terminal shows while a sweep runs: how far it is, training steps, failures, and each score."""

import threading
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Self

from rich.progress import BarColumn, Progress, TaskID, TextColumn

from arena_ray.errors import ArenaError, printable
from arena_ray.events import Event, Failed, Graded, Note, Stepped
from arena_ray.planning.plan import Plan
from arena_ray.report.naming import number
from arena_ray.report.tally import BEAT_SECONDS, Heartbeat, Stage, Tally
from arena_ray.report.terminal import Terminal
from arena_ray.scoring.scorer import Scorer
from arena_ray.store.files import Store

LINE_SECONDS = 20


class LiveProgress:
    """Bars in a terminal, and plain lines in a log."""

    def __init__(self, store: Store, sweep: str, terminal: Terminal, tally: Tally) -> None:
        self._store, self._sweep, self._tally = store, sweep, tally
        self._say, self._has_bars = terminal.say, terminal.console.is_terminal
        self._progress = Progress(
            *(BarColumn(16), TextColumn("{task.description}", markup=False)),
            console=terminal.console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=2,
        )
        self._bars: dict[str, TaskID] = {}
        self._said_at: dict[str, float] = {}
        self._said_shares: dict[str, float] = {}
        self._scorers: dict[str, Scorer] = {}
        self._unshown: dict[str, list[Graded]] = defaultdict(list)
        self._ended, self._beating = threading.Event(), threading.Thread(target=self._keep_beating, daemon=True)

    def __enter__(self) -> Self:
        if self._has_bars:
            self._progress.start()
        self._beat()
        self._beating.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._ended.set()
        self._beating.join()
        self._beat(stopped=kind is not None, is_last=True)
        if self._has_bars:
            self._progress.stop()

    def _keep_beating(self) -> None:
        while not self._ended.wait(BEAT_SECONDS):
            self._beat()

    def _beat(self, stopped: bool = False, is_last: bool = False) -> None:
        stages = self._tally.stages()
        with suppress(OSError, ArenaError):  # if the store stays out of reach, the work itself will say so
            Heartbeat(stages, stopped).save(self._store, self._sweep)
        for stage in stages:
            self._show_stage(stage, is_last)

    def _show_stage(self, stage: Stage, is_last: bool) -> None:
        if self._has_bars:
            self._set_bar(stage.name, str(stage), stage.share)
        elif self._said_shares.get(stage.name) != stage.share and (self._is_due(stage.name) or is_last):
            self._said_shares[stage.name] = stage.share
            self._say(str(stage))

    def _set_bar(self, key: str, text: str, share: float, visible: bool = True) -> None:
        if key not in self._bars:
            self._bars[key] = self._progress.add_task("", total=1)
        self._progress.update(self._bars[key], description=printable(text), completed=share, visible=visible)

    def _is_due(self, key: str) -> bool:
        if is_due := time.monotonic() > self._said_at.get(key, -LINE_SECONDS) + LINE_SECONDS:
            self._said_at[key] = time.monotonic()
        return is_due

    def show(self, event: Event, plan: Plan) -> None:
        self._tally.count(event)
        name = _name(plan, event.owner) if event.owner else ""
        match event:
            case Note(text):
                self._say(name + text)
            case Failed(cause=cause):
                self._say(f"failed: {name}{cause}")
            case Stepped():
                self._show_step(event, name)
            case Graded():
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
        text = f"{name}step {event.step}/{event.steps}: {metric}"
        self._set_bar(key, text, event.step / event.steps, visible=not last)
        if last or validated or (not self._has_bars and self._is_due(key)):
            self._say(f"{'trained' if last else 'training'} {text}")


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
