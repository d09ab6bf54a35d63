"""What the recommended model does with prompts that only look like its task's."""

from textwrap import shorten

from arena_ray.planning.plan import Plan
from arena_ray.scoring.replies import StoredReplies
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import PointRow
from arena_ray.store.files import Store

WIDTH = 100


def near_the_task(store: Store, plan: Plan, results: ArenaResults, row: PointRow) -> str | None:
    """Gives the count of broken replies with one example. That is a broken one, if the base's reply to it is sound."""
    benchmark = next((x for x in results.arena.of_role("shown") if x.kind.shows_behaviour), None)
    if benchmark is None:
        return None
    stored = StoredReplies(store, results.scorer, plan.evaluation.shard_size)
    own = stored.of(row.point, benchmark)
    of_base = stored.of(results.arena.base.key, benchmark)
    if not own or len(own) != len(of_base):
        return None
    newly_broken = [ours for ours, theirs in zip(own, of_base, strict=True) if theirs.correct and not ours.correct]
    example = newly_broken[0] if newly_broken else own[-1]
    has_instruction = plan.config.get("instruction")
    what = (
        "of the task's prompts without the instruction" if has_instruction else "prompts that only look like the task"
    )
    sentences = [
        f"Asked {len(own)} {what}, it gives a bare label, code or another broken reply to "
        f"{sum(not x.correct for x in own)}, and the base to {sum(not x.correct for x in of_base)}.",
        f'To "{shorten(example.question, WIDTH)}" it replies "{shorten(example.response, WIDTH)}".',
    ]
    if not has_instruction and 10 * len(newly_broken) > len(own):
        sentences.append("If it must also chat near its task, mark the task's prompts with --instruction TEXT.")
    return " ".join(sentences)
