"""A second task after a first, on a tiny model."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch

import tiny
from arena_ray import InputError, compare, export, load_results, plan, run_sweep

FIRST, SECOND = ("no", "ok"), ("up", "in")
SETTINGS = {
    "general": [{"name": "facts", "limit": 8, "max_tokens": 4}],
    "methods": [{"name": "lora", "rank": 8}],
    "train": {"lr": 1e-2, "steps": 48, "batch_size": 8, "anchor": {"weight": 1}},
    "lessons": {"count": 32, "prompt_tokens": 4, "reply_tokens": 4},
    "eval": {"everyday": False, "rivals": False, "probe_prompts": 2, "probe_tokens": 2, "task_only": True},
    "variants": [{"name": "interpolate", "alpha": [0, 1]}],
}


def task(folder, name, word, replies, first=0):
    """The reply follows from the prompt's last letter."""
    draw = random.Random(name)
    rows = [
        {"prompt": f"{word} {draw.randrange(10**5)} {'xy'[n % 2]}", "response": replies[n % 2]}
        for n in range(first, 100)
    ]
    return tiny.write_rows(Path(folder, f"{name}.jsonl"), rows)


def sweep(folder, name, word, replies, **changes):
    return SETTINGS | {"name": name, "data": task(folder, name, word, replies)} | changes


def scores(name, storage, alpha=1):
    (point,) = [row["point"] for row in load_results(name, storage=storage).to_pylist()[1:] if row["alpha"] == alpha]
    rows = load_results(name, storage=storage, table="benchmarks").to_pylist()
    own = (row for row in rows if row["point"] == point)
    return {row["benchmark"]: row | {name: round(row[name]) for name in ("score", "delta")} for row in own}


@pytest.fixture(scope="module")
def first(base, tmp_path_factory):
    """A store with the sweep `one`, whose file is gone, and its export."""
    folder = tmp_path_factory.mktemp("first")
    run_sweep(sweep(folder, "one", "sort", FIRST, model=str(base)), storage=folder / "store", out=folder / "export")
    (folder / "one.jsonl").rename(folder / "moved.jsonl")
    assert scores("one", folder / "store")["one_holdout"]["score"] == 100
    return folder


@pytest.fixture
def store(first, tmp_path):
    return shutil.copytree(first / "store", tmp_path / "store")


def test_a_second_task_keeps_the_first_only_with_an_anchor_and_its_export_does_both(first, store, base, tmp_path, cli):
    second = sweep(tmp_path, "two", "QUERY", SECOND, after="one")
    assert plan(second, storage=store)["totals"]["train_tokens"] > 0 and not (store / "models").exists()
    run_sweep(second, storage=store, out=tmp_path / "both")
    run_sweep(second | {"name": "plain", "train": SETTINGS["train"] | {"anchor": "none"}}, storage=store)
    kept, plain, unchanged = scores("two", store), scores("plain", store), scores("two", store, alpha=0)
    earlier = "stage_1_one_holdout"
    assert kept["two_holdout"]["score"] == plain["two_holdout"]["score"] == kept[earlier]["score"] == 100
    assert plain[earlier]["score"] < 30 and plain[earlier]["delta"] == plain[earlier]["score"] - 100
    assert (unchanged[earlier]["score"], unchanged["two_holdout"]["score"]) == (100, 0)
    of_base, _, tuned = load_results("two", storage=store).to_pylist()
    assert of_base["point"] == load_results("one", storage=store)["point"][0].as_py()
    assert load_results("two", storage=store).to_pylist()[1]["kl_target"] > 0.01 < tuned["kl_target"]
    assert earlier not in compare("two", "two:base", storage=store).differences["benchmark"].to_pylist()

    stages = {
        (row["stage"], row["benchmark"]): round(row["score"])
        for row in load_results("plain", storage=store, table="stages").to_pylist()
    }
    assert stages[1, earlier] == 100 > stages[2, earlier] and (1, "two_holdout") not in stages
    assert "Each task after each stage" in (store / "sweeps/two/report.html").read_text()
    with pytest.raises(InputError, match="no one adapter holds both"):
        export("two", tmp_path / "adapter", storage=store, adapter=True)

    assert cli("clean", "one", "--yes", "--storage", store)[0] == 0
    assert plan(second, storage=store)["totals"]["gpu_hours_left"] == 0
    moved = store.rename(tmp_path / "elsewhere")
    export("two", tmp_path / "again", storage=moved)
    model, tokenizer = tiny.stock(tmp_path / "again"), tiny.PreTrainedTokenizerFast.from_pretrained(tmp_path / "again")
    for prompt, reply in {"sort 12345 x": "n", "sort 54321 y": "o", "QUERY 12345 x": "u", "QUERY 54321 y": "i"}.items():
        tokens = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        assert tokenizer.decode(model(torch.tensor([tokens["input_ids"]])).logits[0, -1].argmax()) == reply
    assert f"A fine-tune of {base.name}," in (tmp_path / "again/README.md").read_text()


def test_a_point_that_clearly_loses_the_first_task_is_not_recommended_and_the_loss_counts_in_the_rate(store, tmp_path):
    second = sweep(tmp_path, "two", "QUERY", SECOND, after="one", variants=["interpolate"])
    second |= {"eval": SETTINGS["eval"] | {"task_only": False}, "train": {"lr": "auto", "steps": 16, "anchor": "none"}}
    run_sweep(second, storage=store)
    alone = {name: value for name, value in second.items() if name != "after"}
    run_sweep(alone | {"name": "alone", "model": str(next((store / "models").iterdir()))}, storage=store)
    drifts = [max(load_results(name, storage=store, table="pilots")["drift"].to_pylist()) for name in ("two", "alone")]
    assert drifts[0] > drifts[1] + 0.1
    forced = second | {"name": "forced", "train": SETTINGS["train"] | {"anchor": "none"}}
    _, tuned = run_sweep(forced, storage=store).to_pylist()
    assert tuned["target"] > 99 and tuned["task_only"] and not tuned["recommended"]
    assert "stage_1_one_holdout falls from 100" in (store / "sweeps/forced/report.html").read_text()


def test_a_stage_that_adds_nothing_to_the_earlier_model_is_not_recommended(store, tmp_path, cli):
    month = sweep(tmp_path, "month", "sort", FIRST, after="one", variants=["interpolate"])
    Path("month.yaml").write_text(json.dumps(month | {"train": {"lr": 1e-9, "steps": 1, "anchor": "none"}}))
    _, said = cli("sweep", "month.yaml", "--storage", store)
    assert "Keep the earlier model." in said and "month, accuracy: 100% before, 100% after (no clear change)" in said
    assert "which gains most but is not recommended" in said


def test_a_users_grader_reads_an_earlier_tasks_columns_as_its_file_spelt_them(base, tmp_path):
    rows = [json.loads(line) for line in Path(task(tmp_path, "one", "sort", FIRST)).read_text().splitlines()]
    path = tiny.write_rows(tmp_path / "one.jsonl", [row | {"Wanted": row["response"]} for row in rows])
    data = {"path": path, "grader": "own_graders:as_wanted"}
    run_sweep(SETTINGS | {"name": "one", "model": str(base), "data": data}, storage=tmp_path / "store")
    second = sweep(tmp_path, "two", "QUERY", SECOND, after="one", train={"lr": 1e-9, "steps": 1, "anchor": "none"})
    run_sweep(second, storage=tmp_path / "store")
    assert scores("two", tmp_path / "store")["stage_1_one_holdout"]["score"] == 100


def test_a_likelihood_keeps_its_scale_from_stage_to_stage(base, tmp_path):
    barely = {"train": {"lr": 1e-9, "steps": 1, "anchor": "none"}, "variants": ["interpolate"]}
    data = {"path": task(tmp_path, "one", "sort", FIRST), "grader": "likelihood"}
    _, tuned = run_sweep(SETTINGS | barely | {"name": "one", "model": str(base), "data": data}, storage=tmp_path)[
        :2
    ].to_pylist()
    run_sweep(sweep(tmp_path, "two", "QUERY", SECOND, after="one:lora") | barely, storage=tmp_path)
    rows = load_results("two", storage=tmp_path, table="stages").to_pylist()
    assert [x["score"] for x in rows if "one" in x["benchmark"]] == pytest.approx([tuned["target"]] * 2, rel=1e-3)


def test_tasks_that_ask_alike_and_answer_differently_need_an_instruction(first, store, tmp_path):
    second = sweep(tmp_path, "two", "sort", SECOND, after="one")
    with pytest.raises(InputError, match=r"two asks as one does, and answers differently.*--instruction"):
        plan(second, storage=store)
    assert plan(second | {"instruction": "Q:"}, storage=store)["trials"]
    grown = first.joinpath("moved.jsonl").read_text() + Path(task(tmp_path, "more", "sort", FIRST)).read_text()
    (tmp_path / "grown.jsonl").write_text(grown)
    planned = plan(second | {"data": {"path": str(tmp_path / "grown.jsonl"), "holdout": 100}}, storage=store)
    assert any("that an earlier stage trained on" in text for text in planned["warnings"])


@pytest.mark.parametrize("has_answers", [True, False])
def test_an_export_is_continued_from_a_file_of_its_task(first, base, tmp_path, has_answers):
    rows = [json.loads(line) for line in (first / "moved.jsonl").read_text().splitlines()]
    known = tiny.write_rows(tmp_path / "known.jsonl", rows if has_answers else [{"prompt": x["prompt"]} for x in rows])
    second = sweep(tmp_path, "two", "QUERY", SECOND, after=str(first / "export"))
    with pytest.raises(InputError, match="--after-data"):
        plan(second, storage=tmp_path / "store")
    second["after"] = {"model": second["after"], "data": known}
    with pytest.raises(InputError, match="name that model with --model"):
        plan(second, storage=tmp_path / "store")
    second["train"] = SETTINGS["train"] | {"anchor": ["none", "kl"]}
    run_sweep(second | {"model": str(base), "variants": ["interpolate"]}, storage=tmp_path / "store")
    rows = load_results("two", storage=tmp_path / "store", table="benchmarks").to_pylist()
    plain, anchored = (row for row in rows if row["role"] == "earlier")
    assert plain["score"] < 30 and anchored["score"] > 99
    assert anchored["measure"] == ("accuracy" if has_answers else "agreement")


def test_grpo_goes_on_from_the_earlier_model_with_any_method(store, tmp_path):
    second = sweep(
        tmp_path, "two", "QUERY", SECOND, after="one", algorithm="grpo", methods=[{"name": "pissa", "rank": 4}]
    )
    second["grpo"] = {"reward": "own_graders:checksum", "steps": 2, "lr": 1e-3, "max_response_tokens": 4, "start": None}
    run_sweep(second, storage=store)
    history = load_results("two", storage=store, table="history").to_pylist()
    assert max(row["logprob_gap"] for row in history) < 1e-4 and history[0]["stage_1_loss"] < 1e-4


def test_a_sweep_file_takes_each_method_through_its_stages(base, tmp_path, cli):
    files = [
        task(tmp_path, *own)
        for own in (("one", "sort", FIRST), ("two", "QUERY", SECOND), ("three", "sort", ("tea", "gin")))
    ]
    stages = [*files[:2], {"data": files[2], "instruction": "!!"}]
    listed = SETTINGS | {"model": str(base), "stages": stages, "variants": ["interpolate"]}
    listed |= {"methods": [{"name": "lora", "rank": 8}, {"name": "oft", "block_size": 32, "train": {"steps": 1}}]}
    Path("all.yaml").write_text(json.dumps(listed))
    assert "the first of 3 stages" in cli("plan", "all.yaml")[1]
    status, said = cli("sweep", "all.yaml")
    assert status == 0 and "lora 3: all-lora-3" in said and "oft 3: all-oft-3" in said, said
    last = {
        x["benchmark"]: round(x["score"])
        for x in load_results("all-lora-3", table="stages").to_pylist()
        if x["stage"] == 3
    }
    assert [last[name] for name in ("stage_1_one_holdout", "stage_2_two_holdout", "three_holdout")] == [100] * 3
    assert cli("sweep", "all.yaml")[1].count("everything is stored already") == 6


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"after": "none"}, "there is no sweep called none"),
        ({"name": "one"}, "would replace that one"),
        ({"model": "store"}, "was tuned from"),
        ({"after": "one:base"}, "that is the base model"),
        ({"repair": True}, "cannot be used with `repair`"),
        ({"stages": [{"instruction": "x"}]}, "stage 1 needs `data`"),
    ],
)
def test_what_cannot_be_continued_is_refused(store, tmp_path, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        plan(sweep(tmp_path, "two", "QUERY", SECOND, after="one") | changes, storage=store)
