"""Checking every name and setting of a sweep, with no weights and no rows read."""

from collections.abc import Sequence

from arena_ray.config import grid
from arena_ray.config.cell import Cell
from arena_ray.errors import InputError
from arena_ray.methods import METHODS, Method
from arena_ray.models.layout import ModelLayout
from arena_ray.planning.finder import Finder
from arena_ray.planning.fitting import require_fit
from arena_ray.updates.variants import Variant
from arena_ray.work.train import count_trainable


def suited(variants: Sequence[Variant], method: Method) -> list[Variant]:
    """Those that apply to the method, once each."""
    return list(dict.fromkeys(filter(None, (variant.suited(method.rotates) for variant in variants))))


def check_variants(variants: Sequence[Variant], method: Method, layout: ModelLayout) -> None:
    if not (applying := suited(variants, method)):
        raise InputError(f"none of the variants applies to {type(method).__name__.lower()}: add `interpolate`")
    for variant in applying:
        variant.check(layout.layers)


def checked_cells(finder: Finder) -> list[Cell]:
    """Returns the grid's cells, or for a search the corners of its space."""
    sweep = finder.config.sweep
    subjects = grid.subjects(sweep)
    variants = grid.variants(sweep)
    cells = grid.outermost_cells(sweep)
    if not (sweep.methods or sweep.checkpoints):
        raise InputError("the sweep has no `methods` and no `checkpoints`, so there is nothing to compare")
    if sweep.searches != (sweep.trials is not None):
        raise InputError("`search: optuna` and its budget `trials` go together: set both, or neither")
    if sweep.searches and (len({(x.model, x.domain) for x in subjects}) > 1 or not sweep.methods):
        raise InputError("a search needs `methods`, one model and one domain, so that its scores can be compared")
    if grid.repairs(sweep) and sweep.searches:
        raise InputError("`repair` cannot be used in a search: repair its winner with `arena-ray repair`")
    for cell in cells:
        if cell.first.train.is_quantised and not cell.method.quantizes:
            able = ", ".join(name for name, method in METHODS.items() if method.quantizes)
            raise InputError(f"{cell.method_name} cannot train on a quantised base; {able} can")
    if sweep.engine_options and sweep.engine != "vllm":
        raise InputError("engine_options would change nothing, as only vLLM takes them: set engine: vllm")
    if isinstance(workers := sweep.resources.workers, tuple) and workers[0] > workers[1]:
        raise InputError(f"resources.workers: the range {list(workers)} must go from fewest to most")
    for domain in {subject.domain for subject in subjects}:
        finder.tasks(domain)
    for model, method, own in dict.fromkeys((x.subject.model, x.method, x.variants) for x in cells):
        check_variants(own or variants, method, finder.layout(model))
        count_trainable(method, finder.layout(model))  # it refuses a setting that does not suit the model
    require_fit(finder, cells)
    return cells
