"""A sweep that is under way, as other processes see it, and the tables that are made on request."""

import json
import re
from importlib.metadata import version
from pathlib import Path

import pytest

import arena_ray
import nodes
import tiny
from arena_ray import InputError, load_results
from arena_ray.events import Done, Failed, Starting, Stepped
from arena_ray.report import progress
from arena_ray.report.heartbeat import Heartbeat
from arena_ray.report.progress import LiveProgress, Tally
from arena_ray.report.terminal import Terminal
from arena_ray.training import loop
from arena_ray.work.cost import Cost, Rates
from arena_ray.work.graph import Graph


@pytest.fixture
def halfway(base, tmp_path, monkeypatch):
    """Of three trials, the first is scored, the second is only trained, and the third has saved its fourth step."""
    monkeypatch.chdir(tmp_path)
    described = tiny.sweep(base, tmp_path, methods=[{"name": "lora", "rank": [2, 3, 4]}])
    store, plan = tiny.prepared(described, "arena-results", "train.checkpoint_every=4")
    plan.save(store)
    first, second, third = plan.trials
    tiny.run(store, [*plan.arenas[0].work, *first.work, *second.trainings])
    with pytest.raises(ZeroDivisionError):
        loop.train(third.trainings[0].trained, store, lambda step, *_: 1 / (6 - step))
    return store, plan


def test_the_time_left_follows_the_pace_so_far_and_does_not_start_again_with_a_round(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])

    def costs(**seconds):
        return {name: Cost(pass_flops=amount) for name, amount in seconds.items()}

    tally = Tally(Rates(1, 1), at_most=Cost(pass_flops=650))
    tally.expect(costs(a=200, b=80, c=50))
    tally.count(Failed("c", "it diverged"))
    tally.count(Stepped("a", 5, 10, {"loss": 1}))
    now[0] += 220  # about twice as slow as planned
    assert tally.progress()[1] == "16% done, up to 15 min left"
    for name in ("a", "b", "b", "stored long ago"):
        tally.count(Done(name))
    now[0] += 360
    assert tally.progress()[1] == "46% done, up to 10 min left"
    tally.expect(costs(d=320))
    assert tally.progress()[1] == "46% done, about 10 min left"


def test_status_gives_the_drivers_progress_and_the_front_so_far(halfway, cli, monkeypatch):
    store, plan = halfway
    monkeypatch.setattr(progress, "BEAT_SECONDS", 0.01)
    with pytest.raises(KeyboardInterrupt), LiveProgress(store, "tiny", Terminal(), Rates(1, 1), Cost()) as live:
        live.follow(plan, Graph(store, plan.trials[2].trainings), {x.name: x.cost for x in plan.trials[2].trainings})
        live.show(Stepped(plan.trials[2].trainings[0].name, 6, 12, {"loss": 1}))
        nodes.wait_for(lambda: Heartbeat.load(store, "tiny").progress.startswith("50%"), 10)
        status, said = cli("status", "tiny")
        assert status == 0 and "tiny is running: 50% done" in said
        assert "2 of 3 trials trained, 2 of 6 points scored" in said and "4 points still to score" in said
        front = said.partition("the front so far")[2].partition("4 points still")[0]
        assert (
            len(re.findall(r"(?m)^ (base|lora) ", front)) == sum(load_results("tiny")["pareto"].to_pylist())
            and "rank=2" in front
        )
        assert " running " in cli("list")[1] and "is running: stop it first" in cli("clean", "tiny", "--yes")[1]
        raise KeyboardInterrupt
    assert "tiny stopped" in cli("status", "tiny")[1] and " stopped " in cli("list")[1]
    Heartbeat("", at=0).save(store, "tiny")  # a driver that was killed says nothing
    assert "tiny stopped" in cli("status", "tiny")[1]
    assert "did you mean 'tiny'" in cli("status", "tinny")[1]


def test_report_and_load_results_give_what_there_is_and_never_an_earlier_report(halfway, cli):
    store, plan = halfway
    Heartbeat("").save(store, "tiny")
    assert load_results("tiny")["status"].to_pylist() == ["ok"] * 3 + ["pending"] * 4
    status, said = cli("report", "tiny")
    assert status == 0 and "lora rank=3: not scored yet" in said and "lora rank=4: not trained yet" in said
    tiny.run(store, plan.trials[1].work)
    assert load_results("tiny")["status"].to_pylist() == ["ok"] * 5 + ["pending"] * 2


def test_the_replies_add_up_to_the_scores_and_the_history_has_every_saved_step(halfway):
    replies = load_results("tiny", table="replies").to_pylist()
    scores = load_results("tiny", table="benchmarks").to_pylist()
    assert len(replies) == 12 * len(scores) == 72
    for row in scores:
        own = [x for x in replies if (x["point"], x["benchmark"]) == (row["point"], row["benchmark"])]
        assert [x["number"] for x in own] == list(range(12)) and own[0]["trial_label"] == row["trial_label"]
        assert 100 * sum(x["correct"] for x in own) / 12 == pytest.approx(row["score"])
    assert {x["question"] for x in replies if x["role"] == "target"} == {f"say {n}" for n in range(12)}
    history = load_results("tiny", table="history").to_pylist()
    assert [x["step"] for x in history] == [*range(1, 13), *range(1, 13), *range(1, 5)]
    manifest = json.loads(Path(load_results("tiny")["checkpoint"][1].as_py(), "arena.json").read_text())
    assert [x["loss"] for x in history if x["trial_label"] == "lora rank=2"] == [x["loss"] for x in manifest["history"]]
    with pytest.raises(InputError, match="did you mean 'replies'"):
        load_results("tiny", table="reply")


def test_plan_and_score_from_python_are_their_commands(base, tmp_path, cli):
    Path("tiny.yaml").write_text(json.dumps(tiny.sweep(base, tmp_path)))
    assert arena_ray.plan("tiny.yaml", overrides={"seed": [0, 1]}) == json.loads(
        cli("plan", "tiny.yaml", "--set=seed=[0, 1]", "--json")[1]
    )
    rows = tiny.write_rows("rows.jsonl", [{"response": reply, "answer": "a"} for reply in "aab"])
    assert arena_ray.score("exact", rows) == json.loads(cli("score", "exact", rows)[1])
    assert arena_ray.score("exact", rows)["accuracy"] == pytest.approx(200 / 3)
    assert cli("--version") == (0, f"arena-ray {version('arena-ray')}\n")


def test_while_something_starts_progress_names_it_and_that_time_does_not_count_in_the_pace(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("arena_ray.report.progress.time.monotonic", lambda: clock[0])
    tally = Tally(Rates(1, 1), at_most=Cost(pass_flops=80))
    tally.expect({"train": Cost(pass_flops=80)})
    clock[0] = 1
    tally.count(Starting("train", "vLLM"))
    clock[0] = 3000
    assert tally.progress() == (0, "0% done, starting vLLM")
    tally.count(Starting("train", None))
    clock[0] = 3039
    tally.count(Stepped("train", 1, 2, {}))
    assert tally.progress() == (0.5, "50% done, about 40 s left")
