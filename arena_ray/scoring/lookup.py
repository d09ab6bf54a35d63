"""The point that a few words stand for: `SWEEP`, `SWEEP:lora rank=8`, `SWEEP:lora alpha=0.5`, or a key."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.config.grid import one_variant
from arena_ray.errors import InputError
from arena_ray.models.chat import Chat
from arena_ray.models.source import Source
from arena_ray.planning.plan import Plan
from arena_ray.scoring.results import ArenaResults, collect
from arena_ray.scoring.rows import PointRow, PooledRow
from arena_ray.scoring.scorer import Scorer
from arena_ray.store.files import Store
from arena_ray.updates.variants import Variant

POOLED = "pooled"
"""With this word, a key stands for all of its experiment's seeds."""


@dataclass(frozen=True)
class Side:
    """One side of a comparison: a point, or the seeds of one."""

    name: str
    scorer: Scorer
    keys: list[str]
    """Of its seeds."""
    shard_size: int
    is_complete: bool
    was_picked: bool
    """Whether the selection half chose it, as the best of a trial or a sweep."""


@dataclass(frozen=True)
class ScoredPoint:
    """A point, with the sweep and the results that it belongs to."""

    plan: Plan
    results: ArenaResults
    row: PointRow
    was_picked: bool = False

    def checkpoint(self) -> "ScoredPoint":
        """Of pooled seeds, the one that stands for them."""
        described = self.row.checkpoint, self.row.variant_options, self.row.variant
        return replace(
            self, row=next(x for x in self.results.rows if (x.checkpoint, x.variant_options, x.variant) == described)
        )

    def model(
        self, store: Store, base: str | None = None, data_dir: Path | None = None
    ) -> tuple[Checkpoint, Variant, Chat]:
        """Returns what its weights follow from, and how it is prompted."""
        row, arena = self.row, self.results.arena
        if row.checkpoint is None:
            raise InputError(f"that is the base model, {row.model}, and no tuned one")
        trial = next(trial for trial in arena.trials if trial.key == row.trial)
        if arena.start:
            base = store.address(arena.start)
        checkpoint = Checkpoint.open(row.checkpoint, base or trial.base, data_dir)
        chat = replace(checkpoint.chat(), **trial.chat)
        if trial.base and (tokenizer := self.plan.config["chat"]["tokenizer"]):
            chat = replace(chat, tokenizer=Source.find(tokenizer, data_dir))
        return checkpoint, one_variant(row.variant, json.loads(row.variant_options)), chat


def look_up(store: Store, reference: str) -> Side:
    scored = find_point(store, reference)
    plan, results, row = scored.plan, scored.results, scored.row
    keys = results.seeds_of(row) if isinstance(row, PooledRow) else [row.point]
    name = f"{plan.name}: {_name(row)}"
    return Side(name, results.scorer, keys, plan.evaluation.shard_size, not row.partial, scored.was_picked)


def find_point(store: Store, reference: str) -> ScoredPoint:
    """A trial stands for its best point, and a sweep for its recommended one. Seeds are pooled unless one is named."""
    sweep, _, text = reference.partition(":")
    words = re.findall(r"[^\s,]+", text)
    sweeps = store.names("sweeps")
    if sweep not in sweeps and re.fullmatch("[0-9a-f]{24}", reference):
        holders = [
            name for name in sweeps if f'"{reference}"'.encode() in (store.read(f"sweeps/{name}/sweep.json") or b"")
        ]
        sweep = next(iter(holders), sweep)
        words = [reference]
    if (plan := Plan.load(store, sweep) if sweep in sweeps else None) is None:
        raise store.unknown_sweep(sweep)
    by_seed = POOLED not in words and any(re.fullmatch(r"seed=.*|[0-9a-f]{24}", word) for word in words)
    rows = [(arena, row) for arena in collect(store, plan) for row in (arena.rows if by_seed else arena.pooled)]
    rows = [(arena, row) for arena, row in rows if row.status == "ok"]
    matching = [(arena, row) for arena, row in rows if set(map(_plain, words)) <= _words_of(row)]
    if words == ["base"]:  # which may also be the name of the model's folder
        matching = [(arena, row) for arena, row in matching if row.is_base]
    if words and (plain := [(arena, row) for arena, row in matching if row.anchor == "none"]):
        matching = plain  # an anchored trial is meant only where its anchor is named
    was_picked = _distinct(matching) > 1 or not words
    if was_picked:
        one_trial = len({row.trial for _, row in matching}) == 1
        picked = [(arena, row) for arena, row in matching if (row.chosen if one_trial else row.recommended)]
        whole = {row.trial for _, row in matching}
        is_whole = sum(row.trial in whole and row.final for _, row in rows) <= len(matching)
        matching = picked if len(picked) == 1 and is_whole else matching
    if _distinct(matching) != 1 or (not words and not matching[0][1].recommended):
        examples = [row for _, row in (matching or rows)[:8]]
        if len(plan.arenas) > 1:
            choices = "; ".join(f"{row.model} {row.domain} {_name(row)}" for row in examples)
        else:
            choices = "; ".join(map(_name, examples))
        raise InputError(f"'{reference}' names {len(matching) or 'no'} scored points; name one, such as: {choices}")
    return ScoredPoint(plan, *matching[0], was_picked)


def _distinct(found: Sequence[tuple[ArenaResults, PointRow]]) -> int:
    return len({(results.arena.key, row.point) for results, row in found})


def _name(row: PointRow) -> str:
    if row.is_base:
        return "base"
    trial = f"{row.trial_label} grpo" if row.algorithm == "grpo" else row.trial_label
    return f"{trial} {row.point_label}"


def _plain(word: str) -> str:
    """So that `alpha=1.0` is `alpha=1`."""
    key, _, value = word.partition("=")
    try:
        return f"{key}={float(value):.4g}"
    except ValueError:
        return word


def _words_of(row: PointRow) -> set[str]:
    named = [
        f"seed={row.seed}",
        f"path={row.path}",
        f"anchor={row.anchor}",
        row.model,
        row.model.rpartition("/")[2],
        row.domain,
        POOLED,
    ]
    return set(
        map(_plain, [*_name(row).replace(",", " ").split(), *named, row.algorithm, row.method, row.trial, row.point])
    )
