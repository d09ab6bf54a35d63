"""Whole sweeps, in this process."""

import csv
import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from mlflow import MlflowClient

import nodes
import pages
import tiny
from arena_ray import export, load_results, rewind, run_sweep
from arena_ray.commands.rewind import describe
from arena_ray.planning.plan import Plan
from arena_ray.report.recommendation import export_command
from arena_ray.scoring.results import collect
from arena_ray.store.files import Store

HOSTILE = "=<script>window.hit=1</script> $x_1$ | \\input{a} & 50%"


@pytest.fixture(scope="module")
def swept(base, tmp_path_factory):
    """Two seeds, and a checkpoint from elsewhere."""
    folder = tmp_path_factory.mktemp("sweep")
    tiny.stock_checkpoint(base, folder / "outside", "oft", size=0.2, modules_to_save=["lm_head"])
    described = tiny.sweep(
        base,
        folder,
        seed=[0, 1],
        checkpoints=[{"path": str(folder / "outside"), "name": HOSTILE}],
        variants=[{"name": "interpolate", "alpha": [0, 0.5, 1.0]}, "min_rho"],
        eval={"max_tokens": 6, "probe_prompts": 2, "probe_tokens": 3, "shard_size": 8},
        analysis={"modules": ["down_proj"]},
    )
    described["train"] |= {"eval_steps": [4]}
    tiny.write_rows(
        described["general"][0]["path"],
        [{"prompt": f"{HOSTILE} {n}", "answer": list("bcdefghijklmnopqrstuvwxyz")} for n in range(12)],
    )
    (folder / "tiny.yaml").write_text(json.dumps(described))
    return folder, run_sweep(folder / "tiny.yaml", storage=folder / "store").to_pylist()


def runs(folder):
    client = MlflowClient(f"sqlite:///{folder}/store/mlflow.db")
    return client, client.search_runs([client.get_experiment_by_name("tiny").experiment_id])


def test_every_point_is_scored_once_against_one_base(swept):
    _, (base, *rows) = swept
    assert [(x["algorithm"], x["status"]) for x in (base, *rows)] == [("base", "ok")] + [("sft", "ok")] * (5 + 5 + 4)
    assert [(x["step"], x["variant"], x["alpha"]) for x in rows[:5]] == [
        *((12, "interpolate", alpha) for alpha in (0, 0.5, 1)),
        (12, "min_rho", None),
        (4, "interpolate", 1),
    ]
    assert (
        rows[0]["point"] == base["point"] and rows[0]["kl_general"] == 0 < rows[1]["kl_general"] < rows[2]["kl_general"]
    )
    assert rows[2]["target_delta_lo"] > 50 and rows[2]["general_delta"] < 0
    for row in rows:
        assert row["general_delta"] == pytest.approx(row["general"] - base["general"])
        assert row["target"] == pytest.approx((row["target_select"] + row["target_rest"]) / 2)
        beaten = any(
            x["target"] >= row["target"]
            and x["general"] >= row["general"]
            and (x["target"], x["general"]) != (row["target"], row["general"])
            for x in (base, *rows)
        )
        assert row["pareto"] != beaten
    assert sum(row["chosen"] for row in rows) == 3 and sum(row["recommended"] for row in rows) == 1
    assert not {"progress.json", "starting.json"} & set(os.listdir(swept[0] / "store/sweeps/tiny"))


def test_a_stored_reply_is_what_stock_transformers_says_for_the_exported_point(swept, tmp_path):
    folder, rows = swept
    for number, row in enumerate(x for x in rows if x["alpha"] == 0.5):
        model = tiny.stock(export(row["checkpoint"], tmp_path / str(number), alpha=0.5))
        tokenizer = tiny.PreTrainedTokenizerFast.from_pretrained(tmp_path / str(number))
        stored = pq.read_table(folder / "store/verdicts" / row["point"]).to_pylist()
        assert len(stored) == 24 and np.mean([x["score"] for x in stored]) * 200 == pytest.approx(
            row["target"] + row["general"]
        )
        prompt = tokenizer(stored[0]["prompt"], add_special_tokens=False, return_tensors="pt").input_ids
        reply = model.generate(prompt, max_new_tokens=6)[0, prompt.shape[1] :]
        assert tokenizer.decode(reply).removesuffix("<|end|>") == stored[0]["response"]


def test_seeds_are_pooled_and_spectra_cover_every_checkpoint(swept):
    folder, rows = swept
    pooled = next(
        x for x in load_results("tiny", storage=folder / "store", table="pooled").to_pylist() if x["alpha"] == 0.5
    )
    seeds = [x["general"] for x in rows if x["alpha"] == 0.5 and x["method"] == "lora"]
    assert (pooled["seeds"], pooled["general"], pooled["general_sd"]) == pytest.approx(
        (2, np.mean(seeds), np.std(seeds, ddof=1))
    )
    spectra = load_results("tiny", storage=folder / "store", table="spectra")
    assert set(spectra["checkpoint"].to_pylist()) == {x["checkpoint"] for x in rows[1:]} and len(spectra) == 5 * 2


def test_a_second_run_and_a_report_compute_nothing_and_add_no_mlflow_run(swept, cli, monkeypatch):
    folder, rows = swept
    before = {run.info.run_id for run in runs(folder)[1]}
    monkeypatch.setattr("arena_ray.commands.sweep.started", None)
    status, said = cli("sweep", folder / "tiny.yaml", "--storage", folder / "store")
    assert status == 0 and said.startswith("profile cpu") and "report.html" in said and "ui --storage" in said
    assert cli("report", "tiny", "--storage", folder / "store")[0] == 0
    assert load_results("tiny", storage=folder / "store").to_pylist() == rows
    client, found = runs(folder)
    assert {run.info.run_id for run in found} == before
    by_kind = {kind: [x for x in found if x.data.tags["arena.kind"] == kind] for kind in ("sweep", "trial", "point")}
    assert list(map(len, by_kind.values())) == [1, 3, len(rows)] and {x.info.status for x in found} == {"FINISHED"}
    parent = by_kind["sweep"][0].info.run_id
    assert {x.path for x in client.list_artifacts(parent)} >= {"tradeoff.png", "front.json", "report.html"}
    for run in (x for x in by_kind["trial"] if x.data.params["method"] == "lora"):
        assert run.data.tags["mlflow.parentRunId"] == parent
        assert sorted(x.step for x in client.get_metric_history(run.info.run_id, "train/loss")) == list(range(1, 13))
        assert sorted(x.step for x in client.get_metric_history(run.info.run_id, "by_alpha_percent/target")) == [
            0,
            50,
            100,
        ]
    on_front = sorted(x.data.metrics["target"] for x in by_kind["point"] if x.data.tags["pareto"] == "true")
    assert on_front == pytest.approx(sorted(x["target"] for x in rows if x["pareto"]), abs=0.005)
    assert (
        json.loads(cli("plan", folder / "tiny.yaml", "--json", "--storage", folder / "store")[1])["totals"][
            "stored_points"
        ]
        == 14
    )


def test_mlflow_tells_seeds_apart_and_has_each_trials_settings_data_and_duration(swept):
    _, found = runs(swept[0])
    assert len({run.info.run_name for run in found}) == len(found)
    history = load_results("tiny", storage=swept[0] / "store", table="history").to_pylist()
    for seed in (0, 1):
        (trial,) = (run for run in found if run.info.run_name == f"seed={seed} lora")
        assert (trial.data.params["steps"], trial.data.params["batch_size"]) == ("12", "4")
        assert trial.data.tags["data"].endswith("train.jsonl") and "error" not in trial.data.tags
        seconds = sum(step["seconds"] for step in history if step["seed"] == seed)
        assert trial.info.end_time - trial.info.start_time == pytest.approx(1000 * seconds, abs=1)
    (point,) = (run for run in found if run.info.run_name == "alpha=1 seed=1 lora")
    assert point.data.metrics["score on sevens"] == point.data.metrics["target"]
    (whole,) = (run for run in found if run.data.tags["arena.kind"] == "sweep")
    assert "The report's front is of their means" in whole.data.tags["mlflow.note.content"]
    assert whole.info.end_time - whole.info.start_time > 1000 * seconds


@pytest.mark.parametrize("viewport", [pages.LAPTOP, pages.PHONE])
def test_the_page_renders_offline_and_text_stays_text(swept, browser, viewport):
    out = swept[0] / "store/sweeps/tiny"
    with pages.opened(browser, out / "report.html", viewport) as page:
        pages.assert_readable(page, "seeds")
        assert (page.locator("figure").count(), len(list(out.glob("figures/*.pdf")))) == (8, 11)
        for part in ("[data-name=points]", ".lead .key", ".flips.lost", ".lead title"):
            assert HOSTILE in " ".join(page.locator(part).all_text_contents())
        assert "were cut off" in page.inner_text(".answer")
        assert page.evaluate("window.hit") is None
    assert list(
        {row[0] for row in csv.reader((out / "tables/points.csv").read_text().splitlines()) if "script" in row[0]}
    ) == ["'" + HOSTILE]
    assert r"\$x\_1\$ \textbar{} \textbackslash{}input\{a\} \& 50\%" in (out / "tables/points.tex").read_text()
    assert r"\<script\>" in (out / "tables/points.md").read_text()


def test_a_changed_grader_regrades_and_a_failed_one_leaves_no_aggregate(swept, cli, tmp_path):
    folder = shutil.copytree(swept[0] / "store", tmp_path / "store")
    generated = {path: path.stat().st_mtime_ns for path in folder.glob("generations/*/*")}
    arguments = "sweep", swept[0] / "tiny.yaml", "--storage", folder, "--set=checkpoints=[]", "--set=seed=0"
    status, said = cli(*arguments, "--set=target.0.grader=own_graders:broken")
    assert status == 1 and "RuntimeError: no verdict" in said
    assert {(x["status"], x["target"], x["general"]) for x in load_results("tiny", storage=folder).to_pylist()} == {
        ("failed", None, None)
    }
    assert {path: path.stat().st_mtime_ns for path in folder.glob("generations/*/*")} == generated


def test_a_diverged_trial_and_a_dead_mlflow_do_not_stop_the_rest_on_s3(base, cli, tmp_path, s3, monkeypatch):
    """The one that finishes is a researcher's own method, and its target has no checkable answers."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{nodes.free_port()}")
    chats = [
        {"messages": [{"role": "user", "content": f"say {n}"}, {"role": "assistant", "content": "7."}] * 2}
        for n in range(6)
    ]
    methods = [{"name": "oft", "block_size": 8, "train": {"lr": 1e12}}, "own_method:RandomRow"]
    described = tiny.sweep(
        base,
        tmp_path,
        methods=methods,
        target=[{"path": tiny.write_rows("chats.jsonl", chats), "grader": "likelihood"}],
        variants=[{"name": "interpolate", "alpha": [0.3, 1]}],
    )
    Path("tiny.yaml").write_text(json.dumps(described))
    status, said = cli("sweep", "tiny.yaml", "--storage", s3)
    assert status == 1 and "MLflow was not written" in said, said
    assert said.count("failed: oft") == 1
    start, *failed, part, whole = load_results("tiny", storage=s3).to_pylist()
    assert all(row["status"] == "failed" and "diverged at update" in row["error"] for row in failed)
    assert 0 < start["target"] < part["target"] < whole["target"] < 100
    assert whole["checkpoint"].startswith("s3://") and cli("export", whole["checkpoint"], "--out", "out")[0] == 0


def test_a_trial_that_runs_out_of_memory_gets_one_more_try_with_smaller_passes(base, cli, tmp_path):
    """A row has 15 to 22 tokens, so a pass of 48 takes two or more of them and one of 24 takes one."""
    methods = [{"name": "own_method:Hungry", "most_tokens": [24, 4]}]
    described = tiny.sweep(base, tmp_path, methods=methods, variants="interpolate")
    Path("tiny.yaml").write_text(json.dumps(described))
    status, said = cli("sweep", "tiny.yaml", "--set=train.micro_batch_tokens=48", "--set=train.steps=2")
    assert status == 1 and said.count("ran out of memory, and goes on with passes of 24 tokens") == 2, said
    _, fits, never = load_results("tiny").to_pylist()
    assert fits["status"] == "ok" and "OutOfMemoryError: CUDA out of memory" in never["error"]


def test_analyze_takes_checkpoints_from_anywhere(swept, base, cli):
    ours, outside = swept[1][1]["checkpoint"], swept[0] / "outside"
    status, said = cli("analyze", ours, outside, "--out", "out", "--layers", "1", "--modules", "down_proj,q_proj")
    assert status == 0, said
    found = {(x["checkpoint"], x["module"]): x["energy"] for x in pq.read_table("out/spectra.parquet").to_pylist()}
    known = load_results("tiny", storage=swept[0] / "store", table="spectra").to_pylist()
    expected = next(x["energy"] for x in known if (x["checkpoint"], x["layer"]) == (ours, 1))
    assert len(found) == 4 and found[ours, "model.layers.1.mlp.down_proj"] == pytest.approx(expected)
    assert {"sva.png", "layers.pdf"} <= set(os.listdir("out/figures"))


def test_rewind_races_confirms_and_exports(swept, base, cli, tmp_path):
    """The general task is to go on writing what the base writes, which has no answers and so is never cut off."""
    model, tokenizer = tiny.stock(base), tiny.PreTrainedTokenizerFast.from_pretrained(base)
    chats = []
    for n in range(32):
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": f"go {n}"}], add_generation_prompt=True, return_tensors="pt"
        ).input_ids
        letters = tokenizer.convert_tokens_to_ids(list("bcdefghijk"))
        chats.append(
            {"prompt": f"go {n}", "response": tokenizer.decode(letters[model(prompt).logits[0, -1, letters].argmax()])}
        )
    checkpoint = swept[1][1]["checkpoint"]
    tiny.write_rows("chats.jsonl", chats)
    arguments = "rewind", checkpoint, "--general=chats.jsonl", "--max-drop=60", "--out=out", "--set=resources.engines=1"
    arguments += ("--set=eval.shard_size=4",)
    status, said = cli(*arguments, "--dtype=flaot16")
    assert status == 2 and "did you mean 'float16'" in said and not Store("arena-results").names("sweeps")
    status, said = cli(*arguments, "--dtype=float16")
    assert status == 0 and "Recommended: lora at" in said, said
    (name,) = Store("arena-results").names("sweeps")
    rows = load_results(name).to_pylist()
    (best,) = [row for row in rows if row["recommended"]]
    assert {run.info.status for run in MlflowClient("sqlite:///arena-results/mlflow.db").search_runs(["1"])} == {
        "FINISHED"
    }
    assert len(rows) == 13 and any(row["partial"] for row in rows) and not best["partial"]
    assert best["general_select_delta"] >= -60 and not Path("out/report.html").exists()
    settings = {"max_drop": 60, "dtype": "float16", "overrides": {"eval.shard_size": 4}}
    assert rewind(checkpoint, "again", general=Path("chats.jsonl"), **settings).to_pylist() == rows
    assert tiny.logits(tiny.stock("again")).equal(tiny.logits(tiny.stock("out")))
    expected = tiny.stock(export(checkpoint, "expected", alpha=best["alpha"], dtype="float16"))
    assert tiny.logits(tiny.stock("out")).equal(tiny.logits(expected))
    status, said = cli(
        *arguments,
        "--dtype=float16",
        "--max-drop=0",
        "--set=eval.max_drop_of=estimate",
        "--out=none",
        '--general={path: chats.jsonl, name: other, prompt: "say 1{prompt}", grader: "own_graders:no_label", max_tokens: 2}',
        "--set=variants=[interpolate]",
    )
    assert status == 1 and "nothing was exported" in said and not Path("none").exists()


def test_rewind_asks_the_same_with_the_profile_named_as_without(swept):
    unnamed, named = (describe(swept[1][1]["checkpoint"], None, [], [], 5, x, [], None) for x in (None, "cpu"))
    assert unnamed.sweep == named.sweep


def test_the_command_in_the_answer_exports_its_point(swept, cli):
    (results,) = collect(store := Store(str(swept[0] / "store")), Plan.load(store, "tiny"))
    for number, row in enumerate(x for x in results.rows if x.method == "oft" and x.alpha != 0):
        program, *arguments = shlex.split(export_command(store, Plan.load(store, "tiny"), row))
        assert program == "arena-ray" and cli(*arguments[:-1], number)[0] == 0
        expected = export(row.checkpoint, f"expected-{number}", row.variant, **json.loads(row.variant_options))
        assert tiny.logits(tiny.stock(str(number))).equal(tiny.logits(tiny.stock(expected)))
