"""One point's stored verdicts, reduced to a value for each question."""

import json
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from arena_ray.analysis.intervals import pass_at
from arena_ray.evaluation.record import ArenaRecord, BenchmarkRecord, Role
from arena_ray.evaluation.units import verdicts_name
from arena_ray.store.files import Store
from arena_ray.tasks.graders.batch import mean_extras
from arena_ray.tasks.loading import LIKELIHOOD

_COLUMNS = ["score", "answered", "extras", "error", "stop_reason", "tokens", "rounding_error"]


@dataclass(frozen=True)
class Scores:
    values: dict[str, np.ndarray]
    """By benchmark: each question's score in percent, or its mean log-probability."""
    details: dict[str, dict[str, float]]
    rounding_error: float


def read_verdicts(store: Store, point: str, benchmark: BenchmarkRecord, columns: list[str]) -> pa.Table | None:
    """A row for each sample of each question, in order; None unless every shard is there."""
    tables = [store.read_table(verdicts_name(point, shard), columns) for shard in benchmark.shards]
    return None if any(table is None for table in tables) else pa.concat_tables(tables)


def read_scores(store: Store, arena: ArenaRecord, point: str) -> Scores | None:
    """None if any benchmark is missing: a mean over the others would be a different score."""
    values, details, rounding_error = {}, {}, 0.0
    for benchmark in arena.benchmarks:
        if (table := read_verdicts(store, point, benchmark, _COLUMNS)) is None:
            return None
        scores = table["score"].to_numpy().reshape(-1, benchmark.samples)
        values[benchmark.name] = scores.mean(1) * (1 if benchmark.grader == LIKELIHOOD else 100)
        details[benchmark.name] = _details(table, scores, benchmark)
        rounding_error = table["rounding_error"][0].as_py()
    return Scores(values, details, rounding_error)


def _details(table: pa.Table, scores: np.ndarray, benchmark: BenchmarkRecord) -> dict[str, float]:
    weights = np.repeat(benchmark.weights, benchmark.samples)
    details = {
        "truncated": 100 * np.mean(table["stop_reason"].to_numpy() == "length"),
        "no_answer": 100 * np.mean(~table["answered"].to_numpy()),
        "grader_errors": 100 * (1 - table["error"].null_count / len(table)),
        "response_tokens": table["tokens"].to_numpy().mean(),
    }
    if benchmark.grader == LIKELIHOOD:
        details["mean_logprob"] = scores.mean()
    details |= mean_extras([json.loads(text) for text in table["extras"].to_pylist()], weights.tolist())
    for k in sorted({1, 4, 16, benchmark.samples}) if benchmark.samples > 1 else ():
        if k <= benchmark.samples:
            chances = [pass_at(k, benchmark.samples, int(right)) for right in (scores >= 1).sum(1)]
            details[f"pass@{k}"] = 100 * np.average(chances, weights=benchmark.weights)
    return {name: float(value) for name, value in details.items()}


def quick_mean(arena: ArenaRecord, scores: Scores, role: Role, selection: bool = False) -> float:
    """A role's score from one point alone. A likelihood then counts as its probability a token, in percent."""
    means = []
    for benchmark in (x for x in arena.benchmarks if x.role == role):
        part = slice(benchmark.selection if selection else None)
        mean = np.average(scores.values[benchmark.name][part], weights=benchmark.weights[part])
        means.append(100 * np.exp(mean) if benchmark.grader == LIKELIHOOD else mean)
    return float(np.mean(means)) if means else np.nan
