"""When the point that gains most is task-only: what it lost, some of its replies, and what would do better."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from textwrap import shorten

import numpy as np

from arena_ray.planning.plan import Plan, Trial
from arena_ray.report.naming import full_name
from arena_ray.scoring.decision import breached_by
from arena_ray.scoring.replies import GradedReply, StoredReplies
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import PointRow
from arena_ray.store.files import Store

SHOWN_REPLIES = 3
WIDTH = 200


@dataclass(frozen=True)
class TaskOnly:
    """The warning that the point which gains most is task-only."""

    text: str
    replies: Sequence[tuple[str, str]]
    """Each is a question with its reply."""
    remedy: str

    def lines(self) -> list[str]:
        shown = [f"  {question}\n    -> {reply}" for question, reply in self.replies]
        return [self.text, *shown, self.remedy]


def task_only(store: Store, plan: Plan, results: ArenaResults) -> TaskOnly | None:
    tuned = [row for row in results.rows if row.status == "ok" and row.final and not row.is_base]
    top = max(
        tuned, key=lambda x: (np.nan_to_num(round(x.target.delta.value, 6)), x.recommended, x.alpha or 0, x.task_only)
    )
    if not top.task_only or plan.evaluation.task_only or top.target.delta.value <= 0:
        return None
    evidence, replies = breakage(store, plan, results, top)
    text = (
        f"{full_name(top)} gains most, but is task-only: {evidence}. If only the task matters, set eval.task_only=true."
    )
    return TaskOnly(text, replies, _remedy(store, plan, results, top))


def breakage(store: Store, plan: Plan, results: ArenaResults, row: PointRow) -> tuple[str, list[tuple[str, str]]]:
    """What shows a point to be task-only, and some questions with its replies."""
    scorer, arena = results.scorer, results.arena
    breached = breached_by(scorer, results.decision.rules, row.point)
    benchmarks = [
        x
        for x in (*arena.of_role("earlier"), *arena.of_role("behaviour"), *arena.of_role("general"))
        if x.name in breached
    ]
    stored = StoredReplies(store, scorer, plan.evaluation.shard_size)
    losses = []
    replies = list[GradedReply]()
    own = scorer.by_question(row.point)
    base = scorer.by_question(arena.base.key)
    for benchmark in benchmarks:
        after, change = scorer.level([row.point], own, scorer.terms([benchmark]))
        before = after - change.value
        if benchmark.role == "behaviour":
            losses.append(f"broken replies on {benchmark.name} rise from {100 - before:.0f}% to {100 - after:.0f}%")
        else:
            losses.append(f"{benchmark.name} falls from {before:.0f} to {after:.0f}")
        lost = np.flatnonzero(own[benchmark.name][0] < base[benchmark.name][0])[:SHOWN_REPLIES].tolist()
        replies += [reply for reply in stored.of(row.point, benchmark, lost) if reply.sample == 0]
    shown = [(shorten(x.question, WIDTH), shorten(x.response, WIDTH) or "(empty)") for x in replies[:SHOWN_REPLIES]]
    return ", ".join(losses) or "the race ruled it out", shown


def _remedy(store: Store, plan: Plan, results: ArenaResults, top: PointRow) -> str:
    """An anchor where none has been tried, else a repair, and else a stronger pull towards the base."""
    trials: Sequence[Trial] = results.arena.trials
    trial = next(trial for trial in trials if trial.key == top.trial)
    command, is_trained_here = plan.command, trial.checkpoints[0].stored is not None
    if command[:1] == ["rewind"]:
        return f"To forget less, try: {_spelt(['repair', *command[1:]], store)}"
    if is_trained_here and trial.algorithm == "sft" and all(other.anchor == "none" for other in trials):
        setting = "train.anchor=[none, kl]"
    elif plan.config["search"] != "grid" or results.arena.start:  # neither can be repaired
        setting = "train.anchor={kind: kl, weight: 2}" if trial.algorithm == "sft" else "grpo.kl=0.05"
    else:
        setting = "repair.anchor.weight=1" if plan.config.get("repair") else "repair=true"
    if not command:
        return f"To forget less, try it again with {setting}"
    return f"To forget less, try: {_spelt([*command, '--set', setting], store)}"


def _spelt(words: Sequence[str], store: Store) -> str:
    return shlex.join(["arena-ray", *words, "--storage", store.uri])
