"""The short run without an anchor, which shows what the anchor keeps."""

from dataclasses import replace

from arena_ray.analysis.halving import FIRST_STEPS
from arena_ray.config.cell import Cell
from arena_ray.lab.lab import Lab
from arena_ray.planning.runs import Place, run_of
from arena_ray.updates.variants import Interpolate


def unanchored_cells(lab: Lab) -> list[Cell]:
    """Returns one for each model and domain, if the sweep asks for it and every trial is anchored SFT."""
    sweep = lab.inputs.config.sweep
    if not (sweep.unanchored_run and lab.schedule.unanchored_run and lab.cells) or sweep.searches:
        return []
    if any(cell.sft_start or not cell.anchor for cell in lab.cells):
        return []
    if not lab.has_time_for("the run without an anchor"):
        return []
    firsts: dict[Place, Cell] = {}
    for cell in lab.cells:
        firsts.setdefault(cell.place, cell)
    return [_without_anchor(cell, run_of(lab.inputs, cell).steps) for cell in firsts.values()]


def _without_anchor(cell: Cell, steps: int) -> Cell:
    short = cell.with_settings({"anchor": None, "steps": min(FIRST_STEPS, steps), "eval_steps": ()})
    return replace(short, variants=(Interpolate(),), shown=tuple(dict.fromkeys([*short.shown, "steps", "anchor"])))
