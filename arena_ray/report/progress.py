"""What the terminal shows while a sweep runs: how far it is, training steps, failures, and each score."""

import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from rich.progress import BarColumn, Progress, TaskID, TextColumn

from arena_ray.errors import ArenaError, printable
from arena_ray.events import Done, Event, Failed, Note, Starting, Stepped, TrialsTable
from arena_ray.planning.plan import Arena, Plan, Trial
from arena_ray.report import rollouts
from arena_ray.report.heartbeat import BEAT_SECONDS, Heartbeat, duration
from arena_ray.report.naming import number
from arena_ray.report.terminal import Terminal
from arena_ray.report.trials_table import trials_table
from arena_ray.scoring.scorer import Scorer
from arena_ray.store.files import Store
from arena_ray.work.cost import Cost, Rates
from arena_ray.work.graph import Graph, with_needs
from arena_ray.work.train import Training

LINE_SECONDS = 20
MOST_CUT_OFF = 0.5
TRUSTED_SHARE = 0.1
"""The plan's own pace counts as much as the pace that is seen over this share of the work."""


class Tally:
    """Counts this run's work in the seconds that the plan reckons for it."""

    def __init__(self, rates: Rates, at_most: Cost) -> None:
        """`at_most` is the cost of all that the sweep may still ask for."""
        self._rates = rates
        self._started = time.monotonic()
        self._seconds: dict[str, float] = {}
        self._left: dict[str, float] = {}
        self._done = 0.0
        self._later = rates.seconds(at_most)
        self._starting: dict[str, str] = {}
        self._stalled_since: float | None = None
        """Since when something has been starting, with no progress beside it. Such time says nothing of the pace."""

    def expect(self, costs: Mapping[str, Cost]) -> None:
        """Is told the cost of each piece of the next graph."""
        self._seconds = {name: self._rates.seconds(cost) for name, cost in costs.items()}
        self._left = dict(self._seconds)
        self._later = max(0, self._later - sum(self._seconds.values()))

    def count(self, event: Event) -> None:
        if isinstance(event, Starting) and event.what:
            self._starting[event.work] = event.what
            self._stalled_since = self._stalled_since or time.monotonic()
        elif isinstance(event, Starting | Stepped | Done | Failed):
            has_started = self._starting.pop(event.work, None)
            now = time.monotonic()
            if has_started and self._stalled_since:
                self._started += now - self._stalled_since
            self._stalled_since = now if self._starting else None
        if isinstance(event, Stepped | Done | Failed) and event.work in self._left:
            left = self._left[event.work]
            if isinstance(event, Stepped):
                self._left[event.work] = min(left, self._seconds[event.work] * (1 - event.step / event.steps))
            else:
                self._left[event.work] = 0
            if not isinstance(event, Failed):
                self._done += left - self._left[event.work]

    def progress(self) -> tuple[float, str]:
        left = sum(self._left.values()) + self._later
        share, trusted = self._done / (self._done + left or 1), TRUSTED_SHARE * (self._done + left)
        is_stalled = self._stalled_since and (not self._done or time.monotonic() > self._stalled_since + BEAT_SECONDS)
        if is_stalled:
            return share, f"{int(100 * share)}% done, starting {' and '.join(sorted(set(self._starting.values())))}"
        if not (left and self._done):
            return 0.0, "under way"
        pace = (time.monotonic() - self._started + trusted) / (self._done + trusted)
        bound = "up to" if self._later > TRUSTED_SHARE * left else "about"
        return share, f"{int(100 * share)}% done, {bound} {duration(pace * left)} left"


class LiveProgress:
    """Bars in a terminal, and plain lines in a log."""

    def __init__(self, store: Store, sweep: str, terminal: Terminal, rates: Rates, at_most: Cost) -> None:
        self._store = store
        self._sweep = sweep
        self._tally = Tally(rates, at_most)
        self._terminal, self._say = terminal, terminal.say
        self._has_bars = terminal.console.file.isatty()
        columns = BarColumn(16), TextColumn("{task.description}", markup=False)
        self._progress = Progress(
            *columns, console=terminal.console, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        self._bars: dict[str, TaskID] = {}
        self._said_at: dict[str, float] = {}
        self._scorers: dict[str, Scorer] = {}
        self._failures: set[tuple[str, str]] = set()
        self._unshown: list[tuple[Arena, Any, str]] = []
        self._ended = threading.Event()
        self._beating = threading.Thread(target=self._keep_beating, daemon=True)

    def __enter__(self) -> Self:
        if self._has_bars:
            self._progress.start()
        self._beat()
        self._beating.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._ended.set()
        self._beating.join()
        self._beat(stopped=kind is not None)
        if self._has_bars:
            self._progress.stop()

    def follow(self, plan: Plan, graph: Graph, costs: Mapping[str, Cost]) -> None:
        """From now on, events are of this graph."""
        self._tally.expect(costs)
        self._has_several_arenas = len(plan.arenas) > 1
        self.owners: dict[str, tuple[Arena, Trial | None]] = {}
        """By the name of a piece. One that only others need is their first owner's, and a pilot's has none."""
        owned = [(arena, trial, (trial or arena).work) for arena in plan.arenas for trial in (None, *arena.trials)]
        for arena, trial, work in [*owned, *((arena, trial, with_needs(work)) for arena, trial, work in owned)]:
            for piece in work:
                self.owners.setdefault(piece.name, (arena, trial))
        self._pilots = {
            piece.name: need.trained.label
            for piece in graph.pending.values()
            for need in (*piece.needs, piece)
            if isinstance(need, Training) and need.trained.pilot_of
        }
        self._points = {name: piece.point for name, piece in graph.pending.items() if piece.runs_on == "graders"}
        of_base = {piece.name: arena.base.key for arena in plan.arenas for piece in arena.work}
        self._points |= {name: of_base[name] for name in self._points if name in of_base}  # such as an earlier model's
        self._ungraded = defaultdict(set)
        for name, point in self._points.items():
            self._ungraded[point].add(name)

    def _keep_beating(self) -> None:
        while not self._ended.wait(BEAT_SECONDS):
            share, text = self._beat()
            if self._has_bars:
                self._set_bar("", text, share)
            elif self._is_due(""):
                self._say(text)

    def _beat(self, stopped: bool = False) -> tuple[float, str]:
        share, text = self._tally.progress()
        with suppress(OSError, ArenaError):  # if the store stays out of reach, the work itself will say so
            Heartbeat(text, stopped).save(self._store, self._sweep)
        return share, text

    def _set_bar(self, key: str, text: str, share: float, visible: bool = True) -> None:
        if key not in self._bars:
            self._bars[key] = self._progress.add_task("", total=1)
        self._progress.update(self._bars[key], description=printable(text), completed=share, visible=visible)

    def _is_due(self, key: str) -> bool:
        if is_due := time.monotonic() > self._said_at.get(key, -LINE_SECONDS) + LINE_SECONDS:
            self._said_at[key] = time.monotonic()
        return is_due

    def _name(self, arena: Arena, trial: Trial | None) -> str:
        where = f"[{Path(arena.model).name} {arena.domain}] " if self._has_several_arenas else ""
        return where + (f"{trial.name} " if trial else "")

    def show(self, event: Event) -> None:
        self._tally.count(event)
        name = ""
        if event.work in self._pilots:
            name = f"{self._pilots[event.work]} "
        elif event.work in self.owners:
            name = self._name(*self.owners[event.work])
        match event:
            case TrialsTable() if event.is_last or not self._has_bars:
                self._terminal.table(trials_table(event))
            case Note(text):
                self._say(name + text)
            case Failed(cause=cause) if (name, cause) not in self._failures:
                self._failures.add((name, cause))
                self._say(f"failed: {name or 'base '}{cause}")
            case Stepped():
                self._show_step(event, name)
            case Done(work) if work in self._points:
                point = self._points[work]
                self._ungraded[point].discard(work)
                if not self._ungraded[point]:
                    self._unshown.append((*self.owners[work], point))
                    self._show_scores()

    def _show_scores(self) -> None:
        """A score is taken against the base, so it waits for the base's."""
        for entry in [entry for entry in self._unshown if not self._ungraded[entry[0].base.key]]:
            self._unshown.remove(entry)
            arena, trial, key = entry
            scorer = self._scorers[arena.key] = self._scorers.get(arena.key) or Scorer(self._store, arena)
            scorer.refresh(arena)
            label = next(point.label for point in (trial.points if trial else [arena.base]) if point.key == key)
            self._say(_score_line(scorer, self._name(arena, trial) + label, key))

    def _show_step(self, event: Stepped, name: str) -> None:
        metrics, is_last = event.metrics, event.step == event.steps
        shown: tuple[str, ...] = (
            "reward" if "reward" in metrics else "loss",
            "validation_loss",
            "validation_reward",
            "drift",
        )
        shown += tuple(name for name in metrics if name.startswith("reward/"))
        values = ", ".join(f"{x.replace('_', ' ')} {metrics[x]:z.3f}" for x in shown if x in metrics)
        text = f"{name}step {event.step}/{event.steps}: {values}"
        self._set_bar(event.work, text, event.step / event.steps, visible=not is_last)
        self._warn_of_failed_rewards(event, name)
        self._warn_of_cut_replies(event, name)
        is_validated = "validation_loss" in metrics or "validation_reward" in metrics
        has_lines = event.rollouts or not self._has_bars
        if is_last or is_validated or (has_lines and self._is_due(event.work)):
            self._say("\n".join([f"{'trained' if is_last else 'training'} {text}", *rollouts.lines(event.rollouts)]))

    def _warn_of_cut_replies(self, event: Stepped, name: str) -> None:
        if event.metrics.get("truncated", 0) > MOST_CUT_OFF and ("", "cut") not in self._failures:
            self._failures.add(("", "cut"))
            self._say(
                f"warning: {name}step {event.step}: {event.metrics['truncated']:.0%} of the replies were cut off. "
                "If the task needs longer ones, raise grpo.max_response_tokens"
            )

    def _warn_of_failed_rewards(self, event: Stepped, name: str) -> None:
        failed = next((rollout for rollout in event.rollouts if rollout.error), None)
        if failed and (name, "reward") not in self._failures:
            self._failures.add((name, "reward"))
            outcome = "are left out of training" if failed.reward is None else "count as wrong"
            self._say(
                f"warning: {name}step {event.step}: the reward failed on {event.metrics['grader_errors']:.0%} of the "
                f"replies, which {outcome}. On {rollouts.excerpt(failed.response, 60)!r}: {failed.error}"
            )


def _score_line(scorer: Scorer, name: str, point_key: str) -> str:
    if (result := scorer.score(point_key)).failure:
        return f"no score so far for {name}: {result.failure}"
    nats = number(result.target.nats, "+.3f")
    target = f"{nats} nats" if nats else number(result.target.value) or "-"
    line = f"scored {name}" + ("" if result.complete else f" on {result.questions} questions")
    line += f": target {target}, general {number(result.general.value) or '-'}"
    if broken := number(result.broken, ".0f"):
        line += f", {broken}% of replies broken"
    return line + ("; the grader failed on some replies" if result.has_grader_errors else "")
