"""Plans that run in this process: what their results say, and what is made again."""

import json
import math
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from mlflow import MlflowClient

import tiny
from arena_ray import export
from arena_ray.report.mlflow_writer import MlflowWriter, Run
from arena_ray.report.recommendation import recommend
from arena_ray.scoring.results import collect
from arena_ray.scoring.scorer import Scorer
from arena_ray.work.generate import Generation
from arena_ray.work.grade import Grading
from arena_ray.work.train import Training


@pytest.fixture
def described(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tiny.sweep(base, tmp_path, variants="interpolate")


def kinds(work):
    return {type(piece) for piece in work}


@pytest.mark.parametrize(("changes", "expected"), [([-0.5] * 18 + [2] * 2, 100 * math.exp(-0.25)), ([3] * 20, 100)])
def test_a_general_likelihood_is_of_the_mean_change_and_at_most_100(described, changes, expected):
    chats = tiny.write_rows("chats.jsonl", [{"prompt": f"go {n}", "response": "on"} for n in range(20)])
    store, plan = tiny.prepared(described | {"general": [chats]}, "store")
    tiny.run(store, plan.work)
    (arena,) = plan.arenas
    of_base, tuned = (tiny.pieces(owner, Grading)[-1] for owner in (arena, arena.trials[0]))
    table = store.read_table(of_base.name)
    scores = pa.array(table["score"].to_numpy() + np.array(changes))
    table = table.set_column(table.column_names.index("score"), "score", scores)
    store.write_table(tuned.name, table, replace=True, digest=tuned.model.digest(store))
    (results,) = collect(store, plan)
    live = Scorer(store, arena).score(tuned.model.key).general.value
    assert [results.rows[1].general.value, results.benchmarks[-1].score, live] == pytest.approx([expected] * 3)


def test_only_seeds_of_one_experiment_are_pooled_and_grpo_records_the_dropout_that_it_ran_with(described):
    methods = [{"name": "lora", "rank": 4}, {"name": "lora", "rank": 4, "grpo": {"start": None}}]
    changes = {"methods": methods, "algorithm": "grpo", "seed": [0, 1]}
    results, _ = tiny.swept(described | changes, "store", "grpo.start=sft", "train.steps=1")
    _, *pooled = results.pooled
    assert [row.seeds for row in pooled] == [2, 2] and len({row.trial_label for row in pooled}) == 2
    assert {json.loads(row.params)["dropout"] for row in pooled} == {0}
    card = (export(pooled[0].checkpoint, "out") / "README.md").read_text()
    assert '"dropout": 0.0' in card and '"dropout": 0.05' not in card


def test_an_exports_card_gives_the_dropout_of_an_adapter_from_elsewhere(base, tmp_path):
    tiny.stock_checkpoint(base, tmp_path / "lora", "lora", lora_dropout=0.0)
    assert '"dropout": 0.0' in (card := (export(tmp_path / "lora", tmp_path / "out") / "README.md").read_text())
    assert "0.05" not in card


FLAKY = """
from pathlib import Path

def grade(response, row):
    if Path(__file__).with_name("down").exists() and row["last"]:
        raise TimeoutError("the judge is down")
    return True
"""


def test_a_graders_passing_failure_fails_no_point_and_is_tried_again(described):
    """The one question that fails is alone in the last shard."""
    Path("flaky_judge.py").write_text(FLAKY)
    Path("down").touch()
    described["target"] = [{"path": "sevens.jsonl", "grader": "flaky_judge:grade"}]
    tiny.write_rows("sevens.jsonl", [{"prompt": f"say {n}", "answer": 7} for n in range(23)])
    questions = tiny.inputs(described).benchmarks["custom"]["target"][0].questions
    tiny.write_rows("sevens.jsonl", [x.gold | {"last": x is questions[-1]} for x in questions])
    results, _ = tiny.swept(described, "store", "eval.shard_size=11")
    for row in results.rows:
        assert row.status == "ok" and row.target.value == pytest.approx(100 * 22 / 23)
        assert row.target.rates.grader_errors == pytest.approx(100 / 23)
    Path("down").unlink()
    results, done = tiny.swept(described, "store", "eval.shard_size=11")
    assert kinds(done) == {Grading} and len(done) == 2
    assert [(row.target.value, row.target.rates.grader_errors) for row in results.rows] == [pytest.approx((100, 0))] * 2


def zero_the_end(folder):
    path = Path(folder, "adapter_model.safetensors")
    path.write_bytes(path.read_bytes()[:-8192] + bytes(8192))


@pytest.mark.parametrize("damage", [zero_the_end, shutil.rmtree])
def test_a_damaged_or_missing_checkpoint_is_never_exported_and_is_made_again(described, cli, damage):
    described["general"] = [tiny.write_rows("chats.jsonl", [{"prompt": "go", "response": "on"}])]
    described["target"] = [tiny.write_rows("replies.jsonl", [{"prompt": "say 1", "response": "7."}])]
    before, _ = tiny.swept(described, "store")
    checkpoint = before.rows[1].checkpoint
    expected = tiny.logits(tiny.stock(export(checkpoint, "expected")))
    damage(checkpoint)
    assert cli("export", checkpoint, "--out", "out")[0] == 2 and not Path("out").exists()
    store, plan = tiny.prepared(described, "store")
    said = recommend(store, plan, collect(store, plan)[0])
    assert said.command is None
    after, done = tiny.swept(described, "store")
    assert Training in kinds(done) and after.rows[1].general.value == before.rows[1].general.value
    assert tiny.logits(tiny.stock(export(checkpoint, "out"))).allclose(expected, atol=1e-4)


def test_scores_of_a_lost_checkpoint_are_not_kept_for_other_weights(described, monkeypatch):
    before, _ = tiny.swept(described, "store")
    shutil.rmtree(before.rows[1].checkpoint)
    monkeypatch.setattr("arena_ray.training.loop.seed_of", lambda *_: 1)  # as a GPU, which need not repeat itself
    assert kinds(tiny.swept(described, "store")[1]) == {Training, Generation, Grading}


def test_report_mends_a_damaged_mlflow_database_and_keeps_the_old_one(described, cli):
    tiny.swept(described, "store")
    Path("store/mlflow.db").write_bytes(b"not a database" * 1000)
    assert "`arena-ray report` rebuilds it" in cli("ui", "--storage", "store")[1]
    status, said = cli("report", "tiny", "--storage", "store")
    assert status == 0 and "was damaged" in said and "was not written" not in said
    assert sqlite3.connect("store/mlflow.db").execute("SELECT count(*) FROM runs").fetchone() == (4,)
    assert [path.stat().st_size for path in Path("store").glob("mlflow.damaged-*.db")] == [14000]


def test_two_drivers_log_each_step_once(tmp_path):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    writers = [MlflowWriter(uri, "sweep", tmp_path) for _ in range(2)]
    for step in range(1, 5):
        for writer in writers[:: (-1) ** step]:
            writer.write(Run("trial", "lora", curves={"train/loss": {step: 1 / step}}))
    (run,) = (client := MlflowClient(uri)).search_runs(["1"])
    assert sorted(x.step for x in client.get_metric_history(run.info.run_id, "train/loss")) == [1, 2, 3, 4]


def test_a_score_that_changes_replaces_the_curve_that_held_it(tmp_path):
    writer = MlflowWriter(uri := f"sqlite:///{tmp_path}/mlflow.db", "sweep", tmp_path)
    for curve in ({0: 50, 50: 44}, {0: 50, 50: 48, 100: 40}):
        trial = Run("trial", "lora", curves={"by_alpha": curve}, exact_curves=["by_alpha"])
        writer.replace_all([trial, Run("point", "alpha=1", "trial")])
    client = MlflowClient(uri)
    runs = {run.info.run_name: run for run in client.search_runs(["1"])}
    parent = runs["lora"].info.run_id
    assert runs["alpha=1"].data.tags["mlflow.parentRunId"] == parent
    assert {x.step: x.value for x in client.get_metric_history(parent, "by_alpha")} == curve and len(runs) == 2


def test_a_write_that_fails_names_its_path_and_leaves_what_was_there(base, tmp_path):
    """The process may write no file past 2 KiB, as on a disk that fills."""
    tiny.stock_checkpoint(base, tmp_path / "lora", "lora")
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"response": "a", "answer": "a"}] * 100)
    (tmp_path / "graded.jsonl").write_text(earlier := '{"correct": true, "score": 1.0, "answered": true}')
    limit = (
        "import resource, sys; sys.dont_write_bytecode = True; resource.setrlimit(resource.RLIMIT_FSIZE, (2048, 2048))"
    )
    for command, out in ((("score", "nq", rows), "graded.jsonl"), (("export", tmp_path / "lora"), "model")):
        ended = tiny.run_cli(*command, "--out", tmp_path / out, before=limit)
        assert ended.returncode == 1 and f"cannot write {tmp_path / out}" in ended.stderr, ended.stderr
        assert "Traceback" not in ended.stderr
    assert (tmp_path / "graded.jsonl").read_text() == earlier
    assert {path.name for path in tmp_path.iterdir()} == {"lora", "rows.jsonl", "graded.jsonl"}
