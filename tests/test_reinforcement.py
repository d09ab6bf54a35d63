"""Whole runs and sweeps of GRPO with users' rewards, on a tiny model."""

import json
from pathlib import Path
from statistics import fmean

import pyarrow as pa
import pytest

import pages
import tiny
from arena_ray import ArenaError, load_results
from arena_ray.models.source import Source
from arena_ray.report.recommendation import recommend
from arena_ray.store.files import Store
from arena_ray.training.snapshots import stored_rollouts
from arena_ray.work.engines import EngineSpec
from arena_ray.work.generator import Generator
from arena_ray.work.train import Training
from arena_ray.work.validate_rewards import RewardValidation

SHORT_TEXT = {"prompt_tokens": 4, "reply_tokens": 4}


def trained(base, folder, reward, *overrides):
    """Returns each step's metrics, and the rollouts that were stored."""
    described = tiny.sweep(base, folder, algorithm="grpo", lessons=SHORT_TEXT)
    settings = f"grpo.reward={reward}", "grpo.group_size=8", "train.lr=1e-2", "train.steps=24", *overrides
    store, plan = tiny.prepared(described, folder / "store", *settings)
    tiny.run(store, (training := plan.trials[0].trainings[0]).needs)
    history = []
    engine = Generator(EngineSpec("transformers", "float32", Source(str(base)), True, 512))
    tiny.Ready(training.trained, store).train(lambda step, steps, metrics, _: history.append(metrics), sampler=engine)
    return history, stored_rollouts(store, training.name)


def first_and_last(history, metric):
    return fmean(x[metric] for x in history[:4]), fmean(x[metric] for x in history[-4:])


def test_a_reward_below_zero_teaches_the_model_to_answer(base, tmp_path):
    _, rollouts = trained(base, tmp_path, "own_rewards:near_nine")
    first, last = (
        fmean(any(c in "0123456789" for c in x.response) for x in rollouts if x.step in steps)
        for steps in (range(1, 5), range(21, 25))
    )
    assert first < 0.3 and last > 0.7


@pytest.mark.parametrize("reward", ["[own_rewards:trl_letters, own_rewards:trl_length]", "own_rewards:compute_score"])
def test_trls_and_verls_rewards_train_unchanged_and_each_has_a_curve(base, tmp_path, reward):
    history, rollouts = trained(base, tmp_path, reward)
    curve = "reward/trl_letters" if "trl" in reward else "reward"
    first, last = first_and_last(history, curve)
    assert last > 3 * first > 0
    names = {name for name in history[0] if name.startswith("reward/")}
    assert names == ({"reward/trl_letters", "reward/trl_length"} if "trl" in reward else {"reward/acc"})
    of_a_step = [x.reward for x in rollouts if x.step == 5]
    assert len(of_a_step) == 32 and fmean(of_a_step) == pytest.approx(history[4]["reward"])


def test_an_anchor_holds_grpo_to_the_base(base, tmp_path):
    measured = "train.validation_rows=2", "train.steps=17", "train.lr=2e-2"
    free, _ = trained(base, tmp_path / "free", "own_graders:digits", *measured)
    anchored, _ = trained(base, tmp_path / "anchored", "own_graders:digits", *measured, "train.anchor=kl")
    assert anchored[0]["drift"] < 1e-4 and anchored[0]["anchor_loss"] < 1e-4 < anchored[-1]["anchor_loss"]
    assert anchored[-1]["drift"] < free[-1]["drift"] / 2
    assert [step for step, metrics in enumerate(free, 1) if "validation_reward" in metrics] == [1, 5, 9, 13, 17]


@pytest.mark.parametrize("name", ["fails_on_half", "nan_on_half"])
def test_replies_that_a_reward_fails_on_are_not_trained_against_and_the_user_is_told(base, tmp_path, cli, name):
    described = tiny.sweep(base, tmp_path, algorithm="grpo", variants=["interpolate"])
    described["grpo"] |= {"reward": f"own_rewards:{name}", "steps": 2}
    Path("tiny.yaml").write_text(json.dumps(described))
    status, said = cli("sweep", "tiny.yaml")
    assert status == 0 and "the reward failed on" in said and "left out of training" in said, said
    rows = load_results("tiny", table="rollouts").to_pylist()
    failed = [row for row in rows if row["error"]]
    assert 0.2 < len(failed) / len(rows) < 0.8 and {(x["reward"], x["advantage"]) for x in failed} == {(None, 0)}


def test_a_run_that_is_never_rewarded_stops_early_says_so_and_is_not_trained_again(base, tmp_path):
    described = tiny.sweep(base, tmp_path, algorithm="grpo", variants=["interpolate"])
    settings = "grpo.reward=own_rewards:never", "grpo.group_size=16"
    for is_trained in (True, False):
        results, done = tiny.swept(described, tmp_path / "store", *settings, "train.steps=200", may_fail=True)
        assert "no reply was ever rewarded in 4 steps and 256 replies" in results.rows[1].error
        assert any(isinstance(piece, Training) for piece in done) == is_trained
    results, _ = tiny.swept(described, tmp_path / "store", *settings, "train.steps=2")
    verdict = recommend(Store(str(tmp_path / "store")), tiny.plan(described, tmp_path / "store"), results)
    assert "no reply was ever rewarded" in verdict.caveats[0]


def test_a_held_out_reward_below_zero_does_not_favour_a_model_that_never_answers(base, tmp_path):
    described = tiny.sweep(base, tmp_path, variants=["interpolate"])
    described["target"][0]["grader"] = "reward own_rewards:near_nine"
    results, _ = tiny.swept(described, tmp_path / "store")
    of_base, tuned = (row.target for row in results.rows)
    assert of_base.rates.no_answer > 50 and of_base.value <= tuned.value == pytest.approx(-20)


QUICK = "general=[facts]", "eval.limit=8", "eval.everyday=false", "eval.probe_prompts=0", f"lessons={SHORT_TEXT}"
QUICK += ("grpo.max_response_tokens=4",)


def test_prompts_and_a_reward_are_enough_for_a_model_that_can_be_watched_and_repeated(base, cli):
    Path("problems.csv").write_text("problem\n" + "".join(f"Write {n} once more\n" for n in range(200)))
    Path("my.py").write_text(Path(__file__).with_name("own_rewards.py").read_text())
    settings = (*QUICK, "train.steps=32", "train.anchor=none")
    words = [word for setting in settings for word in ("--set", setting)]
    status, said = cli("sweep", "problems.csv", "--model", base, "--reward", "my.py:trl_letters", "--out", "m", *words)
    assert status == 0 and Path("m/model.safetensors").exists(), said
    assert "having tried" in said and "\n  reward " in said and "mean reward x 100" in said
    before, after = (row["target"] for row in load_results("problems").to_pylist() if row["alpha"] in (0, 1))
    assert after > before + 50
    pilots = load_results("problems", table="pilots").to_pylist()
    assert len({row["rate"] for row in pilots}) >= 3 and all(row["reward"] > 0 <= row["drift"] for row in pilots)
    assert set(load_results("problems", table="rollouts")["step"].to_pylist()) == set(range(1, 33))
    page = pages.read_at_both_widths("arena-results/sweeps/problems/report.html", "grpo")
    assert all(words in page for words in ("What GRPO sampled", "held-out reward", "drift from the base"))
    assert list(Path("arena-results").rglob("rollouts-*step-0001.json"))
    status, said = cli("plan", "arena-results/sweeps/problems/chosen.yaml", "--json")
    assert json.loads(said)["totals"]["gpu_hours_left"] == 0


def test_a_base_that_never_earns_a_reward_starts_from_sft_if_the_file_has_replies(base, tmp_path):
    rows = [{"prompt": f"ask {'abcdefgh'[n % 8]}{n}", "response": ("yes", "no")[n % 2]} for n in range(60)]
    described = {"model": str(base), "data": tiny.write_rows(tmp_path / "rows.jsonl", rows), "algorithm": "grpo"}
    settings = *QUICK, "grpo.steps=2", "sft.steps=32", "sft.lr=2e-2", "train.anchor=none", "eval.rivals=false"
    results, done = tiny.swept(described, tmp_path / "store", *settings, "grpo.reward=exact")
    algorithms = [piece.trained.algorithm for piece in done if isinstance(piece, Training)]
    assert (algorithms.count("sft"), algorithms.count("grpo")) == (1, 5)  # four pilots go on from the one SFT run
    assert "start=sft" in results.rows[1].trial_label and results.rows[1].target.value > 30
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": row["prompt"]} for row in rows])
    with pytest.raises(ArenaError, match="no reply was ever rewarded, so GRPO has nothing to learn from"):
        tiny.swept(described | {"data": prompts}, tmp_path / "other", *settings, "grpo.reward=own_rewards:never")


def test_a_pilot_that_never_answers_ranks_below_one_whose_answers_are_worse_than_the_bases():
    def fit(*rewards):
        own, base = (
            pa.Table.from_pylist([{"reward": x or 0.0, "has_answer": x is not None} for x in side])
            for side in (rewards, (-0.5, -0.1, -0.1, None))
        )
        return RewardValidation._fit(None, own, base, 0.0)

    silent, poor = fit(None, None, None, None), fit(-0.2, -0.2, -30, None)
    assert poor.total < silent.total and poor.has_signal and not silent.has_signal
