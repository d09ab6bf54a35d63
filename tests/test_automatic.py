"""A data file as a whole sweep, `auto` settings and the budget, on a tiny model."""

import json
import random
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

import tiny
from arena_ray import InputError, load_results, plan, run_sweep
from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.config import grid
from arena_ray.config.loading import SHIPPED, load_config
from arena_ray.config.parsing import parse
from arena_ray.planning.finder import Finder
from arena_ray.policies import budget
from arena_ray.runners.local import LocalRunner
from arena_ray.store.files import Store
from arena_ray.work.cost import Rates
from arena_ray.work.train import Training
from arena_ray.work.write import Writing


def word(seed):
    return "".join(random.Random(str(seed)).choices("abcdefgh", k=6))


ROWS = [
    {
        "ticket_no": 2 * number + place,
        "customer_message": f"{word(number)} {word((number, place))} {topic}",
        "queue": queue,
    }
    for number in range(100, 170)
    for place, (topic, queue) in enumerate([("card", "late"), ("bill", "twice")])
]
SMALL = {
    "general": [{"name": "facts", "max_tokens": 4}],
    "lessons": {"count": 128, "prompt_tokens": 8, "reply_tokens": 4},
}


@pytest.fixture
def tickets(base, tmp_path, monkeypatch):
    """In the current folder, under the `cpu` profile made smaller."""
    profile = parse((SHIPPED / "profiles/cpu.yaml").read_text(), "cpu") | SMALL | {"model": str(base)}
    profile["eval"] |= {"limit": 8, "probe_prompts": 0}
    (tmp_path / "small.yaml").write_text(json.dumps(profile))
    monkeypatch.setenv("ARENA_PROFILE", str(tmp_path / "small.yaml"))
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(ROWS).to_csv("tickets.csv", index=False)
    return "tickets.csv"


def trainings(done):
    return [piece.job.settings for piece in done if isinstance(piece, Training)]


def swept(sweep, *overrides):
    return tiny.swept(sweep, "arena-results", *overrides, profile=None)


def test_a_file_becomes_a_model_and_a_sweep_file_that_repeats_it(tickets, cli, monkeypatch):
    status, said = cli("sweep", tickets, "--out", "router")
    assert status == 0, said
    assert "`customer_message` asks and `queue` answers; 28 rows are held out and graded by `label`" in said
    assert (
        re.search(r"chosen: lora dropout=0 anchor=kl takes the rate .*, and \d+ steps, as", said)
        and "pilot run of" in said
    )
    assert re.search(r"it gives (\d+) of \1 stored replies", said)
    rows = load_results("tickets").to_pylist()
    assert {row["anchor"] for row in rows[1:]} == {"kl", "none"} and max(row["target"] for row in rows) > 90
    assert not swept(tickets)[1]
    assert "nothing" in cli("clean", "--yes")[1].lower() and not swept(tickets)[1]
    assert not trainings(swept(tickets, "general=[{name: puzzles, max_tokens: 4}]")[1])

    chosen, store = Path("arena-results/sweeps/tickets/chosen.yaml").absolute(), Path("arena-results").absolute()
    assert "auto\n" not in chosen.read_text().replace("holdout: auto", "")
    cli("sweep", tickets)
    monkeypatch.chdir("router")
    results, done = tiny.swept(str(chosen), store, profile=None)
    assert not done and [(x.point, x.recommended) for x in results.rows] == [
        (x["point"], x["recommended"]) for x in rows
    ]


def test_a_dataframe_is_a_sweep_and_nothing_is_exported_without_a_gain(tickets, cli):
    settings = {"train.lr": 1e-9, "train.steps": 2}
    assert not any(run_sweep(pd.DataFrame(ROWS), overrides=settings)["recommended"].to_pylist())
    status, said = cli("sweep", tickets, "--out", "router", *(f"--set={key}={x}" for key, x in settings.items()))
    assert status == 1 and "nothing was exported." in said and not Path("router").exists()


@pytest.mark.parametrize("method", ["lora", "adalora"])
def test_a_pilot_that_goes_on_from_a_shorter_one_is_the_ordinary_run(tickets, method, monkeypatch):
    steps, tell = [], tiny.Graph.tell
    monkeypatch.setattr(tiny.Graph, "tell", lambda graph, x: steps.append(hasattr(x, "step")) or tell(graph, x))
    sweep = {"data": tickets, "methods": [method], "train": {"lr": 1e-3, "anchor": "kl"}}
    results, done = swept(sweep)
    assert [run.steps for run in trainings(done)] == [16, 32, 64]
    assert sum(steps) == (16 + 20 + 39 if method == "lora" else 16 + 32 + 64)
    assert sorted(piece.page for piece in done if isinstance(piece, Writing)) == [-1, 0, 1]
    (job,) = tiny.jobs(sweep, "anew", "train={steps: 64, schedule: wsd, warmup: 4}", profile=None)
    anew, _ = tiny.swept(sweep, "anew", "train={steps: 64, schedule: wsd, warmup: 4}", profile=None)
    pilot = Checkpoint.open(results.rows[1].checkpoint)
    assert anew.rows[1].point == results.rows[1].point
    assert tiny.distance(tiny.weights(job.checkpoint()), tiny.weights(pilot)) == 0
    shutil.rmtree(pilot.source.location)
    assert [run.steps for run in trainings(swept(sweep)[1])] == [64]


def test_auto_in_a_search_with_seeds_and_a_target_of_its_own(base, tmp_path):
    described = tiny.sweep(base, tmp_path, lessons=SMALL["lessons"], train={"lr": "auto", "steps": 4, "batch_size": 4})
    results, done = tiny.swept(described | {"seed": [0, 1]}, tmp_path / "store")
    assert {row.seeds for row in results.pooled[1:]} == {2}
    job = next(piece.job for piece in done if isinstance(piece, Training))
    assert [len(job.store.read_table(name)) for name in (job.examples, job.validation)] == [13, 3]
    search = {"search": "optuna", "trials": 2, "methods": [{"name": "lora", "rank": {"low": 1, "high": 64}}]}
    results, _ = tiny.swept(described | search, tmp_path / "store")
    assert len(results.arena.trials) == 2 and all(row.status == "ok" for row in results.rows)
    assert not tiny.swept(described | search, tmp_path / "store")[1]


@pytest.mark.parametrize(
    ("sweep", "lr", "steps"),
    [
        ({"data": "x.csv", "methods": ["oft"]}, "auto", "auto"),
        ({"data": "x.csv", "methods": ["oft"], "train": {"epochs": 2}}, "auto", None),
        ({"data": "x.csv", "methods": ["oft"], "protocol": "release"}, 2e-4, None),
        ({"data": "x.csv", "algorithm": "grpo", "train": {"lr": "auto", "steps": "auto"}}, 1e-5, 200),
        ("table2_sft", 2e-4, None),
    ],
)
def test_auto_is_the_default_for_a_users_data_alone(sweep, lr, steps):
    train = grid.candidates(load_config(sweep, "paper").sweep)[-1].train
    assert (train.lr, train.steps) == (lr, steps)


def test_alphas_are_added_only_where_the_whole_update_forgets(base, tmp_path):
    described = tiny.sweep(base, tmp_path, variants=[{"name": "interpolate", "alpha": "auto"}])
    alphas = {}
    for reply in ("7.", "\u4e2d\u6587"):
        rows = [{"prompt": f"name {n}", "response": reply} for n in range(32)]
        described["general"] = [{"path": tiny.write_rows(tmp_path / "kept.jsonl", rows), "grader": "likelihood"}]
        alphas[reply] = [row.alpha for row in tiny.swept(described, tmp_path / "store", "train.steps=30")[0].rows]
    assert alphas["7."] == [0, 1] and alphas["\u4e2d\u6587"][:3] == [0, 1, 0.5]


@pytest.fixture
def clock(monkeypatch):
    """The machine is half as fast as its rates say, on a clock that only work moves."""
    clock, attempt, rates = SimpleNamespace(now=1.0), LocalRunner._attempt, Rates(2e7, 2e7)

    def timed(runner, batch, graph):
        clock.now += 2 * sum(rates.seconds(piece.cost) for piece in batch)
        attempt(runner, batch, graph)

    monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(LocalRunner, "_attempt", timed)
    monkeypatch.setattr(tiny, "Rates", lambda: rates)
    return clock


def test_the_budget_allows_for_a_trial_whose_schedule_is_not_the_pilots(tickets, clock):
    _, done = swept(tickets, "budget=18m", "train.schedule=cosine")
    assert clock.now + budget.OUTSIDE_SECONDS <= 18 * 60
    assert {x.schedule for x in trainings(done)} == {"wsd", "cosine"}


def test_the_budget_holds_at_this_machines_pace_and_a_larger_one_goes_on(tickets, clock):
    with pytest.raises(InputError, match=r"takes about \d+ min on this machine"):
        swept(tickets, "budget=50s")
    short, done = swept(tickets, "budget=9m")
    assert 6 * 60 < clock.now + budget.OUTSIDE_SECONDS <= 9 * 60 and not swept(tickets, "budget=9m")[1]
    longer, later = swept(tickets, "budget=30m")
    assert clock.now <= 30 * 60 and longer.rows[1].step > short.rows[1].step
    assert not {piece.name for piece in done} & {piece.name for piece in later}


def test_the_plan_prices_the_pilots_and_is_cut_to_a_budget(tickets, base):
    sweep = load_config(tickets).sweep
    Rates(2e7, 1e7).save(Store("arena-results"), sweep, "float32")
    whole, cut = (plan(tickets, overrides={"eval.limit": None} | more) for more in ({}, {"budget": "6m"}))
    assert [trial["steps"] for trial in whole["trials"]] == [64, 16] and whole["totals"]["gpu_hours"] > 6 / 60
    assert cut["totals"]["gpu_hours"] < 6 / 60 and cut["trials"][0]["steps"] < 64
    more = {"eval.limit": None, "budget": "6m", "general": ["facts", "puzzles", "instructions"]}
    assert any("is cut to 16 questions" in choice for choice in plan(tickets, overrides=more)["choices"])


def test_no_limit_cuts_the_everyday_prompts(tickets):
    inputs = tiny.inputs({"data": tickets, "general": ["facts", {"name": "puzzles", "limit": 6}]}, profile=None)
    for found, sizes in ((inputs, [28, 8, 6, 64]), (inputs.with_first_questions(4), [28, 4, 6, 64])):
        assert [len(x.questions) for group in found.benchmarks["custom"].values() for x in group] == sizes


def columns_of(rows, *overrides):
    pd.DataFrame(rows).to_csv("file.csv", index=False)
    finder = Finder(load_config("file.csv", overrides=overrides))
    (target,) = finder.benchmarks("custom")["target"]
    return finder.task(finder.sweep.data).settings.columns, target.grader.name


def story(number):
    return f"{word(number)} has {word(-number)} apples"


@pytest.mark.parametrize(
    ("row", "columns", "grader"),
    [
        (
            lambda n: {"ref": f"T-{n}", "day": f"2024-01-{n % 28 + 1:02}", "team": "xy"[n % 2], "body": story(n)},
            {"prompt": "body", "answer": "team"},
            "label",
        ),
        (lambda n: {"row": n, "story": story(n), "total": n * 7 % 61}, {"prompt": "story", "answer": "total"}, "math"),
        (
            lambda n: {"story": story(n), "sum": f"{n}+1={n + 1}", "source": "web"},
            {"prompt": "story", "answer": "sum"},
            "exact",
        ),
        (lambda n: {"text": story(n), "fields": json.dumps({"number of apples": n})}, {"answer": "fields"}, "fields"),
        (lambda n: {"mail": story(n), "label": "xy"[n % 2]}, {"prompt": "mail"}, "label"),
    ],
)
def test_columns_are_known_by_what_they_hold(tickets, row, columns, grader):
    assert columns_of([row(number) for number in range(60)]) == (columns, grader)


@pytest.mark.parametrize(
    "row",
    [
        lambda n: {"english": story(n), "in french": f"{word(n)} a des pommes {word(-n)}"},
        lambda n: {"body": story(n), "team": "xy"[n % 2], "priority": ["low", "high", "none"][n % 3]},
    ],
)
def test_an_ambiguous_file_gives_the_flags_that_settle_it(tickets, row):
    rows = [row(number) for number in range(60)]
    with pytest.raises(InputError, match="more than one way") as refusal:
        columns_of(rows)
    readings = [columns_of(rows, *shlex.split(line)[1::2])[0] for line in str(refusal.value).splitlines()[1:]]
    assert len(readings) == 2 and readings[0] != readings[1]
