"""What only Ray does, and what it must do as the local runner does, on one Ray that these tests share."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import ray

import tiny
from arena_ray import run_sweep
from arena_ray.cluster.capacity import Slot
from arena_ray.events import Done, Failed
from arena_ray.runners.ray_tasks import run_tasks
from arena_ray.tasks.graders import Grader
from arena_ray.tasks.grading_pool import GradingPool

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("cluster")]


def history_of(row):
    assert row["status"] == "ok", row["error"]
    return json.loads(Path(row["checkpoint"], "arena.json").read_text())["history"]


def test_grpo_goes_on_from_a_local_sft_with_two_workers_and_gives_the_local_tables(base, tmp_path):
    """Each worker has a rollout actor of its own."""
    grpo = {"reward": "own_graders:digits", "steps": 25, "group_size": 8, "max_response_tokens": 8, "start": "sft"}
    described = tiny.sweep(base, tmp_path, algorithm="grpo", grpo=grpo, variants="interpolate")
    described |= {"sft": {"steps": 1, "lr": 1e-4}}
    run_sweep(described, overrides={"algorithm": "sft"}, storage=tmp_path / "ray", runner="local")
    trained = {path: path.stat().st_mtime_ns for path in tmp_path.glob("ray/checkpoints/*/*")}
    history = history_of(
        run_sweep(described, overrides={"resources.workers": 2}, storage=tmp_path / "ray").to_pylist()[1]
    )
    assert np.mean([x["reward"] for x in history[-3:]]) > 0.3 + np.mean([x["reward"] for x in history[:3]])
    assert max(x["logprob_gap"] for x in history) < 1e-4
    assert all(path.stat().st_mtime_ns == at for path, at in trained.items())
    assert len(list(tmp_path.glob("ray/checkpoints/*"))) == 2
    run_sweep(described, storage=tmp_path / "local", runner="local")
    tiny.assert_same_tables(tmp_path / "local", tmp_path / "ray")


def test_full_grpo_under_zero_with_vllm_for_rollouts_and_evaluation(base, tmp_path):
    pytest.importorskip("vllm")
    grpo = {"reward": "own_graders:digits", "steps": 3, "max_response_tokens": 12, "lr": 3e-3}
    described = tiny.sweep(
        base, tmp_path, algorithm="grpo", grpo=grpo, methods="full", variants="interpolate", engine="vllm"
    )
    resources = {"resources.zero": 3, "resources.gpu": tiny.GPU}
    of_base, tuned = run_sweep(described, overrides=resources, storage=tmp_path / "s").to_pylist()
    history = history_of(tuned)
    assert of_base["status"] == "ok" and history[0]["grad_norm"] > 0 and max(x["logprob_gap"] for x in history) < 1e-4


def test_an_impossible_request_fails_at_once(base, cli, tmp_path):
    Path("tiny.yaml").write_text(json.dumps(tiny.sweep(base, tmp_path)))
    status, said = cli("sweep", "tiny.yaml", "--set=resources.workers=4096")
    assert status == 2 and "a trial needs 4096 x (0.5 CPU)" in said


def test_a_trial_that_runs_out_of_memory_twice_fails_after_a_try_with_smaller_passes(base, cli, tmp_path):
    described = tiny.sweep(base, tmp_path, methods=[{"name": "own_method:Hungry", "most_tokens": 4}])
    Path("tiny.yaml").write_text(json.dumps(described))
    status, said = cli("sweep", "tiny.yaml", "--set=train.micro_batch_tokens=48", "--set=train.steps=2")
    assert status == 1 and "goes on with passes of 24 tokens" in said and "OutOfMemoryError: CUDA out of" in said, said


def test_one_bad_checkpoint_costs_only_its_own_spectra(base, tmp_path):
    store, good, bad = tiny.spectra_with_a_bad_checkpoint(base, tmp_path)
    events = {event.work: type(event) for event in run_tasks(store, Slot(1, 0), [bad, good])}
    assert events == {bad.name: Failed, good.name: Done} and good.is_done(store)


def test_a_right_answer_scores_inside_a_thread_of_a_ray_worker():
    @ray.remote(num_cpus=0)
    def in_thread():
        with GradingPool(1, 60) as pool, ThreadPoolExecutor() as threads:
            return threads.submit(
                lambda: pool.submit(Grader.named("math").score, "\\boxed{1/2}", {"answer": "0.5"}).result()
            ).result()

    assert ray.get(in_thread.remote()) == 1


def test_pilots_choose_on_ray_what_they_choose_locally(cluster, base, tmp_path):
    lessons = {"count": 16, "prompt_tokens": 6, "reply_tokens": 4}
    train = {"lr": 2e-2, "steps": "auto", "batch_size": 4, "anchor": "kl"}
    described = tiny.sweep(base, tmp_path, lessons=lessons, train=train)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("arena_ray.lab.entrants.usual_steps", lambda *_: 32)
        for runner in ("ray", "local"):
            assert max(run_sweep(described, storage=tmp_path / runner, runner=runner)["step"].to_pylist()) == 32
    tiny.assert_same_tables(tmp_path / "ray", tmp_path / "local")
