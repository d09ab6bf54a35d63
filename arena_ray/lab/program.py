"""The sweep itself.

Work is named by its content, and the lab does only what the store lacks. So a sweep resumes by running from the top.
"""

from collections.abc import Iterable, Sequence

from arena_ray.config.cell import Cell
from arena_ray.lab.brackets import brackets_of
from arena_ray.lab.lab import Lab
from arena_ray.lab.starts import with_a_start
from arena_ray.lab.unanchored import unanchored_cells
from arena_ray.planning.plan import Plan


def sweep(lab: Lab, batches: Iterable[Sequence[Cell]]) -> Plan:
    """Trains and scores a sweep. A grid is one batch of cells, and a search suggests several in turn."""
    for cells in batches:
        lab.enter(settle(lab, [with_a_start(lab, cell) for cell in cells]))
    lab.fit_scoring()
    lab.enter(unanchored_cells(lab))
    race(lab)
    while alpha := lab.next_alpha():
        lab.add_alpha(alpha)
        race(lab)
    return lab.plan


def settle(lab: Lab, cells: Sequence[Cell]) -> list[Cell]:
    """Halves once, and once more for the GRPO that goes on from an SFT run which the first time has settled."""
    survivors = halve(lab, cells)
    still_open = iter(halve(lab, [cell for cell in survivors if cell.automatic]))
    return [next(still_open) if cell.automatic else cell for cell in survivors]


def halve(lab: Lab, cells: Sequence[Cell]) -> list[Cell]:
    """Returns the cells that survive successive halving, with numbers in place of `auto`. Any others pass through."""
    brackets = brackets_of(lab.inputs, lab.schedule, cells)
    first_fits = lab.validate([pilot for bracket in brackets for pilot in bracket.next_pilots()])
    brackets = [bracket.with_spares(first_fits) for bracket in brackets]
    while pilots := [pilot for bracket in brackets for pilot in bracket.next_pilots()]:
        is_first_rung = not any(bracket.rung for bracket in brackets)
        if is_first_rung or lab.has_time_for_pilots(brackets):
            fits = lab.validate(pilots)
            brackets = [bracket.after(fits) for bracket in brackets]
        else:
            brackets = [bracket.hurried() for bracket in brackets]
        lab.follow(brackets)
    return [bracket.winner() for bracket in brackets]


def race(lab: Lab) -> None:
    """Trains the trials and scores their points. Without a race, the first round asks every question."""
    for questions in lab.rounds():
        lab.score(questions)
    lab.delete_pilots()
