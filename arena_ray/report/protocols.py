"""The same replies under our grading and under the release's. Where they differ, a reply's form decides its score."""

from arena_ray.planning.plan import Plan
from arena_ray.report.formats import Table
from arena_ray.report.naming import number, trial_name
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import BenchmarkRow

_HEADER = ["trial", "point", "benchmark", "ours", "change", "the release's", "change", "replies graded differently"]
_NOTE = (
    "The release is the code that was published with the PEFT-Arena paper. Its rule and ours grade the same replies. "
    "Changes are from the base under the same rule."
)


def two_gradings(plan: Plan, results: ArenaResults) -> Table | None:
    """For the base, each tuned model and each trial's best point."""

    def scores(row: BenchmarkRow) -> tuple[float, float]:
        pair = row.score, row.other.other_protocol_score
        return pair[::-1] if plan.config.get("protocol") == "release" else pair

    shown = {row.point for row in results.rows if row.is_base or row.chosen or (row.alpha == 1 and row.final)}
    shown -= {row.point for row in results.rows if row.partial}
    graded_twice = [row for row in results.benchmarks if row.other.replies and row.point in shown]
    base = {row.benchmark: row for row in graded_twice if row.labels.algorithm == "base"}
    rows = []
    for row in graded_twice:
        is_base = row.labels.algorithm == "base"
        start = base.get(row.benchmark)
        name = trial_name(row.labels) + (f" seed={row.labels.seed}" if row.labels.seed else "")
        cells = [name, "" if is_base else row.point_label, row.benchmark]
        comparable = start is not None and not is_base
        for score, of_base in zip(scores(row), scores(start or row), strict=True):
            cells += [number(score), number(score - of_base, "+.1f") * comparable]
        rows.append([*cells, f"{row.other.disagreements} of {row.other.replies}"])
    return Table("gradings", "Two ways of grading", _HEADER, rows, _NOTE, name_columns=3) if rows else None
