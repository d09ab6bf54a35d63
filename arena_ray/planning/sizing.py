"""The defaults that follow from the hardware together with the sweep: the engine, the dtype and a 4-bit base.

They decide results, so they go by a card's whole memory. What is free at the moment only sizes passes and caches.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from arena_ray.config import grid
from arena_ray.config.cell import Cell
from arena_ray.config.loading import Config, Layer
from arena_ray.config.schema import Resources, Sweep
from arena_ray.errors import InputError
from arena_ray.planning.finder import Finder
from arena_ray.planning.fitting import SHORT_CONTEXTS, Load, engine_bytes, engine_widths
from arena_ray.planning.inputs import THINKING_TOKENS
from arena_ray.store.files import Store
from arena_ray.store.usage import stored_plan
from arena_ray.tasks.catalog import BENCHMARKS
from arena_ray.tasks.hub import UnreachableError

SHORT_REPLY_TOKENS = 64
"""Where no reply is longer, transformers has written them all before vLLM would have started."""


def sized(config: Config, store: Store) -> Config:
    """Returns the sweep with those defaults chosen. It reads data only if the card is too small for the usual ones."""
    config = with_arithmetic(config, store)
    if not config.sweep.resources.gpu or config.card is None:
        return config
    card = config.card.memory
    cells = grid.outermost_cells(config.sweep)
    config = _with_engines_that_fit(config, cells, card)
    if _needs_four_bits(Finder(config), cells, card):
        config = _with(config, sft=config.sweep.sft | {"quantize": "nf4"})
    return config


def with_arithmetic(config: Config, store: Store) -> Config:
    """Returns the sweep with its engine chosen, and on a CPU its dtype.

    A stored sweep keeps both. Any others would write other anchor text, and so train it all again.
    """
    sweep = config.sweep
    if sweep.engine == "auto":
        config = _with(config, engine=_engine(sweep, _stored_settings(store, sweep.name, sweep)))
    if _leaves_the_dtype_open(sweep) and _prefers_bf16(config, store) and _starts_from_bf16(config):
        bf16 = {"dtype": "bfloat16"}
        config = _with(config, engine_dtype="bfloat16", sft=sweep.sft | bf16, grpo=sweep.grpo | bf16)
    return config


def _leaves_the_dtype_open(sweep: Sweep) -> bool:
    """Says whether it trains on a CPU and names no dtype."""
    is_named = "engine_dtype" in sweep.model_fields_set or "dtype" in sweep.sft | sweep.grpo
    return bool(sweep.methods) and not (sweep.resources.gpu or is_named)


def _stored_settings(store: Store, name: str, sweep: Sweep) -> Layer | None:
    """Returns those of the stored sweep of that name, if it ran on the same kind of device as `sweep`."""
    plan = stored_plan(store, name)
    if plan and plan["config"].get("resources", {}).get("gpu", False) == sweep.resources.gpu:
        return plan["config"]
    return None


def _prefers_bf16(config: Config, store: Store) -> bool:
    """A new sweep follows the stored sweeps that trained its model, so that it can use their checkpoints."""
    sweep = config.sweep
    if own := _stored_settings(store, sweep.name, sweep):
        return _ran_in_bf16(own)
    stored = filter(None, (_stored_settings(store, name, sweep) for name in store.names("sweeps")))
    of_its_model = [other for other in stored if other.get("methods") and other.get("model") == sweep.model]
    if of_its_model:
        return any(map(_ran_in_bf16, of_its_model))
    return config.hardware.cpu_has_bf16


def _ran_in_bf16(settings: Layer) -> bool:
    return settings.get("engine_dtype") == settings.get("sft", {}).get("dtype") == "bfloat16"


def _starts_from_bf16(config: Config) -> bool:
    """Every model that its runs start from must be stored in bf16, so that no weight is rounded."""
    if config.continuation and config.continuation.dtype != "bfloat16":
        return False
    finder = Finder(config)
    try:
        models = [finder.source(name).config() for name in {x.model for x in grid.subjects(config.sweep)}]
    except InputError:  # whatever needs the model says so
        return False
    return all(model.get("dtype", model.get("torch_dtype")) == "bfloat16" for model in models)


def _with(config: Config, **settings: Any) -> Config:
    return replace(config, sweep=config.sweep.model_copy(update=settings))


def _engine(sweep: Sweep, stored: Layer | None) -> str:
    if find_spec("vllm") is None:
        return "transformers"
    if sweep.engine_options:
        return "vllm"
    if stored:
        return stored["engine"]
    return "transformers" if _longest_reply(sweep) <= SHORT_REPLY_TOKENS else "vllm"


def _longest_reply(sweep: Sweep) -> float:
    """Returns the limit on replies, as far as the settings show it."""
    if any(subject.algorithm == "grpo" for subject in grid.subjects(sweep)):
        return math.inf
    limit = sweep.eval.max_tokens or math.inf
    shipped = [x.max_tokens or BENCHMARKS[x.name].max_tokens for x in sweep.general if x.name in BENCHMARKS]
    return max([limit, *shipped])


def _with_engines_that_fit(config: Config, cells: list[Cell], card: int) -> Config:
    """An engine that does not fit gets a shorter context. If that is not enough, it gets GPUs of its own, or more."""
    if _engines_fit(Finder(config), cells, card):
        return config
    shortened = config
    if context := _shorter_context(Finder(config)):
        shortened = _with(config, eval=config.sweep.eval.model_copy(update={"max_length": context}))
    candidates = [shortened, *(_with(config, resources=resources) for resources in _more_gpus(config, cells))]
    return next((x for x in candidates if _engines_fit(Finder(x), cells, card)), shortened)


def _more_gpus(config: Config, cells: list[Cell]) -> Iterator[Resources]:
    """Yields the resources with which engines take more of the GPUs at hand, as far as the user has left that open."""
    sweep, resources = config.sweep, config.sweep.resources
    if config.hardware.gpus == 1 or resources.rollout_engines == 0:
        return
    if resources.rollout_engines is None and any(cell.train.sample_tokens for cell in cells):
        yield resources.model_copy(update={"rollout_engines": resources.most_workers})
    if sweep.engine == "vllm" and "engine_gpus" not in resources.model_fields_set:
        finder = Finder(config)
        models = {*finder.external_bases(), *(cell.subject.model for cell in cells)}
        widths = set.intersection(*(set(engine_widths(finder.layout(model))) for model in models))
        for gpus in sorted(widths):
            if gpus <= (config.hardware.gpus or gpus):
                yield resources.model_copy(update={"engine_gpus": gpus})


def _engines_fit(finder: Finder, cells: list[Cell], card: int) -> bool:
    sweep = finder.sweep
    needs = [Load.of(finder, cell).for_the_engine for cell in cells]
    needs += [engine_bytes(finder.layout(base), sweep, sweep.eval.max_length) for base in finder.external_bases()]
    return max(needs, default=0) <= card


def _shorter_context(finder: Finder) -> int | None:
    """Returns the shortest context that holds every question with its reply."""
    sweep = finder.sweep
    if "max_length" in sweep.eval.model_fields_set:
        return None
    domains = {subject.domain for subject in grid.subjects(sweep)}
    try:
        benchmarks = [x for domain in domains for group in finder.benchmarks(domain).values() for x in group]
    except UnreachableError:  # `plan` goes on without data, and a sweep says so itself
        return max(SHORT_CONTEXTS)
    for context in SHORT_CONTEXTS:
        if all(finder.prompts_fit(x, context - x.max_tokens - THINKING_TOKENS) for x in benchmarks):
            return context
    return None


def _needs_four_bits(finder: Finder, cells: list[Cell], card: int) -> bool:
    """Says whether some trials fit only on a 4-bit base. All then take one, so that they can be compared."""
    if "quantize" in finder.sweep.sft or find_spec("bitsandbytes") is None:
        return False
    loads = [Load.of(finder, cell) for cell in cells]
    too_large = [load for load in loads if load.least() > card]
    return bool(too_large) and all(
        load.can_quantise and load.with_settings({"train.quantize": "nf4"}).least() <= card for load in too_large
    )
