"""Questions that the base got right and a tuned model lost."""

from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from arena_ray.planning.plan import PlannedBenchmark
from arena_ray.report.naming import point_name, trial_name
from arena_ray.scoring.results import ArenaResults
from arena_ray.store.files import Store
from arena_ray.work.grade import verdicts_name

EACH_BENCHMARK = 2
MAX_CHARACTERS = 700


@dataclass(frozen=True)
class Lost:
    benchmark: str
    model: str
    prompt: str
    before: str
    after: str


class _GradedReply(NamedTuple):
    prompt: str
    response: str
    score: float


def lost_examples(store: Store, results: ArenaResults) -> list[Lost]:
    """From the point that forgot the most."""
    tuned = [row for row in results.rows if row.status == "ok" and not row.is_base]
    if not tuned:
        return []
    worst, found = min(tuned, key=lambda row: row.general.delta.value), []
    for benchmark in results.arena.of_role("general"):
        before, after = (_replies(store, key, benchmark) for key in (results.arena.base.key, worst.point))
        pairs = [(a, b) for a, b in zip(before, after, strict=False) if a.score >= 1 > b.score]
        for a, b in pairs[:EACH_BENCHMARK]:
            prompt = "… " * (len(a.prompt) > MAX_CHARACTERS) + a.prompt[-MAX_CHARACTERS:]
            replies = (x.response[:MAX_CHARACTERS] + " …" * (len(x.response) > MAX_CHARACTERS) for x in (a, b))
            found.append(Lost(benchmark.name, f"{trial_name(worst)} at {point_name(worst)}", prompt, *replies))
    return found


def _replies(store: Store, point_key: str, benchmark: PlannedBenchmark) -> list[_GradedReply]:
    """Up to the first shard that it lacks."""
    tables = (store.read_table(verdicts_name(point_key, x), list(_GradedReply._fields)) for x in benchmark.shards)
    return [
        _GradedReply(**row)
        for table in takewhile(lambda table: table is not None, tables)
        if table
        for row in table.to_pylist()
    ]
