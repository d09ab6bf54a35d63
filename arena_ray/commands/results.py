"""A sweep's tables, for `load_results`. A finished sweep's are read without importing torch."""

import pyarrow as pa

from arena_ray.errors import InputError, unknown
from arena_ray.report.heartbeat import Heartbeat
from arena_ray.store.files import Store

STORED = ("results", "pooled", "benchmarks", "spectra")
TABLES = (*STORED, "replies", "history", "pilots", "rollouts", "stages")


def load(store: Store, sweep: str, table: str) -> pa.Table:
    if table not in TABLES:
        raise unknown("table", table, TABLES)
    is_current = table in STORED and Heartbeat.load(store, sweep) is None
    if is_current and (stored := store.read_table(f"sweeps/{sweep}/{table}.parquet")) is not None:
        return _with_addresses_in(store, stored)
    return _computed(store, sweep, table)


def _with_addresses_in(store: Store, table: pa.Table) -> pa.Table:
    """The table names its checkpoints where the store was when it was written."""
    if "checkpoint" not in table.column_names:
        return table
    before = table["checkpoint"].to_pylist()
    now = {address: address and store.rehomed(address) for address in set(before)}
    column = pa.array([now[address] for address in before], pa.string())
    return table.set_column(table.column_names.index("checkpoint"), "checkpoint", column)


def _computed(store: Store, sweep: str, table: str) -> pa.Table:
    from arena_ray.planning.plan import Plan
    from arena_ray.scoring.replies import ReplyRow, reply_rows
    from arena_ray.scoring.results import as_tables, collect, history_table, rollouts_table
    from arena_ray.scoring.rows import PilotRow, SpectrumRow
    from arena_ray.scoring.stages import StageRow, stage_rows, standing_for_the_stage
    from arena_ray.store.columns import to_table

    plan = Plan.require(store, sweep)
    if table == "stages":
        arenas = collect(store, plan)
        return to_table(StageRow, (row for x in arenas for row in stage_rows(sweep, x, standing_for_the_stage(x))))
    if table == "pilots":
        rows = [PilotRow(model=x.model, domain=x.domain, **dict(pilot)) for x in plan.arenas for pilot in x.pilots]
        return to_table(PilotRow, rows)
    arenas = collect(store, plan)
    size = plan.evaluation.shard_size
    if table == "replies":
        return to_table(ReplyRow, (row for results in arenas for row in reply_rows(store, results, size)))
    if table == "history":
        return history_table(store, arenas)
    if table == "rollouts":
        return rollouts_table(store, arenas)
    if table == "spectra" and not any(arena.modules for arena in plan.arenas):
        raise InputError(f"{sweep} has no spectra, as analysis.spectra is false")
    return as_tables(arenas).get(table, to_table(SpectrumRow, ()))
