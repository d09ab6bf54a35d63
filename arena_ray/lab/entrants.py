"""The runs that a cell stands for in a bracket: one for each rate that `lr: auto` tries, at the most steps allowed."""

import math
from dataclasses import dataclass, replace
from typing import Any, cast

from arena_ray.analysis.halving import Fit
from arena_ray.config.cell import Cell
from arena_ray.errors import InputError
from arena_ray.lab.schedule import RATE_FACTORS, USUAL_RATES, Schedule
from arena_ray.planning.inputs import Inputs
from arena_ray.planning.runs import run_of
from arena_ray.training.run import Run

USUAL_WIDTH = 512
LEAST_STEPS, EPOCHS = 64, 4
SMALL_FILE_STEPS, SMALL_FILE_EPOCHS = 256, 6
"""A small file may take more epochs, up to so many steps."""
LONGER_ON_A_BUDGET = 4
MOST_GRPO_STEPS = 256
GRPO_RATE_SHARE = 1 / 8
"""Of the usual rate for SFT. The four rates of a 7B model then run from 1e-5, which is the paper's, to 3e-4."""


@dataclass(frozen=True, eq=False)
class Entrant:
    """A cell at one rate, with the pilots that it has run."""

    cell: Cell
    run: Run | None = None
    """The run that is piloted, at full length, with the sweep's first seed. A cell that needs no pilots has none."""
    planned_steps: int = 1
    """Its pilots are compared at shares of these."""
    preference: int = 0
    """The place of its rate among those that `lr: auto` tries."""
    pilots: tuple[Run, ...] = ()
    fits: tuple[Fit, ...] = ()

    @property
    def rate(self) -> float:
        return cast(Run, self.run).rate

    @property
    def steps(self) -> int:
        return self.run.steps if self.run else 1

    @property
    def is_spare(self) -> bool:
        return self.preference >= USUAL_RATES

    @property
    def finds_steps(self) -> bool:
        return "steps" in self.cell.automatic

    @property
    def fit(self) -> Fit:
        return self.fits[-1]

    @property
    def halfway(self) -> int | None:
        """The place of its longest pilot with at most half of the last one's steps."""
        places = [place for place, pilot in enumerate(self.pilots) if 2 * pilot.steps <= self.pilots[-1].steps]
        return max(places, default=None)

    def what_time_would_buy(self, seconds: float) -> str:
        """`seconds` is how long its steps so far would take again."""
        steps, loss = self.pilots[-1].steps, self.fit.loss
        more = f"A budget that is about {math.ceil(seconds / 60)} min longer would buy twice the steps"
        if self.fit.reward is not None:
            return f"Time ran out after {steps} steps, when the held-out reward may still have been rising. {more}."
        if self.halfway is None:
            return f"Time ran out after only {steps} steps. {more}."
        steps_before, loss_before = self.pilots[self.halfway].steps, self.fits[self.halfway].loss
        fall_in_a_doubling = (loss / loss_before) ** (1 / math.log2(steps / steps_before))
        return (
            f"Time ran out while the held-out loss was still falling, from {loss_before:.2f} after {steps_before} "
            f"steps to {loss:.2f} after {steps}. {more}, and at that pace a loss of {loss * fall_in_a_doubling:.2f}."
        )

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
    first = cell.piloted.with_seed(inputs.cells[0].subject.seed)
    usual = usual_steps(inputs, cell)
    most = LONGER_ON_A_BUDGET * usual if inputs.config.sweep.budget else usual
    entrants = []
    for preference, rate in enumerate(_rates(inputs, first)[: schedule.rates]):
        run = run_of(inputs, _settled(first, rate, most))
        if run.held_out is None:
            raise InputError(f"{cell.label}: pilot runs need held-out rows, and there are none: set train.lr and steps")
        planned = min(usual, schedule.steps or usual) if "steps" in cell.automatic else run.steps
        entrants.append(Entrant(cell, replace(run, label=f"{first.label} at {rate:g}"), planned, preference))
    return entrants


def usual_steps(inputs: Inputs, cell: Cell) -> int:
    """Returns the most steps that `steps: auto` takes without a budget. It is a power of two, since pilots double."""
    train = cell.piloted.train
    epoch = len(inputs.training_set(cell.subject.domain, train).rows) // train.batch_size
    most = max(LEAST_STEPS, min(SMALL_FILE_EPOCHS * epoch, SMALL_FILE_STEPS), EPOCHS * epoch)
    if train.sample_tokens:
        most = min(most, MOST_GRPO_STEPS)
    return 2 ** math.floor(math.log2(most))


def _rates(inputs: Inputs, cell: Cell) -> list[float]:
    """The usual rate falls with the square root of the model's width."""
    if "lr" not in cell.automatic:
        return [cast(float, cell.train.lr)]
    width = inputs.bases[cell.subject.model].layout.linears[0].inputs
    share = GRPO_RATE_SHARE if cell.train.sample_tokens else 1
    usual = _rounded(share * cell.method.usual_rate * math.sqrt(USUAL_WIDTH / width))
    return [_rounded(factor * usual) for factor in RATE_FACTORS]


def _rounded(rate: float) -> float:
    return float(f"{rate:.1g}")


def _settled(cell: Cell, rate: float, steps: int) -> Cell:
    changes: dict[str, Any] = {}
    if "lr" in cell.automatic:
        changes["lr"] = rate
    if "steps" in cell.automatic:
        changes |= {"steps": steps, "eval_steps": tuple(x for x in cell.piloted.train.eval_steps if x < steps)}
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
