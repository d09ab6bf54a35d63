"""`python docs/make_reference.py` writes `columns.md` from the declarations of the stored tables."""

from pathlib import Path

from arena_ray.scoring.rows import BenchmarkRow, PointRow, PooledRow, SpectrumRow
from arena_ray.store.columns import columns_of

INTRODUCTION = """# Columns

Every column of a sweep's Parquet tables. [Reading results](results.md) explains the measures.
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
    )


if __name__ == "__main__":
    Path(__file__).with_name("columns.md").write_text(columns_page(), encoding="utf-8")
