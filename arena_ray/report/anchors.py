"""What an anchor did: a run that has one, beside the same method with none."""

from collections.abc import Iterator
from textwrap import shorten
from typing import Any

import numpy as np

from arena_ray.planning.plan import Plan, Trial
from arena_ray.report.formats import Table
from arena_ray.report.naming import counted, full_name, number
from arena_ray.report.standing import against
from arena_ray.scoring.replies import StoredReplies
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import PooledRow
from arena_ray.store.files import Store

ANCHOR = (
    "An anchor is a second training loss, which holds the model to what the base does on other text. "
    "A repair does that to a model that is trained already."
)
WIDTH = 160


def _pairs(results: ArenaResults) -> Iterator[tuple[PooledRow, PooledRow]]:
    """Yields the best point of each anchored trial, with that of the same trial with no anchor.

    Where there is no such trial, the short run that `unanchored_run` adds stands for it.
    """
    trials = {trial.key: trial for trial in results.arena.trials}
    best = {trials[row.trial].experiment: row for row in results.pooled if row.chosen}
    short_runs = [row for row in best.values() if trials[row.trial].params.get("anchor") == "none"]
    for row in best.values():
        if row.anchor == "none":
            continue
        trial = trials[row.trial]
        alike = (short for short in short_runs if _other_settings(trials[short.trial]) == _other_settings(trial))
        if plain := best.get(trial.unanchored or "") or next(alike, None):
            yield row, plain


def _other_settings(trial: Trial) -> dict[str, Any]:
    """Returns all but its anchor and its steps."""
    settings = {name: value for name, value in trial.params.items() if not name.startswith(("anchor", "steps"))}
    return settings | {"method": trial.method, "algorithm": trial.algorithm}


def _effect(results: ArenaResults, anchored: PooledRow, plain: PooledRow) -> str:
    sentences = [f"With it, the model {against(results, anchored, plain)}."]
    if number(anchored.broken) and number(plain.broken):
        sentences.append(f"Of its everyday replies {anchored.broken:.0f}% break, and without it {plain.broken:.0f}%.")
    if anchored.anchor != "repair" and anchored.step != plain.step:
        steps = counted(plain.step or 0, "step")
        sentences.append(f"The run with no anchor had {steps} and the other {anchored.step}, which moves scores too.")
    return " ".join(sentences)


def anchor_costs(results: ArenaResults) -> Table | None:
    """Returns a row for each trial that has an anchor or a repair, if it can be compared with one that has none."""
    rows = [
        [full_name(anchored), full_name(plain), _effect(results, anchored, plain)]
        for anchored, plain in _pairs(results)
    ]
    if not rows:
        return None
    header = ["with the anchor", "with no anchor", "difference"]
    return Table("anchors", "What the anchor did", header, rows, ANCHOR, name_columns=3)


def everyday_reply(store: Store, plan: Plan, results: ArenaResults) -> Table | None:
    """Returns one everyday prompt, as the base, a model with no anchor and the recommended model answer it.

    The prompt is the first on which the model with no anchor broke and the base did not, or else the first of all.
    """
    pairs = [pair for pair in _pairs(results) if pair[0].recommended]
    behaviour = results.arena.of_role("behaviour")
    if not (pairs and behaviour):
        return None
    (anchored, plain), benchmark = pairs[0], behaviour[0]
    base = results.pooled[0]
    before = results.scorer.by_question(base.point)[benchmark.name][0]
    after = results.scorer.by_question(plain.point)[benchmark.name][0]
    place = int(np.argmax(after < before))
    stored = StoredReplies(store, results.scorer, plan.evaluation.shard_size)
    rows = []
    for name, row in {"the base": base, "with no anchor": plain, "with the anchor": anchored}.items():
        reply = stored.of(row.point, benchmark, [place])[0]
        rows.append([name, shorten(reply.response, WIDTH) or "(empty)"])
    return Table("everyday_reply", f'Asked "{shorten(reply.question, WIDTH)}"', ["model", "reply"], rows)
