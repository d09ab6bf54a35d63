"""Stores that releases wrote. Every later one must open them whole; never write them again."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import tiny
from arena_ray import compare, export, load_results
from arena_ray.lab.entrants import entrants_of
from arena_ray.lab.schedule import Schedule
from arena_ray.planning.plan import Plan
from arena_ray.store.files import Store
from arena_ray.work.constants import ConstantGrading
from arena_ray.work.grade import Grading
from arena_ray.work.teach import Teaching
from arena_ray.work.train import Training

TABLES = ("results", "pooled", "benchmarks", "spectra")
AS_LISTED = "train.anchor=none", "variants=[interpolate]", "eval.race=false"
"""The changelog's step for a sweep that names its `data` and its `methods`, and that should stay as it was."""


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
            # Where the store lies has changed, and so have the method of the intervals and the rule that chooses.
            changed = ("checkpoint", "front_share", "chosen")
            steady = [key for key in was if key not in changed and not key.endswith(("_lo", "_hi"))]
            assert all(now[key] == pytest.approx(was[key]) for key in steady)


def test_its_sweep_resumes_with_no_training_and_no_generation(old):
    config = (old / "store/sweeps/tiny/config.json").read_text().replace("/tmp/format-1", str(old))
    described = json.loads(config)["sweep"]
    before = load_results("tiny", storage=old / "store").to_pylist()
    described["eval"] |= {"everyday": False, "race": False, "rivals": False}
    described["sft"]["anchor"] = "none"
    results, done = tiny.swept(described, old / "store")
    assert {type(piece) for piece in done} == {Grading, ConstantGrading}  # the graders have been corrected
    assert not tiny.swept(described, old / "store")[1] and [row.point for row in results.rows] == [
        row["point"] for row in before
    ]


def test_its_checkpoints_export_as_they_did(old):
    expected = json.loads((old / "logits.json").read_text())
    assert set(expected) == {path.name for path in (old / "store/checkpoints").iterdir()}
    for name, logits in expected.items():
        out = export(old / "store/checkpoints" / name, old / name, base=old / "base", alpha=0.5)
        assert tiny.logits(tiny.stock(out))[0, -1, :8].tolist() == pytest.approx(logits, abs=1e-4)


@pytest.fixture
def second(tmp_path):
    """Of commit 91fea0e: a race with an anchor and a repair, and a search."""
    shutil.unpack_archive(Path(__file__).parent / "stores/91fea0e.zip", tmp_path)
    for sweep in tmp_path.glob("*.yaml"):
        sweep.write_text(sweep.read_text().replace("/tmp/second-store", str(tmp_path)))
    return tmp_path


@pytest.mark.parametrize("name", ["raced", "searched"])
def test_the_second_store_opens_with_its_scores_and_resumes_with_no_training(second, cli, name):
    stored = pq.read_table(second / f"store/sweeps/{name}/results.parquet").to_pylist()
    assert cli("report", name, "--storage", second / "store")[0] == 0
    rows = load_results(name, storage=second / "store").to_pylist()
    for was, now in zip(stored, rows, strict=True):
        assert (now["point"], now["status"]) == (was["point"], "ok")
        columns = ["target_delta", "general_delta", *([] if was["partial"] else ["target", "general"])]
        assert [now[x] for x in columns] == pytest.approx([was[x] for x in columns])
    upgrade = AS_LISTED if name == "searched" else ()
    results, done = tiny.swept(str(second / f"{name}.yaml"), second / "store", *upgrade)
    assert not {Training, Teaching} & {type(piece) for piece in done}
    assert [(row.point, row.status) for row in results.rows] == [(row["point"], "ok") for row in stored]


def test_the_second_stores_checkpoints_export_as_they_did(second):
    for name, logits in json.loads((second / "logits.json").read_text()).items():
        out = export(second / "store/checkpoints" / name, second / name, base=second / "base", alpha=0.5)
        assert tiny.logits(tiny.stock(out))[0, -1, :8].tolist() == pytest.approx(logits, abs=1e-4)


@pytest.fixture
def third(tmp_path):
    """Of commit f3ca4a5: a file with no settings, GRPO after anchored SFT with a repair, and a search."""
    shutil.unpack_archive(Path(__file__).parent / "stores/f3ca4a5.zip", tmp_path)
    for file in tmp_path.glob("*.yaml"):
        file.write_text(file.read_text().replace("/tmp/third-store", str(tmp_path)))
    return tmp_path


@pytest.mark.parametrize(
    ("name", "upgrade"),
    [("automatic", ["unanchored_run=true"]), ("staged", [*AS_LISTED[1:], "grpo.anchor=none"]), ("searched", AS_LISTED)],
)
def test_the_third_store_opens_whole_and_resumes_twice_with_no_training(third, cli, name, upgrade):
    store = third / "store"
    stored = pq.read_table(store / f"sweeps/{name}/results.parquet").to_pylist()
    assert cli("report", name, "--storage", store)[0] == 0
    rows = load_results(name, storage=store).to_pylist()
    assert [(x["point"], x["status"], x["target"]) for x in rows] == [
        (x["point"], "ok", pytest.approx(x["target"])) for x in stored
    ]
    assert len(load_results(name, storage=store, table="replies")) >= len(rows)
    assert len(compare(f"{name}:{rows[-1]['point']}", f"{name}:base", storage=store).differences)
    for _ in range(2):
        results, done = tiny.swept(str(third / f"{name}.yaml"), store, *upgrade)
        assert not [piece for piece in done if isinstance(piece, Training | Teaching)]
        assert [(row.point, row.status) for row in results.rows] == [(row["point"], "ok") for row in stored]
        assert cli("clean", "--yes", "--storage", store)[0] == 0


def test_the_short_run_without_an_anchor_is_not_taken_for_a_choice_of_steps(third):
    inputs = tiny.inputs(str(third / "automatic.yaml"), "train.anchor=none", storage=third / "store")
    assert len(entrants_of(inputs, Schedule(), inputs.cells[0])) == 4


def test_the_third_stores_checkpoints_export_as_they_did_and_its_pilots_states_are_freed(third, cli):
    store = third / "store"
    assert "chosen" in load_results("automatic", storage=store, table="pilots")["outcome"].to_pylist()
    claimed = json.loads((store / "sweeps/automatic/sweep.json").read_text())["uses"][0]
    with Store(str(store)).new_folder(f"resume/{claimed}/000000012") as state:
        (state / "progress.json").write_text("{}")
    assert cli("clean", "--yes", "--storage", store)[0] == 0 and not list(store.glob("resume/*"))
    for name, logits in json.loads((third / "logits.json").read_text()).items():
        out = export(store / "checkpoints" / name, third / name, base=third / "base", alpha=0.5)
        assert tiny.logits(tiny.stock(out))[0, -1, :8].tolist() == pytest.approx(logits, abs=1e-4)


def test_the_papers_figures_stand_beside_ours_and_are_labelled(old, cli):
    record = Plan.load(store := Store(str(old / "store")), "tiny")
    record.model_copy(update={"published": True}).save(store)
    assert cli("report", "tiny", "--storage", old / "store")[0] == 0
    page = (old / "store/sweeps/tiny/report.html").read_text()
    assert (
        page.index("The tuned models")
        < page.index("own Table 2")
        < page.index("46.93 (+11.63)")
        < page.index("own Table 3")
    )
    assert "Not measured here" in page and "48.37" not in page  # a GRPO row, which this sweep has none of
