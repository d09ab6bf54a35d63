"""Checking every name and setting of a sweep, with no weights and no rows read."""

from collections.abc import Sequence
from typing import Any

from arena_ray.config import grid
from arena_ray.config.grid import Candidate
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


def checked_candidates(finder: Finder) -> list[Candidate]:
    """The grid's training runs; for a search, the corners of its space."""
    sweep = finder.config.sweep
    subjects, variants = grid.subjects(sweep), grid.variants(sweep)
    candidates = grid.candidates(sweep, grid.extremes if sweep.searches else grid.every_value)
    if not (sweep.methods or sweep.checkpoints):
        raise InputError("the sweep has no `methods` and no `checkpoints`, so there is nothing to compare")
    if sweep.searches != (sweep.trials is not None):
        raise InputError("`search: optuna` and its budget `trials` go together: set both, or neither")
    if sweep.searches and (len({(x.model, x.domain) for x in subjects}) > 1 or not sweep.methods):
        raise InputError("a search needs `methods`, one model and one domain, so that its scores can be compared")
    if grid.repairs(sweep) and sweep.searches:
        raise InputError("`repair` cannot be used in a search: repair its winner with `arena-ray repair`")
    _check_sft_settings({} if finder.config.is_automatic else sweep.sft, candidates)
    if sweep.engine_options and sweep.engine != "vllm":
        raise InputError("engine_options would change nothing, as only vLLM takes them: set engine: vllm")
    if isinstance(workers := sweep.resources.workers, tuple) and workers[0] > workers[1]:
        raise InputError(f"resources.workers: the range {list(workers)} must go from fewest to most")
    for domain in {subject.domain for subject in subjects}:
        finder.tasks(domain)
    for model, method, own in dict.fromkeys((x.subject.model, x.method, x.variants) for x in candidates):
        check_variants(own or variants, method, finder.layout(model))
        count_trainable(method, finder.layout(model))  # it refuses a setting that does not suit the model
    require_fit(finder, candidates)
    return candidates


def _check_sft_settings(given: dict[str, Any], candidates: Sequence[Candidate]) -> None:
    runs_sft = not candidates or any(x.train.algorithm == "sft" or x.sft_start for x in candidates)
    for key, instead in (
        ("anchor", "GRPO uses `kl`"),
        ("quantize", "GRPO must train the weights that it samples from"),
    ):
        if given.get(key) not in (None, "none") and not runs_sft:
            raise InputError(f"train.{key} would change nothing, as only SFT takes it; {instead}")
    for candidate in candidates:
        if (candidate.sft_start or candidate.train).is_quantised and not candidate.method.quantizes:
            able = ", ".join(name for name, method in METHODS.items() if method.quantizes)
            raise InputError(f"{candidate.method_name} cannot train on a quantised base; {able} can")
