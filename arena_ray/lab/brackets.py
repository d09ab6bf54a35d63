"""Brackets: the runs among which successive halving picks one. `analysis/halving.py` has the rules.

A cell with `lr: auto` is a bracket of a few rates. With `halving`, all the cells that can be compared share one.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from arena_ray.analysis.halving import (
    PATIENT_STEPS,
    Fit,
    are_tied,
    has_clearly_fallen,
    needs_patience,
    rungs,
    survivors,
)
from arena_ray.config.cell import Cell
from arena_ray.errors import ArenaError
from arena_ray.lab.entrants import Entrant, entrants_of
from arena_ray.lab.schedule import Schedule
from arena_ray.planning.inputs import Inputs
from arena_ray.planning.plan import Pilot
from arena_ray.planning.runs import Place
from arena_ray.training.run import Run

GOES_ON, CHOSEN = "goes on", "chosen"
OUT_OF_TIME = "more would not fit the budget"
LEAST_GROWTH = 1 / 4
"""A pilot is worth its decay only if it is so much longer than the last."""


class PlacedRun(NamedTuple):
    """A run, with the model and the domain that it is for."""

    place: Place
    run: Run


@dataclass(frozen=True)
class Bracket:
    """Its entrants are those that are left. Each method returns the bracket as it stands afterwards."""

    entrants: tuple[Entrant, ...]
    shares: tuple[float, ...] = ()
    """The shares of their length at which the entrants are compared. After the last of these, one is left."""
    spares: tuple[Entrant, ...] = ()
    """Entrants at a still lower rate, which join if the first pilots call for it."""
    rung: int = 0
    """How many pilots each entrant has run."""
    dropped: tuple[Entrant, ...] = ()
    stop: tuple[int, str] | None = None
    """If a run with `steps: auto` ends early, these are its steps and the reason."""
    most_steps: int | None = None
    """Where a deadline has refused a whole doubling, the steps that are tried in its place."""
    records: Mapping[str, Pilot] = field(default_factory=dict)
    """Every pilot so far, by its key."""
    verdicts: tuple[str, ...] = ()
    """How the methods compared, in words."""

    @property
    def place(self) -> Place:
        return self.entrants[0].cell.place

    @property
    def is_open(self) -> bool:
        if len(self.entrants) > 1:
            return True
        (entrant,) = self.entrants
        has_reached = entrant.pilots and entrant.pilots[-1].steps == (self.most_steps or entrant.steps)
        return entrant.finds_steps and not (self.stop or has_reached)

    def next_pilots(self) -> list[PlacedRun]:
        if not self.is_open:
            return []
        return [PlacedRun(self.place, self._pilot_of(entrant)) for entrant in self.entrants]

    def _pilot_of(self, entrant: Entrant) -> Run:
        """Once a run is alone, each of its pilots is twice as long as the last."""
        assert entrant.run is not None
        if len(self.entrants) == 1 and entrant.pilots:
            return entrant.run.until(min(2 * entrant.pilots[-1].steps, self.most_steps or entrant.steps))
        return entrant.run.until(max(1, round(self.shares[self.rung] * entrant.planned_steps)))

    def with_spares(self, fits: Mapping[str, Fit]) -> "Bracket":
        """Takes in how the first pilots ended. A spare joins if none of its cell's rates beat the lowest."""
        joining = []
        for spare in self.spares:
            others = [entrant for entrant in self.entrants if entrant.cell is spare.cell]
            totals = {entrant.rate: fits[self._pilot_of(entrant).key].total for entrant in others}
            lowest_rate = min(totals)
            if totals[lowest_rate] == min(totals.values()):
                joining.append(spare)
        return replace(self, entrants=(*self.entrants, *joining), spares=())

    def after(self, fits: Mapping[str, Fit]) -> "Bracket":
        """Takes in how the next pilots ended, by their keys."""
        if not self.is_open:
            return self
        pilots = [self._pilot_of(entrant) for entrant in self.entrants]
        entrants = [entrant.after(pilot, fits[pilot.key]) for entrant, pilot in zip(self.entrants, pilots, strict=True)]
        judged = replace(self, entrants=tuple(entrants), rung=self.rung + 1)
        if len(entrants) > 1 or judged.rung == 1:
            judged = judged._cut(to_one=judged.rung >= len(self.shares))
        return judged._with_steps_checked()._recorded()

    def hurried(self) -> "Bracket":
        """Its next pilots do not fit the budget. So it picks its winner now, or tries half as many further steps."""
        if not self.is_open:
            return self
        if len(self.entrants) > 1:
            return self._cut(to_one=True)._recorded()
        last = self.entrants[0].pilots[-1].steps
        further = (self._pilot_of(self.entrants[0]).steps - last) // 2
        if further >= LEAST_GROWTH * last:
            return replace(self, most_steps=last + further)
        return replace(self, stop=(last, OUT_OF_TIME))._recorded()

    @property
    def was_cut_short(self) -> bool:
        """Whether a deadline ended it while the held-out loss was clearly falling, or before that could be seen."""
        is_out_of_time = self.stop[1] == OUT_OF_TIME if self.stop else self.most_steps is not None
        if self.is_open or not is_out_of_time:
            return False
        entrant = self.entrants[0]
        if entrant.fit.loss > min(fit.loss for fit in entrant.fits):
            return False
        return entrant.halfway is None or has_clearly_fallen(entrant.fits[entrant.halfway], entrant.fit)

    def _cut(self, to_one: bool) -> "Bracket":
        """Each method keeps its better half, so that it finds its own rate. Methods meet once each has one run left."""
        by_method = defaultdict(list)
        for entrant in self.entrants:
            by_method[entrant.cell.method_name].append(entrant)
        kept = []
        verdicts = []
        for method, group in by_method.items():
            count = 1 if to_one else math.ceil(len(group) / 2)
            places = survivors([entrant.fit for entrant in group], [(x.preference, x.rate) for x in group], count)
            kept += [group[place] for place in places]
            if not places and len(by_method) > 1:
                verdicts.append(f"{method} diverges, and is dropped")
        reasons = {entrant: "another run of its method did better" for entrant in self.entrants if entrant not in kept}
        if kept and (to_one or len(by_method) == len(self.entrants)):
            ranked = sorted(kept, key=lambda entrant: entrant.fit.total)
            count = 1 if to_one else math.ceil(len(ranked) / 2)
            kept = ranked[:count]
            for loser in ranked[count:]:
                relation = "ties with" if are_tied(kept[0].fit, loser.fit) else "loses to"
                reasons[loser] = f"it {relation} {kept[0].cell.method_name}"
                verdicts.append(_verdict(loser, relation, kept[0]))
        records = dict(self.records)
        for entrant, reason in reasons.items():
            records[entrant.pilots[-1].key] = _record(entrant, -1, f"dropped, as {reason}")
        return replace(
            self,
            entrants=tuple(kept or [self._best_dropped()]),
            dropped=(*self.dropped, *reasons),
            records=records,
            verdicts=(*self.verdicts, *verdicts),
        )

    def _best_dropped(self) -> Entrant:
        """If all that went on have diverged, the run that lasted longest and did best takes their place."""
        finite = [entrant for entrant in self.dropped if not entrant.fit.has_diverged]
        if not finite:
            label = self.entrants[0].cell.piloted.label
            raise ArenaError(f"every pilot run of {label} diverged: set train.lr, or try train.dtype: float32")
        return min(finite, key=lambda entrant: (-len(entrant.fits), entrant.fit.total))

    def _with_steps_checked(self) -> "Bracket":
        """The steps of the last entrant double until its replies are learnt, or its held-out loss stops falling."""
        entrant = self.entrants[0]
        if len(self.entrants) > 1 or not entrant.finds_steps or len(entrant.fits) < 2:
            return self
        steps_before, steps = (pilot.steps for pilot in entrant.pilots[-2:])
        before = entrant.fits[-2]
        if entrant.fit.has_diverged:
            return replace(self, stop=(steps_before, "more made it diverge"))
        if not (entrant.fit.has_signal or before.has_signal):
            return replace(self, stop=(steps, "no reply beat another to the same prompt"))
        if steps < PATIENT_STEPS and needs_patience(before, entrant.fit):
            return self
        is_rewarded = entrant.fit.reward is not None
        if has_clearly_fallen(entrant.fit, before):
            measure = "reward" if is_rewarded else "loss"
            return replace(self, stop=(steps_before, f"more made the held-out {measure} worse"))
        if entrant.fit.is_learnt:
            return replace(self, stop=(steps, "the held-out replies were learnt"))
        if not (self.most_steps or has_clearly_fallen(before, entrant.fit)):
            stalled = "reward had stopped rising" if is_rewarded else "loss had stopped falling"
            return replace(self, stop=(steps, f"the held-out {stalled}"))
        return self

    def _recorded(self) -> "Bracket":
        records = dict(self.records)
        for entrant in self.entrants:
            last = entrant.pilots[-1].steps
            chosen_at = None if self.is_open else (self.stop or (last,))[0]
            for place, pilot in enumerate(entrant.pilots):
                outcome = CHOSEN if pilot.steps == chosen_at else GOES_ON
                if chosen_at and pilot.steps > chosen_at:
                    outcome = "dropped, as the shorter run did better"
                records[pilot.key] = _record(entrant, place, outcome)
        return replace(self, records=records)

    def winner(self) -> Cell:
        (entrant,) = self.entrants
        return entrant.settled(self.stop[0] if self.stop else self.most_steps or entrant.steps)

    def choices(self) -> list[str]:
        """Returns what it has chosen, in words, once it is closed."""
        if self.is_open:
            return []
        (entrant,) = self.entrants
        cell, parts = entrant.cell.piloted, []
        if "lr" in cell.automatic:
            tried = sorted({entrant.rate} | {x.rate for x in self.records.values() if x.label == cell.label})
            parts.append(f"the rate {entrant.rate:g}, having tried {', '.join(f'{rate:g}' for rate in tried)}")
        if entrant.finds_steps:
            why_no_longer = OUT_OF_TIME if self.most_steps else "that is the most for so many rows"
            steps, reason = self.stop or (self.most_steps or entrant.steps, why_no_longer)
            parts.append(f"{steps} steps, as {reason}")
        if parts:
            return [*self.verdicts, f"{cell.label} takes {', and '.join(parts)}"]
        if self.records:
            return [*self.verdicts, f"{cell.label} is trained to its end"]
        return []


def brackets_of(inputs: Inputs, schedule: Schedule, cells: Sequence[Cell]) -> list[Bracket]:
    """Without `halving`, each cell is a bracket of its own, and so none is ever dropped."""
    groups: dict[object, list[Entrant]] = defaultdict(list)
    for number, cell in enumerate(cells):
        groups[cell.subject if inputs.config.sweep.halving else number] += entrants_of(inputs, schedule, cell)
    return [
        Bracket(
            entrants=tuple(entrant for entrant in group if not entrant.is_spare),
            shares=tuple(rungs(min(entrant.planned_steps for entrant in group))),
            spares=tuple(entrant for entrant in group if entrant.is_spare),
        )
        for group in groups.values()
    ]


def _record(entrant: Entrant, place: int, outcome: str) -> Pilot:
    fit = entrant.fits[place]
    record = Pilot(
        label=entrant.cell.piloted.label, rate=entrant.rate, steps=entrant.pilots[place].steps, outcome=outcome
    )
    if fit.has_diverged:
        return record.model_copy(update={"outcome": "dropped, as it diverged"})
    measured = {"loss": fit.loss} if fit.reward is None else {"reward": fit.reward}
    return record.model_copy(update=measured | {"drift": fit.drift})


def _verdict(loser: Entrant, relation: str, best: Entrant) -> str:
    names = f"{loser.cell.method_name} {relation} {best.cell.method_name}"
    totals = f"their held-out loss and drift add up to {loser.fit.total:.3f} and {best.fit.total:.3f}"
    if best.fit.reward is not None:
        rewards, drifts = (f"{getattr(loser.fit, x):.3f} and {getattr(best.fit, x):.3f}" for x in ("reward", "drift"))
        totals = f"their held-out rewards are {rewards}, and their drifts {drifts}"
    return f"{names} after {loser.pilots[-1].steps} steps, and is dropped: {totals}"
