"""Successive halving in a whole sweep, on a tiny model."""

import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import tiny
from arena_ray import load_results, plan
from arena_ray.analysis.halving import DIVERGED, Fit
from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.errors import ArenaError
from arena_ray.events import Stepped
from arena_ray.lab.brackets import brackets_of
from arena_ray.lab.lab import Lab
from arena_ray.lab.program import race
from arena_ray.lab.schedule import Deadline, Schedule
from arena_ray.planning.runs import run_of
from arena_ray.runners.local import LocalRunner
from arena_ray.store.files import Store
from arena_ray.work.graph import Graph
from arena_ray.work.train import Training

LESSONS = {"count": 32, "prompt_tokens": 6, "reply_tokens": 4}


@pytest.fixture
def described(base, tmp_path):
    rows = [{"prompt": f"say {n}", "response": "abcdefg"[n % 7] + str(n % 10)} for n in range(100, 180)]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    train = {"steps": 64, "batch_size": 4}
    return tiny.sweep(base, tmp_path, data=data, train=train, lessons=LESSONS, variants="interpolate")


@pytest.fixture
def steps_taken(monkeypatch):
    taken, tell = [], Graph.tell

    def counting(graph, event):
        taken.extend([event.step] if isinstance(event, Stepped) else [])
        tell(graph, event)

    monkeypatch.setattr(Graph, "tell", counting)
    return taken


def runs_in(done):
    return [piece.trained for piece in done if isinstance(piece, Training)]


def test_methods_get_their_own_rates_and_one_wins_and_the_results_say_why_the_others_were_dropped(described, cli):
    Path("tiny.yaml").write_text(json.dumps(described))
    status, said = cli("sweep", "tiny.yaml", "--method", "lora,ia3")
    assert status == 0, said
    loser, winner = re.search(r"chosen: (\w+) (?:ties with|loses to) (\w+) after 32 steps", said).groups()
    assert [row["method"] for row in load_results("tiny").to_pylist()] == ["base", winner]
    pilots = load_results("tiny", table="pilots").to_pylist()
    rates = {name: {x["rate"] for x in pilots if x["label"].startswith(name)} for name in ("lora", "ia3")}
    assert len(rates["lora"]) == len(rates["ia3"]) == 3 and max(rates["ia3"]) > max(rates["lora"])
    assert Counter((x["steps"], x["outcome"].partition(",")[0]) for x in pilots) == {
        (16, "goes on"): 4,
        (16, "dropped"): 2,
        (32, "dropped"): 3,
        (32, "chosen"): 1,
    }
    (beaten,) = [x for x in pilots if x["outcome"].endswith(winner)]
    assert beaten["label"].startswith(loser) and beaten["outcome"] in said
    assert beaten["outcome"] in Path("arena-results/sweeps/tiny/report.html").read_text()
    assert len(list(Path("arena-results").glob("checkpoints/*"))) == 1
    assert "everything is stored already" in cli("sweep", "tiny.yaml", "--method", "lora,ia3")[1]
    assert "nothing to delete" in cli("clean", "--yes")[1]
    assert "everything is stored already" in cli("sweep", "arena-results/sweeps/tiny/chosen.yaml")[1]


@pytest.mark.parametrize("method", ["lora", "adalora"])
def test_the_winner_goes_on_from_its_pilots_and_is_the_ordinary_run(described, tmp_path, method, steps_taken):
    grid = described | {"methods": [{"name": method, "rank": 4}], "halving": True, "seed": [0, 1]}
    settings = "train.anchor=kl", "train.lr=[1e-6, 1e-5, 1e-4, 1e-2]"
    priced = plan(grid, overrides={"train.anchor": "kl", "train.lr": [1e-6, 1e-5, 1e-4, 1e-2]}, storage=tmp_path / "a")
    results, done = tiny.swept(grid, tmp_path / "a", *settings)
    assert [(trial.params["lr"], trial.seed) for trial in results.arena.trials] == [(1e-2, 0), (1e-2, 1)]
    assert len(steps_taken) == 4 * 16 + (2 * 20 + 39 if method == "lora" else 2 * 32 + 64) + 64
    a_step = runs_in(done)[0].objective
    assert priced["totals"]["train_tokens"] == pytest.approx(
        len(steps_taken) * sum(x.trained_tokens for x in a_step), abs=1
    )
    listed = "train={lr: 1e-2, schedule: wsd, warmup: 4, validation_rows: 64}", "halving=false", "seed=0"
    alone, _ = tiny.swept(grid, tmp_path / "b", settings[0], *listed)
    assert alone.rows[1].point == results.rows[1].point
    assert tiny.distance(*(tiny.weights(Checkpoint.open(x.rows[1].checkpoint)) for x in (alone, results))) == 0


def test_listed_trials_are_never_dropped_and_each_finds_its_own_rate(described, tmp_path):
    results, _ = tiny.swept(described, tmp_path / "store", "methods=[{name: lora, rank: [1, 4]}]", "train.steps=8")
    assert [trial.params["rank"] for trial in results.arena.trials] == [1, 4]
    assert [pilot.outcome for pilot in results.arena.pilots].count("chosen") == 2


def test_a_full_fine_tune_leaves_one_model_and_spares_another_sweeps_trial(described, tmp_path):
    store, full = tmp_path / "store", described | {"methods": ["full"]}
    short = "train={lr: 1e-4, steps: 16, schedule: wsd, warmup: 4, validation_rows: 64}"
    other, _ = tiny.swept(full | {"name": "other"}, store, short)
    results, done = tiny.swept(full, store, "train.steps=auto")
    assert len(runs_in(done)) == 2 + 2 + 1  # one of the first three pilots is the other sweep's trial
    assert {str(path) for path in store.glob("checkpoints/*")} == {x.rows[1].checkpoint for x in (other, results)}
    assert not list(store.glob("resume/*"))


def test_a_run_that_diverged_is_a_stored_result(described, tmp_path):
    grid = described | {"methods": [{"name": "oft", "block_size": 8}]}
    settings = "train.lr=[1e-3, 1e12]", "train.steps=8"
    for halving, statuses in (("true", ["ok"]), ("false", ["ok", "failed"])):
        for attempt in range(2):
            results, done = tiny.swept(grid, tmp_path / "store", *settings, f"halving={halving}", may_fail=True)
            assert [row.status for row in results.rows[1:]] == statuses and bool(done) == (attempt == 0)
    assert "diverged at update" in results.rows[2].error
    with pytest.raises(ArenaError, match=r"every pilot run of oft .* diverged"):
        tiny.swept(grid, tmp_path / "store", "train.lr=[1e12, 1e13]", "train.steps=8", "halving=true")


def test_if_the_runs_that_went_on_diverge_the_best_of_the_others_comes_back(described):
    inputs = tiny.inputs(described)
    (bracket,) = brackets_of(inputs, Schedule(), inputs.cells)
    rates = sorted(entrant.rate for entrant in bracket.entrants)
    bracket = bracket.after({x.key: Fit(np.ones(4) / x.rate, 4, 0.0) for _, x in bracket.next_pilots()})
    assert sorted(entrant.rate for entrant in bracket.entrants) == rates[1:]
    bracket = bracket.after({x.key: DIVERGED for _, x in bracket.next_pilots()})
    assert not bracket.is_open and bracket.winner().train.lr == rates[0]


@pytest.mark.parametrize(
    ("losses", "joins"),
    [((1, 2, 3), True), ((2, 1, 3), False), ((2, 3, 1), False), ((np.inf, np.inf, np.inf), True)],
)
def test_a_ninth_of_the_usual_rate_is_tried_only_if_no_rate_beats_a_third(described, losses, joins):
    inputs = tiny.inputs(described)
    (bracket,) = brackets_of(inputs, Schedule(), inputs.cells)
    pilots = sorted((pilot for _, pilot in bracket.next_pilots()), key=lambda pilot: pilot.rate)
    fits = {pilot.key: Fit(np.array([loss]), 1, 0.0) for pilot, loss in zip(pilots, losses, strict=True)}
    added = [pilot for _, pilot in bracket.with_spares(fits).next_pilots() if pilot.key not in fits]
    assert [(pilot.steps, pilot.rate < pilots[0].rate) for pilot in added] == [(16, True)] * joins


def test_a_pilot_that_was_deleted_is_trained_again_if_it_becomes_a_trial(described, tmp_path):
    settings = "train={lr: 1e-2, steps: 16, schedule: wsd, warmup: 4, validation_rows: 8}"
    store, inputs = Store(str(tmp_path / "store")), tiny.inputs(described, settings, "halving=true")
    (cell,) = inputs.cells
    with LocalRunner(store) as runner:
        lab = Lab(inputs, store, Deadline(), lambda plan, graph, costs: runner.run(graph), print)
        lab.validate([(cell.place, run_of(inputs, cell).until(16))])
        lab.delete_pilots()
        assert not store.names("checkpoints")
        lab.enter([cell])
        race(lab)
    assert not any(lab.outcomes.values()) and len(store.names("checkpoints")) == 1


def test_a_pilot_that_crashes_stops_the_sweep_and_is_tried_again(described, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ArenaError, match=r"pilot lora .* failed: ZeroDivisionError"):
        patch.setattr("arena_ray.work.train.train", lambda *_: 1 / 0)
        tiny.swept(described, tmp_path / "store", "train.steps=4")
    assert tiny.swept(described, tmp_path / "store", "train.steps=4")[0].rows[1].status == "ok"


def test_a_search_halves_each_batch_of_suggestions_and_resumes(described, tmp_path):
    search = described | {"search": "optuna", "trials": 10, "halving": True}
    settings = "train.lr={low: 1e-5, high: 3e-2, log: true}", "train.steps=4"
    results, _ = tiny.swept(search, tmp_path / "store", *settings)
    assert len(results.arena.trials) == 2 and len(results.arena.pilots) == 10
    assert not tiny.swept(search, tmp_path / "store", *settings)[1]


def test_listed_rates_of_grpo_share_the_sft_start_that_halving_chose(described, tmp_path):
    staged = described | {"algorithm": "grpo", "sft": {"steps": 4}}
    settings = "grpo={start: sft, steps: 1, lr: [1e-4, 1e-3], reward: 'own_graders:digits'}"
    results, done = tiny.swept(staged, tmp_path / "store", settings)
    assert len(results.arena.pilots) == 3 and len({trial.params["sft_lr"] for trial in results.arena.trials}) == 1
    assert sorted(run.algorithm for run in runs_in(done) if not run.pilot_of) == ["grpo", "grpo", "sft"]


@pytest.mark.parametrize(
    ("nats", "drifts", "expected"),
    [
        pytest.param((40, 35, 35, 39), (0.05,) * 4, 64, id="prose that has stopped improving"),
        pytest.param((40, 35, 50, 60), (0.05,) * 4, 32, id="prose that is overfitted"),
        pytest.param((40, 35, 30, 25), (0.05,) * 4, 128, id="prose that goes on improving"),
        pytest.param((40, 35, 35, 35), (0.9, 0.6, 0.3, 0.1), 128, id="prose whose drift still falls"),
        pytest.param((1.2, 1.1, 1.1, 0.3), (0.05,) * 4, 128, id="labels that stall and are then learnt"),
    ],
)
def test_only_labels_and_falling_drift_get_patience(described, nats, drifts, expected):
    """A pilot's loss on a reply, and its drift, after 16, 32, 64 and 128 steps."""
    inputs = tiny.inputs(described, "train.steps=auto", "train.batch_size=2")
    (bracket,) = brackets_of(inputs, Schedule(), inputs.cells)
    while pilots := bracket.next_pilots():
        rung = (16, 32, 64, 128).index(pilots[0].run.steps)
        noise = np.random.default_rng(rung).normal(size=24)
        fit = Fit(nats[rung] * (1 + 0.05 * (noise - noise.mean())), 24 * 30, drifts[rung])
        bracket = bracket.after({pilot.key: fit for _, pilot in pilots})
    assert bracket.winner().train.steps == expected
