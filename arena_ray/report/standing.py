"""One point against another: why it lost, on what they tie, and what an anchor cost and saved."""

from math import isnan

from arena_ray.analysis.contest import NEAR_BEST
from arena_ray.analysis.intervals import difference
from arena_ray.planning.plan import ROLES
from arena_ray.report.formats import Table
from arena_ray.report.naming import full_name
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import PooledRow

_SUBJECTS = {"target": "the task", "general": "general questions"}
ANCHOR = (
    "An anchor is a second training loss, which holds the model to what the base does on other text. "
    "A repair does that to a model that is trained already."
)


def against(results: ArenaResults, row: PooledRow, other: PooledRow) -> str:
    """Such as `ties on the task, and is 5.1 points lower on general questions`. It agrees with `compare`."""
    scorer, found = results.scorer, []
    ours, theirs = (scorer.by_question(*results.seeds_of(x)) for x in (row, other))
    for role in ROLES:
        gap = difference(ours, theirs, scorer.terms(results.arena.of_role(role)))
        if gap.low > 0 or gap.high < 0:
            found.append(
                f"is {abs(gap.value):.1f} points {'higher' if gap.value > 0 else 'lower'} on {_SUBJECTS[role]}"
            )
        elif not isnan(gap.value):
            found.append(f"ties on {_SUBJECTS[role]}")
    return ", and ".join(found)


def standing(results: ArenaResults, row: PooledRow, best: PooledRow | None) -> str:
    """Why it is not the recommended point, which is `best`."""
    decision = results.decision
    bars = {decision.entrants[place][0][1].key: bar for place, bar in decision.outcome.barred.items()}
    if row is best:
        return "It is the recommended point."
    if not row.final:
        reason = "An earlier step's checkpoint does not compete."
    elif row.task_only and not decision.rules.only_task:
        reason = "It is task-only: it clearly breaks replies, or loses over a fifth of a general score."
    elif bars.get(row.point) == "over_limit":
        reason = "It is not shown to keep your max_drop."
    elif best is None:
        reason = "No point has been shown to beat the base and a constant reply."
    elif row.target.select_delta < (1 if decision.rules.only_task else NEAR_BEST) * best.target.select_delta:
        reason = "It gained too little on the questions that picked the winner."
    else:
        reason = "On the questions that picked the winner, it did not both gain enough and forget less."
    other = "the recommended point" if best else "the base"
    return f"{reason} Against {other} it {against(results, row, best or results.pooled[0])}."


def anchor_costs(results: ArenaResults) -> Table | None:
    """Each trial that has an anchor or a repair, against the same trial without. Both are at their best point."""
    trials, rows = {trial.key: trial for trial in results.arena.trials}, []
    best = {trials[row.trial].experiment: row for row in results.pooled if row.chosen}
    for row in best.values():
        if plain := best.get(trials[row.trial].unanchored or ""):
            verdict = f"With it, the model {against(results, row, plain)}."
            verdict += "".join(
                f" {x} it, it is task-only." for x, y in (("With", row), ("Without", plain)) if y.task_only
            )
            rows.append([full_name(row), full_name(plain), verdict])
    header = ["best with it", "best without it", "verdict"]
    return Table("anchors", "What each anchor cost and saved", header, rows, ANCHOR, name_columns=3) if rows else None
