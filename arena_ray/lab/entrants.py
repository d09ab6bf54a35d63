"""The runs that a cell stands for in a bracket: one for each rate that `lr: auto` tries, at the most steps allowed."""

import math
from dataclasses import dataclass, replace
from typing import Any, cast

from arena_ray.analysis.halving import Fit
from arena_ray.config.cell import Cell
from arena_ray.errors import InputError
from arena_ray.lab.schedule import RATE_FACTORS, Schedule
from arena_ray.planning.inputs import Inputs
from arena_ray.planning.runs import run_of
from arena_ray.training.run import Run

USUAL_WIDTH = 512
USUAL_STEPS, EPOCHS = 128, 2
"""A run with `steps: auto` takes at most whichever is more."""
SMALL_FILE_STEPS, SMALL_FILE_EPOCHS = 64, 4
"""A file is small if the usual steps would pass so many epochs."""
LONGER_ON_A_BUDGET = 4


@dataclass(frozen=True, eq=False)
class Entrant:
    """A cell at one rate, with the pilots that it has run."""

    cell: Cell
    run: Run | None = None
    """Its first run at full length, with the sweep's first seed. A cell that needs no pilots has none."""
    why_no_longer: str = ""
    pilots: tuple[Run, ...] = ()
    fits: tuple[Fit, ...] = ()

    @property
    def rate(self) -> float:
        return cast(Run, self.run).rate

    @property
    def steps(self) -> int:
        return self.run.steps if self.run else 1

    @property
    def finds_steps(self) -> bool:
        return "steps" in self.cell.automatic

    @property
    def fit(self) -> Fit:
        return self.fits[-1]

    def after(self, pilot: Run, fit: Fit) -> "Entrant":
        return replace(self, pilots=(*self.pilots, pilot), fits=(*self.fits, fit))

    def settled(self, steps: int) -> Cell:
        return _settled(self.cell, self.rate, steps) if self.cell.automatic else self.cell


def entrants_of(inputs: Inputs, schedule: Schedule, cell: Cell) -> list[Entrant]:
    """Pilots take the sweep's first seed, so that all of a cell's seeds get the same settings."""
    if not inputs.config.sweep.halving:
        cell = _as_chosen_before(inputs, cell)
        if not cell.automatic:
            return [Entrant(cell)]
    first = cell.first.with_seed(inputs.cells[0].subject.seed)
    usual = usual_steps(inputs, cell)
    steps = min(schedule.steps, LONGER_ON_A_BUDGET * usual) if schedule.steps else usual
    is_cut = schedule.steps is not None and steps < LONGER_ON_A_BUDGET * usual
    why_no_longer = "more would not fit the budget" if is_cut else "that is the most for so many rows"
    entrants = []
    for rate in _rates(inputs, first)[: schedule.rates]:
        run = run_of(inputs, _settled(first, rate, steps))
        if run.held_out is None:
            raise InputError(f"{cell.label}: pilot runs need held-out rows, and there are none: set train.lr and steps")
        entrants.append(Entrant(cell, replace(run, label=f"{first.label} at {rate:g}"), why_no_longer))
    return entrants


def usual_steps(inputs: Inputs, cell: Cell) -> int:
    """Returns the most steps that `steps: auto` takes without a budget. It is a power of two, since pilots double."""
    train = cell.first.train
    epoch = len(inputs.training_set(cell.subject.domain, train).rows) // train.batch_size
    least = SMALL_FILE_STEPS if SMALL_FILE_EPOCHS * epoch < USUAL_STEPS else USUAL_STEPS
    return 2 ** math.floor(math.log2(max(least, EPOCHS * epoch)))


def _rates(inputs: Inputs, cell: Cell) -> list[float]:
    """The usual rate falls with the square root of the model's width."""
    if "lr" not in cell.automatic:
        return [cast(float, cell.train.lr)]
    width = inputs.bases[cell.subject.model].layout.linears[0].inputs
    usual = _rounded(cell.method.usual_rate * math.sqrt(USUAL_WIDTH / width))
    return [_rounded(factor * usual) for factor in RATE_FACTORS]


def _rounded(rate: float) -> float:
    return float(f"{rate:.1g}")


def _settled(cell: Cell, rate: float, steps: int) -> Cell:
    changes: dict[str, Any] = {}
    if "lr" in cell.automatic:
        changes["lr"] = rate
    if "steps" in cell.automatic:
        changes |= {"steps": steps, "eval_steps": tuple(x for x in cell.first.train.eval_steps if x < steps)}
    return cell.with_settings(changes)


def _as_chosen_before(inputs: Inputs, cell: Cell) -> Cell:
    """A cell keeps the settings of its trial, if the store's migration has found one."""
    if not cell.automatic:
        return cell
    for rate, steps, checkpoints in inputs.migration.chosen_settings:
        if steps or "steps" not in cell.automatic:
            settled = _settled(cell, rate, steps)
            if run_of(inputs, settled).stored_as in checkpoints:
                return settled
    return cell
