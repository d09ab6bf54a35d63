"""The defaults that follow from the hardware together with the sweep: the engine, its context, and a 4-bit base.

They decide results, so they go by a card's whole memory. What is free at the moment only sizes passes and caches.
"""

import math
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from arena_ray.config import grid
from arena_ray.config.cell import Cell
from arena_ray.config.loading import Config
from arena_ray.config.schema import Sweep
from arena_ray.planning.finder import Finder
from arena_ray.planning.fitting import SHORT_CONTEXTS, Load, engine_bytes
from arena_ray.planning.inputs import THINKING_TOKENS
from arena_ray.store.files import Store
from arena_ray.store.usage import stored_plan
from arena_ray.tasks.catalog import BENCHMARKS
from arena_ray.tasks.hub import UnreachableError

SHORT_REPLY_TOKENS = 64
"""Where no reply is longer, transformers has written them all before vLLM would have started."""


def sized(config: Config, store: Store) -> Config:
    """Returns the sweep with those defaults chosen. It reads data only if the card is too small for the usual ones."""
    config = with_engine(config, store)
    if not config.sweep.resources.gpu or config.card is None:
        return config
    card = config.card.memory
    cells = grid.outermost_cells(config.sweep)
    if context := _shorter_context(Finder(config), cells, card):
        config = _with(config, eval=config.sweep.eval.model_copy(update={"max_length": context}))
    if _needs_four_bits(Finder(config), cells, card):
        config = _with(config, sft=config.sweep.sft | {"quantize": "nf4"})
    return config


def with_engine(config: Config, store: Store) -> Config:
    if config.sweep.engine != "auto":
        return config
    return _with(config, engine=_engine(config.sweep, store))


def _with(config: Config, **settings: Any) -> Config:
    return replace(config, sweep=config.sweep.model_copy(update=settings))


def _engine(sweep: Sweep, store: Store) -> str:
    """A stored sweep keeps its engine, since another would write other anchor text and so train it all again."""
    if find_spec("vllm") is None:
        return "transformers"
    if sweep.engine_options:
        return "vllm"
    stored = stored_plan(store, sweep.name)
    if stored and stored["config"].get("resources", {}).get("gpu") == sweep.resources.gpu:
        return stored["config"]["engine"]
    return "transformers" if _longest_reply(sweep) <= SHORT_REPLY_TOKENS else "vllm"


def _longest_reply(sweep: Sweep) -> float:
    """Returns the limit on replies, as far as the settings show it."""
    if any(subject.algorithm == "grpo" for subject in grid.subjects(sweep)):
        return math.inf
    limit = sweep.eval.max_tokens or math.inf
    shipped = [x.max_tokens or BENCHMARKS[x.name].max_tokens for x in sweep.general if x.name in BENCHMARKS]
    return max([limit, *shipped])


def _shorter_context(finder: Finder, cells: list[Cell], card: int) -> int | None:
    """Returns the shortest context that holds every question with its reply, if the usual one does not fit."""
    sweep = finder.sweep
    if "max_length" in sweep.eval.model_fields_set:
        return None
    bases = finder.external_bases()
    needs = [Load.of(finder, cell).for_the_engine for cell in cells]
    needs += [engine_bytes(finder.layout(base), sweep, sweep.eval.max_length) for base in bases]
    if max(needs, default=0) <= card:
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
