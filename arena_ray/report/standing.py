"""One point against another: on what they differ, and on what they tie."""

from math import isnan

from arena_ray.analysis.intervals import difference
from arena_ray.planning.plan import ROLES
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import PooledRow

_SUBJECTS = {"target": "the task", "general": "general questions"}


def against(results: ArenaResults, row: PooledRow, other: PooledRow) -> str:
    """Such as `ties on the task, and is 5.1 points lower on general questions`. It agrees with `compare`."""
    scorer, clauses = results.scorer, []
    ours, theirs = (scorer.by_question(*results.seeds_of(x)) for x in (row, other))
    for role in ROLES:
        gap = difference(ours, theirs, scorer.terms(results.arena.of_role(role)))
        if gap.low > 0 or gap.high < 0:
            clauses.append(
                f"is {abs(gap.value):.1f} points {'higher' if gap.value > 0 else 'lower'} on {_SUBJECTS[role]}"
            )
        elif not isnan(gap.value):
            clauses.append(f"ties on {_SUBJECTS[role]}")
    return ", and ".join(clauses)


def standing(results: ArenaResults, row: PooledRow, best: PooledRow | None) -> str:
    """Says what rules the point out, if anything does, and how it compares with `best`, the recommended one."""
    if row is best:
        return "It is the recommended point."
    other = "the recommended point" if best else "the base"
    comparison = f"Against {other} it {against(results, row, best or results.pooled[0])}."
    return f"{_bar(results, row)} {comparison}".strip()


def _bar(results: ArenaResults, row: PooledRow) -> str:
    decision = results.decision
    bars = {decision.entrants[place][0][1].key: bar for place, bar in decision.outcome.barred.items()}
    if not row.final:
        return "An earlier step's checkpoint does not compete."
    if row.task_only and not decision.rules.only_task:
        return "It is task-only."
    if bars.get(row.point) == "over_limit":
        return "It is not shown to keep your max_drop."
    return ""
