"""`python docs/make_reference.py` writes `columns.md` from the declarations of the stored tables."""

from pathlib import Path

from arena_ray.scoring.replies import ReplyRow
from arena_ray.scoring.rows import BenchmarkRow, PointRow, PooledRow, SpectrumRow, StepRow
from arena_ray.store.columns import columns_of

INTRODUCTION = """# Columns

Every column of a sweep's tables. [Reading results](results.md) explains the measures.
`python docs/make_reference.py` writes this page from the code.
"""


def section(title, columns):
    rows = "".join(f"| `{column.name}` | {column.type} | {column.meaning} |\n" for column in columns)
    return f"\n## {title}\n\n| Column | Type | Meaning |\n|---|---|---|\n{rows}"


def columns_page():
    added = [column for column in columns_of(PooledRow) if column not in columns_of(PointRow)]
    return (
        INTRODUCTION
        + section("`results.parquet`", columns_of(PointRow))
        + section("`pooled.parquet` has those, and also", added)
        + section("`benchmarks.parquet`", columns_of(BenchmarkRow))
        + section("`spectra.parquet`", columns_of(SpectrumRow))
        + section('`load_results(table="replies")`', columns_of(ReplyRow))
        + section(
            '`load_results(table="history")`, which also has a column for each training metric', columns_of(StepRow)
        )
    )


if __name__ == "__main__":
    Path(__file__).with_name("columns.md").write_text(columns_page(), encoding="utf-8")
