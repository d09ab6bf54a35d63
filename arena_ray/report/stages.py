"""The table of each task after each stage."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from arena_ray.report.formats import Table
from arena_ray.report.naming import full_name, number, task_name
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.stages import BASE_GENERAL, BROKEN, GENERAL, StageRow, stage_rows, standing_for_the_stage

_TITLES = {GENERAL: "general", BASE_GENERAL: "the base's general", BROKEN: "broken replies"}


def own_stages(sweep: str, results: ArenaResults) -> Table | None:
    row = standing_for_the_stage(results)
    table = stages_table({"": list(stage_rows(sweep, results, row))})
    if table and row and not row.recommended:
        warning = f"The last is {full_name(row)}, which gains most but is not recommended."
        return replace(table, note=f"{table.note} {warning}")
    return table


def stages_table(sequences: Mapping[str, Sequence[StageRow]]) -> Table | None:
    """Takes the rows of each sequence by its label. One sequence alone needs no label."""
    scores: dict[tuple[str, int, str], dict[str, float]] = defaultdict(dict)
    for label, rows in sequences.items():
        for row in rows:
            scores[label, row.stage, row.name][row.benchmark] = row.score
    if not scores:
        return None
    tasks = [name for name in dict.fromkeys(name for own in scores.values() for name in own) if name not in _TITLES]
    columns = {name: task_name(name) for name in tasks} | _TITLES
    cells = [
        [f"{label} {stage}: {name}".strip(), *(number(own.get(column)) for column in columns)]
        for (label, stage, name), own in scores.items()
    ]
    note = (
        "Each row is the model that a stage gave. A task is scored on the same held-out rows at every stage. "
        "Stages may ask different general questions, so compare each with the base's score in its row."
    )
    return Table("stages", "Each task after each stage", ["after stage", *columns.values()], cells, note)
