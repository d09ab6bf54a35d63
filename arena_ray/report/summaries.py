"""A second MLflow experiment for each sweep, with a slim run for each point and a saved view of their scores.

MLflow's comparison plots draw no tooltip for a run that has many metrics, and its list shows no metric unless a
saved view asks for it.
"""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from actors.tracking import Run
from arena_ray.planning.plan import ROLES
from arena_ray.report.naming import point_name, trial_name, verdict
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import PooledRow
from arena_ray.store.keys import key_of

VIEW = "scores"
MOST_PARAMS = 8
_METRICS = [f"metrics.`{name}`" for name in (*ROLES, "target_delta", "general_delta")]
_COLUMNS = [*_METRICS, "tags.`pareto`", "tags.`verdict`"]
_NAME = "attributes.`Run Name`"
_STATE = {
    "selectedColumns": _COLUMNS,
    "columnOrder": [_NAME, *_COLUMNS],
    "columnWidths": {_NAME: 320} | dict.fromkeys(_COLUMNS, 110),
    "orderByKey": _METRICS[0],
    "orderByAsc": False,
}
_HOW = (
    "One run for each point, with its seeds averaged. To plot the trade-off: select all runs, press Compare, open "
    "Scatter Plot, and choose `general` for X and `target` for Y. For the front alone, first search for "
    "`tags.pareto = 'true'`. The experiment `{}` has every metric, the training curves and the report."
)


def experiment_of(sweep: str) -> str:
    return f"{sweep} (compare)"


def experiment_tags(sweep: str) -> dict[str, str]:
    return {f"mlflow.sharedViewState.{VIEW}": json.dumps(_STATE), "mlflow.note.content": _HOW.format(sweep)}


def summary_runs(arenas: Sequence[ArenaResults]) -> Iterator[Run]:
    """Their parameters are those in which the points differ."""
    rows = [(results, row) for results in arenas for row in results.pooled]
    settings = [_settings(row) for _, row in rows]
    names = dict.fromkeys(name for own in settings for name in own)
    varying = [name for name in names if len({str(own[name]) for own in settings if name in own}) > 1][:MOST_PARAMS]
    for (results, row), own in zip(rows, settings, strict=True):
        scores: dict[str, float] = {role: results.level(row, role) for role in ROLES}
        scores |= {f"{role}_delta": row.score(role).delta.value for role in ROLES}
        metrics = {name: round(value, 2) for name, value in scores.items() if not math.isnan(value)}
        where = f" [{row.model.rpartition('/')[2]} {row.domain}]" * (len(arenas) > 1)
        name = f"{point_name(row)} {trial_name(row)}".strip() + where  # a long name is cut at its end
        tags = {"pareto": str(row.pareto).lower(), "verdict": verdict(row), "partial": str(row.partial).lower()}
        params = {name: own[name] for name in varying if name in own}
        yield Run(key_of(row.trial, row.point, name, params, metrics), name, params=params, tags=tags, metrics=metrics)


def _settings(row: PooledRow) -> dict[str, Any]:
    own = {"method": row.method, "alpha": row.alpha, "model": row.model, "domain": row.domain}
    own |= {} if row.is_base else {"algorithm": row.algorithm, "variant": row.variant, **json.loads(row.params)}
    return {name: value for name, value in own.items() if value is not None}
