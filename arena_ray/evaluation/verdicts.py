"""Grading stored generations."""

import json
import math

import pyarrow as pa

from actors.grading import GradingPool
from arena_ray.errors import ArenaError
from arena_ray.evaluation.units import Point, Shard, generations_name, verdicts_name
from arena_ray.store.files import Store
from arena_ray.tasks.graders import Verdict
from arena_ray.tasks.graders.batch import grade_all


def grade_shard(store: Store, pool: GradingPool, point: Point, shard: Shard) -> None:
    if (table := store.read_table(generations_name(point, shard))) is None:
        raise ArenaError(f"{store.address(generations_name(point, shard))} is missing or torn")
    if not all(map(math.isfinite, table["mean_logprob"].to_pylist())):
        raise ArenaError("the model's log-probabilities are not finite")
    golds = [shard.questions[number].gold for number in table["question"].to_pylist()]
    graded: list[tuple[Verdict, str | None]]
    if shard.grader is None:
        graded = [(Verdict(logprob), None) for logprob in table["mean_logprob"].to_pylist()]
    else:
        graded = list(grade_all(pool, shard.grader, zip(table["response"].to_pylist(), golds, strict=True)))
        if all(error for _, error in graded):
            raise ArenaError(f"the grader {shard.grader.name} failed on every reply: {graded[0][1]}")
    columns = {
        "gold": pa.array([json.dumps(gold, ensure_ascii=False) for gold in golds]),
        "score": pa.array([verdict.score for verdict, _ in graded], pa.float64()),
        "answered": pa.array([verdict.answered for verdict, _ in graded]),
        "extras": pa.array([json.dumps(verdict.extras) for verdict, _ in graded]),
        "error": pa.array([error for _, error in graded], pa.string()),
    }
    for name, column in columns.items():
        table = table.append_column(name, column)
    store.write_table(verdicts_name(point.key, shard.key), table)
