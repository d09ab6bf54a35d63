"""What a whole sweep recommends, and which of a demo's settings reach a user's task."""

import json
import shlex
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import tiny
from arena_ray import InputError, load_results
from arena_ray.report.anchors import anchor_costs
from arena_ray.report.recommendation import recommend
from arena_ray.report.standing import standing
from arena_ray.report.writing import write_report
from arena_ray.scoring.results import collect
from arena_ray.store.files import Store
from arena_ray.work.grade import Grading


def asked(count, verb="say", **cells):
    return [{"prompt": f"{verb} {n}", **cells} for n in range(count)]


@pytest.fixture
def described(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = tiny.sweep(base, tmp_path)
    tiny.write_rows("sevens.jsonl", asked(40, answer=7))
    return found | {
        "general": [{"path": tiny.write_rows("names.jsonl", asked(40, "name")), "grader": "own_graders:rambles"}]
    }


def with_scores(described, scores, *settings):
    """The results and the recommendation after a sweep whose verdicts are replaced.

    `scores(seed, alpha, benchmark)` is added to the base's scores.
    """
    store, plan = tiny.prepared(described, "store", *settings)
    tiny.run(store, plan.work)
    (arena,) = plan.arenas
    names = {shard: benchmark.name for benchmark in arena.benchmarks for shard in benchmark.shards}
    of_base = {x.shard.key: store.read_table(x.name)["score"].to_numpy() for x in tiny.pieces(arena, Grading)}
    for trial in arena.trials:
        alphas = {point.key: point.alpha for point in trial.points}
        for grading in tiny.pieces(trial, Grading):
            change = scores(trial.seed, alphas[grading.point], names[grading.shard.key])
            table, values = store.read_table(grading.name), of_base[grading.shard.key] + np.array(change, float)
            table = table.set_column(table.column_names.index("score"), "score", pa.array(values))
            store.write_table(grading.name, table, replace=True, digest=grading.model.digest(store))
    (results,) = collect(store, plan)
    return results, recommend(store, plan, results)


def test_a_point_that_broke_is_named_with_its_replies_and_the_command_that_does_better_runs(described, cli):
    Path("tiny.yaml").write_text(json.dumps(described | {"variants": [{"name": "interpolate", "alpha": [0.01, 1]}]}))
    status, said = cli("sweep", "tiny.yaml", "--set=lessons={count: 4, prompt_tokens: 3, reply_tokens: 3}")
    assert status == 0 and "alpha=1 gains most, but is task-only: names falls from" in said and "Keep the base" in said
    assert said.count("\n    -> 7") == 3 and "export it" not in said
    assert [(x["task_only"], x["recommended"]) for x in load_results("tiny").to_pylist()[1:]] == [
        (False, False),
        (True, False),
    ]
    _, *better = shlex.split(said.partition("To forget less, try: ")[2].splitlines()[0])
    assert cli(*better)[0] == 0 and "kl" in load_results("tiny")["anchor"].to_pylist()
    status, said = cli("sweep", "tiny.yaml", "--set=eval.task_only=true")
    assert status == 0 and "Recommended: lora" in said and "It is task-only" in said and "export it" in said


def test_with_several_seeds_the_checkpoint_that_is_quoted_is_the_one_that_is_exported(described):
    def scores(seed, alpha, benchmark):
        return np.arange(40) % 4 <= seed if benchmark == "sevens" else 0

    results, found = with_scores(described, scores, "seed=[0, 2, 1]", "variants=interpolate")
    (row,) = [row for row in results.rows if row.recommended]
    assert row.seed == 2 and "seed 2" in found.headline and found.exported == row
    assert "it scores 75.0 and the base 0.0" in found.text and "sevens: 0% before, 75% after" in found.text


@pytest.mark.parametrize("nats", [(0.3, -0.05), (0.005, 0.01)])
def test_a_likelihood_is_a_tokens_probability_whatever_the_other_points_gain(described, nats):
    """The noise hides a gain of 0.01."""
    described["target"] = [{"path": tiny.write_rows("chats.jsonl", asked(40, response="7.")), "grader": "likelihood"}]

    def scores(seed, alpha, benchmark):
        return nats[alpha == 1] + np.resize([0.2, -0.2], 40) if benchmark == "chats" else 0

    results, found = with_scores(described, scores)
    base, *tuned = (row.target.value for row in results.rows)
    assert 0 < base < 100 and tuned == pytest.approx(base * np.exp(nats))
    assert [row.target.nats for row in results.rows[1:]] == pytest.approx(nats)
    if nats[0] == 0.3:
        assert found.exported.alpha == 0.5 and found.outcomes[0].finding == "clearly better"
    else:
        assert found.headline == "Keep the base."


def test_a_general_benchmark_that_a_constant_passes_is_marked_and_bars_nothing(described):
    described["general"][0]["grader"] = "own_graders:no_label"
    results, found = with_scores(described, lambda seed, alpha, benchmark: 1 if benchmark == "sevens" else -1)
    row = next(row for row in results.benchmarks if row.benchmark == "names")
    assert row.constant == 100 and "constant reply" in row.excluded
    assert found.exported and "The choice leaves out names" in found.caveats[0]


def test_with_no_general_benchmark_the_answer_has_no_general_figure(described):
    described["general"] = [tiny.write_rows("prompts.jsonl", asked(40, "name"))]
    _, found = with_scores(described, lambda seed, alpha, benchmark: benchmark == "sevens")
    assert str(found.outcomes[0]) == "sevens: 0% before, 100% after (clearly better)"
    assert "nan" not in found.text and "general" not in found.text


def test_a_target_whose_replies_are_mostly_cut_off_picks_no_winner(described):
    described["target"][0] |= {"grader": "math", "max_tokens": 1}
    _, found = with_scores(described, lambda seed, alpha, benchmark: (np.arange(40) % 5 < 2) * (benchmark == "sevens"))
    assert found.exported is None and "cut off" in found.headline and "max_tokens" in found.meaning


def test_a_limit_that_the_questions_cannot_resolve_is_refused_before_any_work(described):
    with pytest.raises(InputError, match=r"max_drop 1 is too fine for so few questions \(names has 40\)"):
        tiny.inputs(described, "eval.max_drop=1")
    suite = tiny.inputs(described | {"general": ["facts", "instructions", "puzzles"]}, "eval.max_drop=5")
    assert sum(len(x.questions) for x in suite.benchmarks["custom"]["general"]) > 1000


def test_a_file_alone_is_held_out_and_meets_none_of_the_demos_caps(base, tmp_path):
    rows = [
        {"text": f"ticket {n}", "label": ["billing", "a_label_of_more_than_thirty_two_bytes"][n % 2]}
        for n in range(1000)
    ]
    described = {"model": str(base), "data": tiny.write_rows(tmp_path / "tickets.jsonl", rows), "methods": ["lora"]}
    others = tiny.write_rows(tmp_path / "others.jsonl", [row | {"text": f"other {row['text']}"} for row in rows])
    found = tiny.inputs(described | {"target": None}, f"general=[facts, {others}]")
    (by_role,), (data,), (cell,) = found.benchmarks.values(), found.training_sets.values(), found.cells
    (target,) = by_role["target"]
    assert (target.name, len(target.questions), target.max_tokens) == ("tickets_holdout", 200, 64)
    assert (cell.train.steps, len(data.rows)) == ("auto", 800)
    assert [len(x.questions) for x in by_role["general"]] == [128, 1000]
    demo = tiny.inputs({"model": str(base), "methods": ["lora"]})
    assert demo.cells[0].train.steps == 16 and len(demo.benchmarks["math"]["target"][0].questions) == 48


def test_a_targets_token_limit_leaves_the_shipped_general_benchmarks_theirs(described, real_data):
    described["general"] = [{"name": "ifeval", "limit": 2}, {"name": "bbh", "limit": 2}]
    (by_role,) = tiny.inputs(described, "eval.max_tokens=24", data_dir=real_data).benchmarks.values()
    assert [x.max_tokens for x in (*by_role["target"], *by_role["general"])] == [24, 1024, 512]


def test_a_points_panel_shows_the_replies_of_the_seed_that_its_command_exports(described):
    def scores(seed, alpha, benchmark):
        return benchmark == "sevens" and (alpha == 1 or seed == 1)

    results, _ = with_scores(described, scores, "seed=[0, 1]", "variants.0.alpha=[0.01, 1]")
    page = write_report(Store("store"), tiny.plan(described, "store"), [results])["report.html"].decode()
    (panel,) = [part for part in page.split("<article") if "alpha=0.01</a></h3>" in part]
    (shown,) = [row for row in results.rows if row.alpha == 0.01 and row.point in panel.partition("<code>")[2][:300]]
    assert f"those of seed {shown.seed}, whose target score is {shown.target.value:.1f}" in panel
    assert ("sevens: 40 of 40 questions gained" in panel) == (shown.seed == 1)


@pytest.mark.parametrize(
    ("gain", "loss", "headline", "findings"),
    [
        (0, 0, "Keep the base.", ["no clear change", "no clear change"]),
        (np.arange(40) == 0, 0, "Keep the base.", ["no clear change", "no clear change"]),
        (1, np.arange(40) == 0, "Recommended", ["clearly better", "no clear change"]),
    ],
    ids=["flat", "one more right", "tied winners"],
)
def test_noise_is_never_called_a_change(described, gain, loss, headline, findings):
    results, found = with_scores(described, lambda _, alpha, name: gain if name == "sevens" else -1 * loss)
    assert found.headline.startswith(headline) and [x.finding for x in found.outcomes] == findings
    other = next(row for row in results.pooled[1:] if row is not found.point)
    assert standing(results, other, found.point).endswith("it ties on the task, and ties on general questions.")


def test_the_short_run_with_no_anchor_is_called_that_and_its_steps_are_given(described):
    described |= {
        "unanchored_run": True,
        "variants": ["interpolate"],
        "lessons": {"prompt_tokens": 3, "reply_tokens": 3},
    }
    results, _ = tiny.swept(described, "store", "train.anchor=kl", "train.steps=20", "train.lr=[2e-2, 1e-9]")
    ((anchored, plain, difference),) = anchor_costs(results).rows
    assert "lr=0.02 anchor=kl" in anchored and "anchor=none" in plain and "had 16 steps and the other 20" in difference
