"""A store that the first release wrote. Every later one must open it whole; never write it again."""

import json
import shutil
from pathlib import Path

import pytest

import tiny
from arena_ray import export, load_results

TABLES = ("results", "pooled", "benchmarks", "spectra")


@pytest.fixture
def old(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "stores/format-1.zip", tmp_path)
    return tmp_path


def test_its_tables_open_and_are_rebuilt_the_same_from_its_record(old, cli):
    before = {name: load_results("tiny", storage=old / "store", table=name).to_pylist() for name in TABLES}
    status, said = cli("report", "tiny", "--storage", old / "store")
    assert status == 0 and "MLflow was not written" not in said
    for name, rows in before.items():
        after = load_results("tiny", storage=old / "store", table=name).to_pylist()
        assert len(after) == len(rows) > 0
        for was, now in zip(rows, after, strict=True):
            # Where the store lies has changed, and resamples follow NumPy's generator.
            steady = [key for key in was if key not in ("checkpoint", "front_share") and not key.endswith(("_lo", "_hi"))]
            assert all(now[key] == pytest.approx(was[key]) for key in steady)


def test_its_checkpoints_export_as_they_did(old):
    expected = json.loads((old / "logits.json").read_text())
    assert set(expected) == {path.name for path in (old / "store/checkpoints").iterdir()}
    for name, logits in expected.items():
        out = export(old / "store/checkpoints" / name, old / name, base=old / "base", alpha=0.5)
        assert tiny.logits(tiny.stock(out))[0, -1, :8].tolist() == pytest.approx(logits, abs=1e-4)
