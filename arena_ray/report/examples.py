"""Questions that the base got right and a tuned model lost."""

from dataclasses import dataclass

from arena_ray.evaluation.results import ArenaResults
from arena_ray.evaluation.scores import read_verdicts
from arena_ray.report.naming import point_name, trial_name
from arena_ray.store.files import Store

EACH_BENCHMARK = 2
MAX_CHARACTERS = 700


@dataclass(frozen=True)
class Lost:
    benchmark: str
    model: str
    prompt: str
    before: str
    after: str


def lost_examples(store: Store, arena: ArenaResults) -> list[Lost]:
    """From the point that forgot the most."""
    tuned = [row for row in arena.rows if row["status"] == "ok" and row["algorithm"] != "base"]
    if not tuned:
        return []
    worst, found = min(tuned, key=lambda row: row["general"]), []
    for benchmark in (x for x in arena.record.benchmarks if x.role == "general"):
        points = arena.record.base.key, worst["point"]
        before, after = (read_verdicts(store, key, benchmark, ["prompt", "response", "score"]) for key in points)
        assert before is not None and after is not None
        pairs = [
            (a, b) for a, b in zip(before.to_pylist(), after.to_pylist(), strict=True) if a["score"] >= 1 > b["score"]
        ]
        for a, b in pairs[:EACH_BENCHMARK]:
            prompt = "… " * (len(a["prompt"]) > MAX_CHARACTERS) + a["prompt"][-MAX_CHARACTERS:]
            replies = (x["response"][:MAX_CHARACTERS] + " …" * (len(x["response"]) > MAX_CHARACTERS) for x in (a, b))
            found.append(Lost(benchmark.name, f"{trial_name(worst)} at {point_name(worst)}", prompt, *replies))
    return found
