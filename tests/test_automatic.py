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

import pages
import tiny
from arena_ray import InputError, load_results, plan, run_sweep
from arena_ray.config import grid
from arena_ray.config.loading import SHIPPED, load_config
from arena_ray.config.parsing import parse
from arena_ray.engines.transformers_engine import TransformersEngine
from arena_ray.events import Stepped
from arena_ray.lab import budget, lab
from arena_ray.planning.finder import Finder
from arena_ray.store.files import Store
from arena_ray.work.cost import Rates
from arena_ray.work.graph import Graph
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
RATES = Rates(5e7, 5e7)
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
    return [piece.trained.settings for piece in done if isinstance(piece, Training)]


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
    answer = said.rpartition("\n\n")[2].splitlines()
    assert answer[0].startswith("Recommended: lora") and answer[-1].endswith(" to router") and len(answer) < 9
    assert answer[1].endswith("% after (clearly better)") and "With no fine-tune, a linear classifier" in said
    assert "Pilot runs" in pages.read_at_both_widths("arena-results/sweeps/tickets/report.html", "automatic")
    (pilots,) = Path("arena-results/mlflow").rglob("pilots.json")
    assert len(json.loads(pilots.read_text())["data"]) == len(load_results("tickets", table="pilots"))
    rows = load_results("tickets").to_pylist()
    assert {row["anchor"] for row in rows[1:]} == {"kl"} and max(row["target"] for row in rows) > 90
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


def test_the_steps_double_and_the_last_pilot_is_the_trial(tickets):
    sweep = {"data": tickets, "train": {"lr": 1e-3}}
    results, done = swept(sweep)
    assert [run.steps for run in trainings(done)] == [16, 32, 64]
    assert sorted(piece.page for piece in done if isinstance(piece, Writing)) == [-1, 0, 1]
    assert not swept(sweep, "train={steps: 64, schedule: wsd, warmup: 4}")[1]
    shutil.rmtree(results.rows[1].checkpoint)
    assert [run.steps for run in trainings(swept(sweep)[1])] == [64]


def test_auto_in_a_search_with_seeds_and_a_target_of_its_own(base, tmp_path):
    described = tiny.sweep(base, tmp_path, lessons=SMALL["lessons"], train={"lr": "auto", "steps": 4, "batch_size": 4})
    results, done = tiny.swept(described | {"seed": [0, 1]}, tmp_path / "store")
    assert {row.seeds for row in results.pooled[1:]} == {2}
    run = next(piece.trained for piece in done if isinstance(piece, Training))
    assert (run.objective[0].count, run.held_out.count) == (13, 3)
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
        ({"data": "x.csv", "algorithm": "grpo"}, "auto", "auto"),
        ("table2_grpo", 1e-5, 200),
        ("table2_sft", 2e-4, None),
    ],
)
def test_auto_is_the_default_for_a_users_data_alone(sweep, lr, steps):
    train = grid.cells(load_config(sweep, "paper").sweep)[-1].train
    assert (train.lr, train.steps) == (lr, steps)


@pytest.mark.parametrize(
    "named",
    [
        {"methods": ["oft"]},
        {"variants": ["interpolate"]},
        {"train": {"lr": 1e-3}},
        {"eval": {"race": False}},
        {"checkpoints": ["elsewhere"], "methods": ["lora"]},
    ],
)
def test_naming_a_setting_changes_that_setting_alone(named):
    def flat(settings, prefix=""):
        for key, value in settings.items():
            yield from flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, str(value))]

    alone, beside = (dict(flat(load_config({"data": "x.csv"} | x).sweep.content())) for x in ({}, named))
    changed = {
        key.replace("sft.", "train.").replace("grpo.", "train.") for key in beside if alone.get(key) != beside[key]
    }
    assert changed == dict(flat(named)).keys() and beside["sft.anchor"] == "kl"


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
    """A clock that moves with the steps and the replies that are really computed, and knows nothing of their cost."""
    clock = SimpleNamespace(now=1.0, seconds_a_step=1.0, stops_at=None)
    tell, generate = Graph.tell, TransformersEngine.generate

    def timed_tell(graph, event):
        clock.now += clock.seconds_a_step if isinstance(event, Stepped) else 0
        if clock.stops_at and clock.now > clock.stops_at:
            raise KeyboardInterrupt
        tell(graph, event)

    def timed_generate(engine, requests):
        clock.now += 0.1 * len(requests)
        return generate(engine, requests)

    for module in (budget, lab):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(Graph, "tell", timed_tell)
    monkeypatch.setattr(TransformersEngine, "generate", timed_generate)
    monkeypatch.setattr(tiny, "RATES", RATES)
    return clock


def test_a_budget_holds_on_a_slower_machine_than_was_planned_for(tickets, clock):
    with pytest.raises(InputError, match=r"takes about \d+ min on this machine"):
        swept(tickets, "budget=50s")
    on_time, _ = tiny.swept(tickets, "on time", "budget=20m", profile=None)
    assert clock.now + budget.OUTSIDE_SECONDS <= 20 * 60
    clock.now, clock.seconds_a_step = 1.0, 9.0
    slow, _ = swept(tickets, "budget=20m")
    assert clock.now + budget.OUTSIDE_SECONDS <= 20 * 60 and slow.rows[1].step < on_time.rows[1].step
    assert not swept(tickets, "budget=20m")[1]
    assert plan(tickets, overrides={"budget": "2h"})["trials"][0]["steps"] > slow.rows[1].step


def test_a_budgeted_sweep_that_is_stopped_again_and_again_keeps_its_choices_and_its_time(tickets, clock, monkeypatch):
    unbroken, _ = tiny.swept(tickets, "unbroken", "budget=5m", profile=None)
    for seconds in (30, 50, 70):
        clock.stops_at = clock.now + seconds
        with pytest.raises(KeyboardInterrupt):
            swept(tickets, "budget=5m")
        clock.now += 3600
        monkeypatch.setattr(tiny, "RATES", Rates(1e6, 1e6))  # the machine is busy as it starts again
    clock.stops_at = None
    resumed, _ = swept(tickets, "budget=5m")
    assert resumed.arena.pilots[:5] == unbroken.arena.pilots[:5] and "still falling" in resumed.arena.shortfall
    assert resumed.rows[1].step == pytest.approx(unbroken.rows[1].step, rel=0.25)
    assert not swept(tickets, "budget=5m")[1]


def test_a_tight_budget_goes_to_steps_and_says_what_more_would_buy(tickets, clock):
    results, done = swept(tickets, "budget=200s", "unanchored_run=true", "eval.limit=null")
    (trial,) = results.arena.trials
    assert len({pilot.rate for pilot in results.arena.pilots}) == 1 and trial.params["steps"] > 16
    assert sum(isinstance(piece, Training) for piece in done) == len(results.arena.pilots)
    assert "Time ran out" in results.arena.shortfall and "min longer would buy twice" in results.arena.shortfall


def test_the_plan_prices_the_pilots_and_is_cut_to_a_budget(tickets, base):
    RATES.save(Store("arena-results"), load_config(tickets), "float32")
    whole, cut = (plan(tickets, overrides={"eval.limit": None} | more) for more in ({}, {"budget": "3m"}))
    assert [trial["steps"] for trial in whole["trials"]] == [64] and whole["totals"]["gpu_hours"] > 3 / 60
    assert cut["totals"]["gpu_hours"] < 3 / 60 and cut["trials"][0]["steps"] < 64
    more = {"eval.limit": None, "budget": "3m", "general": ["facts", "puzzles", "instructions"]}
    planned = plan(tickets, overrides=more)
    limit = int(re.search(r"is cut to (16|32) questions", " ".join(planned["choices"]))[1])
    assert [x["questions"] for x in planned["resolution"] if x["role"] == "general"] == [3 * limit]


def test_the_plan_and_the_sweep_agree_on_a_budgeted_search(tickets, monkeypatch):
    RATES.save(Store("arena-results"), load_config(tickets), "float32")
    train = {"lr": {"low": 1e-4, "high": 1e-2}, "steps": 4, "anchor": "none"}
    search = {"data": tickets, "search": "optuna", "trials": 200, "train": train, "variants": ["interpolate"]}
    monkeypatch.setattr(tiny, "RATES", RATES)
    planned = plan(search | {"budget": "100s"})["trials"]
    assert 1 < len(planned) == len(swept(search, "budget=100s")[0].arena.trials) < 20
    for refuse in (plan, swept):
        with pytest.raises(InputError, match="past its budget"):
            refuse(search | {"budget": "46s", "seed": 1})


def test_no_limit_cuts_the_everyday_prompts(tickets):
    inputs = tiny.inputs({"data": tickets, "general": ["facts", {"name": "puzzles", "limit": 6}]}, profile=None)
    for found, sizes in ((inputs, [28, 8, 6, 64, 20]), (inputs.with_first_questions(4), [16, 4, 6, 64, 20])):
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
