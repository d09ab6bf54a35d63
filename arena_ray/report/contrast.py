"""What an anchor kept: one everyday question, answered by the base, a plain fine-tune and the recommended model."""

from collections.abc import Iterator
from textwrap import shorten

import numpy as np

from arena_ray.planning.plan import Plan
from arena_ray.report.naming import counted, full_name, number
from arena_ray.scoring.replies import StoredReplies
from arena_ray.scoring.results import ArenaResults
from arena_ray.store.files import Store

WIDTH = 160


def contrast(store: Store, plan: Plan, results: ArenaResults) -> Iterator[str]:
    """The question is the first on which the plain model broke and the base did not, or else the first of all."""
    rows, behaviour = [row for row in results.rows if row.status == "ok"], results.arena.of_role("behaviour")
    best = next((row for row in rows if row.recommended and row.anchor != "none"), None)
    plain = next(
        (x for x in rows if best and (x.method, x.anchor, x.alpha, x.final) == (best.method, "none", 1, True)), None
    )
    if not (best and plain and behaviour):
        return
    base, benchmark = rows[0], behaviour[0]
    yield (
        f"\nWith no anchor, {counted(plain.step or 0, 'step')} change the target score by "
        f"{number(plain.target.delta.value, '+.1f')} and the general score by "
        f"{number(plain.general.delta.value, '+.1f') or 'nothing that is measured'}, and {plain.broken:.0f}% of "
        "everyday replies break."
    )
    before, after = (results.scorer.by_question(row.point)[benchmark.name][0] for row in (base, plain))
    place, stored = int(np.argmax(after < before)), StoredReplies(store, results.scorer, plan.evaluation.shard_size)
    named = {"the base": base, full_name(plain): plain, f"recommended, {full_name(best)}": best}
    replies = {name: reply for name, row in named.items() for reply in stored.of(row.point, benchmark, [place])[:1]}
    for question in {reply.question for reply in replies.values()}:
        yield f"  {shorten(question, WIDTH)}"
    for name, reply in replies.items():
        yield f"    {name}: {shorten(reply.response, WIDTH) or '(empty)'}"
