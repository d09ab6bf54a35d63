"""A race and `compare` on a plan's stored results, in this process."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch

import tiny
from arena_ray import InputError, compare, export
from arena_ray.lab.lab import Lab
from arena_ray.lab.program import race
from arena_ray.lab.rounds import decisions, work_for
from arena_ray.lab.schedule import Deadline
from arena_ray.planning.plan import Plan
from arena_ray.report.recommendation import recommend
from arena_ray.runners.local import LocalRunner
from arena_ray.scoring.results import as_tables, collect
from arena_ray.store.files import Store
from arena_ray.work.generate import Generation


@pytest.fixture(scope="module")
def raced(base, tmp_path_factory):
    """The update teaches a label, and makes the model lose one of two general benchmarks."""
    folder = tmp_path_factory.mktemp("race")
    rows = [{"text": f"{'xy'[n % 2]}{n}{'xy'[n % 2]}", "label": "78"[n % 2]} for n in range(400)]
    general = [{"prompt": f"name {n}"} for n in range(128)]
    described = tiny.sweep(
        base,
        folder,
        data={"path": tiny.write_rows(folder / "labels.jsonl", rows), "holdout": 128},
        target=None,
        general=[
            {
                "path": tiny.write_rows(folder / "names.jsonl", general),
                "grader": "own_graders:no_label",
                "name": "letters",
            },
            {"name": "facts", "limit": 9},
        ],
        variants=[{"name": "interpolate", "alpha": [0.01, 0.02, 0.03, 0.9, 1.0]}],
        train={"lr": 1e-2, "steps": 40, "batch_size": 8},
        eval={
            "max_tokens": 3,
            "probe_prompts": 4,
            "probe_tokens": 4,
            "shard_size": 16,
            "race": True,
            "task_only": True,
        },
    )
    results, done = tiny.swept(described, folder / "store")
    return described, folder / "store", results, done


def test_a_race_stops_hopeless_points_and_agrees_with_the_full_grid_on_the_same_shards(raced, tmp_path):
    described, storage, results, done = raced
    first, *_, whole = results.rows[1:]
    assert first.status == "ok" and first.partial and not first.contender and first.questions < whole.questions
    (recommended,) = [row for row in results.rows if row.recommended]
    assert recommended.contender and recommended.chosen and not recommended.partial and recommended.alpha >= 0.9
    assert not tiny.swept(described, storage)[1]
    full, all_done = tiny.swept(described, tmp_path, "eval.race=false")
    names = [{piece.name for piece in work if isinstance(piece, Generation)} for work in (done, all_done)]
    assert names[0] < names[1] and len(names[0]) < 0.8 * len(names[1])
    assert [row.point for row in full.rows if row.recommended] == [recommended.point]
    again, more = tiny.swept(described, tmp_path)  # what else the store holds changes nothing
    assert not more and again.decision.outcome.asked == results.decision.outcome.asked


def test_an_unfinished_race_recommends_nothing(raced, tmp_path):
    store, plan = tiny.prepared(raced[0], tmp_path)
    (decision,) = decisions(store, plan, {}).values()
    first_round = {(plan.arenas[0].key, point): rung for point, rung in decision.asked.items()}
    tiny.run(store, work_for(plan, first_round))
    (results,) = collect(store, plan)
    assert not any(row.recommended for row in results.rows) and "pending" in {row.status for row in results.rows}
    assert "not finished" in recommend(store, plan, results).text


def test_the_answer_quotes_the_other_half_once_and_names_the_benchmark_that_fell(raced):
    _, storage, results, _ = raced
    found = recommend(store := Store(str(storage)), Plan.load(store, "tiny"), results)
    point = found.point
    assert found.text.count("no part in choosing it") == 1 and f"it scores {point.target.rest:.1f}" in found.text
    assert f"it scores {point.general.rest:.1f}" in found.certainty[1]
    rows = {x["benchmark"]: x for x in as_tables([results])["benchmarks"].to_pylist() if x["point"] == point.point}
    assert rows["letters"]["delta_hi"] < 0 and re.search(r"letters.*after \(clearly worse\)", found.text)
    assert shlex.split(found.command)[2] == "tiny"


def test_a_limit_on_one_benchmark_changes_the_recommendation(raced, tmp_path):
    results, _ = tiny.swept(raced[0], tmp_path, "general.0.max_drop=40")
    assert results.decision.best[1].alpha < 0.9 and set(results.decision.outcome.barred.values()) == {"over_limit"}


def test_the_finer_measures_are_those_of_stock_transformers(raced, base, tmp_path):
    described, _, results, _ = raced
    row = next(row for row in results.rows if row.recommended)
    model, stock = tiny.stock(export(row.checkpoint, tmp_path / "out", alpha=row.alpha)), tiny.stock(base)
    tokenizer, chances = tiny.PreTrainedTokenizerFast.from_pretrained(base), []
    for question in tiny.inputs(described).benchmarks["custom"]["target"][0].questions:
        chat = [question.messages[0].fields(), {"role": "assistant", "content": question.gold["answer"]}]
        chances.append(tiny.stock_logprobs(model, tokenizer.apply_chat_template(chat).input_ids)[-2:].sum().exp())
    found = next(x.probability for x in results.benchmarks if x.point == row.point)
    assert found.lo < found.value == pytest.approx(100 * float(torch.stack(chances).mean()), abs=1e-3)
    kept = []
    for chat in tiny.plan(described, tmp_path).arenas[0].probes.prompts["general"]:
        prompt = tokenizer.apply_chat_template(
            [chat[0].fields()], add_generation_prompt=True, return_tensors="pt"
        ).input_ids
        text = stock.generate(prompt, max_new_tokens=4)
        kept += (model(text).logits[0, prompt.shape[1] - 1 : -1].argmax(1) == text[0, prompt.shape[1] :]).tolist()
    drift = row.general_drift
    assert (
        drift.kept_general == pytest.approx(100 * sum(kept) / len(kept)) and drift.kept_general < drift.kept_general_hi
    )
    assert drift.kl_general_lo < row.general_probe.kl < drift.kl_general_hi


def test_compare_pairs_two_points_on_what_both_answered(raced, cli):
    _, storage, results, _ = raced
    found = compare("tiny:lora alpha=1.0", "tiny:alpha=0.01", storage=storage)
    target, labels, probability, *others = found.differences.to_pylist()
    assert target["lo"] > 0 and target["questions"] < 128 and probability["measure"] == "probability"
    assert {row["measure"] for row in others} == {"score", "KL on general prompts", "next tokens kept"}
    flips = [row for row in found.flipped.to_pylist() if row["benchmark"] == labels["benchmark"]]
    assert 100 * sum(1 if row["winner"] == "a" else -1 for row in flips) / labels["questions"] == pytest.approx(
        labels["difference"]
    )
    assert all(row["reply_a"] == row["gold"] and row["question"][0] in "xy" for row in flips if row["winner"] == "a")
    best = next(row for row in results.rows if row.recommended)
    for reference in ("tiny", "tiny:lora"):
        row = json.loads(cli("compare", reference, "tiny:base", "--json", "--storage", storage)[1])["differences"][0]
        assert (row["difference"], row["lo"]) == pytest.approx(
            (best.target.rest_delta.value, best.target.rest_delta.lo)
        )
    status, said = cli("compare", best.point, "tiny:base", "--storage", storage)
    assert status == 0 and "questions that only A gets right" in said and f"{best.target.delta.value:+.1f}" in said
    with pytest.raises(InputError, match="names no scored points; name one, such as: base; lora"):
        compare("tiny:oft", "tiny", storage=storage)


def test_compare_finds_the_shared_questions_of_two_sweeps(raced):
    described, storage, _, _ = raced
    lines = Path(described["general"][0]["path"]).read_text().splitlines(keepends=True)
    (part := storage.with_name("part.jsonl")).write_text("".join(lines[:40]))
    tiny.swept(
        described | {"name": "other", "general": [{"path": str(part), "grader": "own_graders:no_label"}]},
        storage,
        "eval.race=false",
    )
    found = compare("other:alpha=1", "tiny:base", storage=storage)
    assert [(x["benchmark"], x["questions"]) for x in found.differences.to_pylist() if x["role"] == "general"] == [
        (None, 40),
        ("part", 40),
    ]
    assert found.notes == ["Not shared, and so left out: facts."]


def test_a_race_goes_on_with_the_seeds_and_points_that_did_not_fail(raced, tmp_path):
    """The first seed answers its first shard, and then no more."""
    store, inputs = Store(str(tmp_path)), tiny.inputs(raced[0], "seed=[0, 1]", "variants.0.alpha=[0, 0.01, 0.02, 1]")
    with LocalRunner(store) as runner:
        lab = Lab(inputs, store, Deadline(), lambda plan, graph, costs: runner.run(graph), print)
        lab.enter(inputs.cells)
        lab.score(next(lab.rounds()))
        first, second = lab.plan.trials
        lab.outcomes |= {x.name: "the engine failed" for x in first.work if not x.is_done(store)}
        race(lab)
    plan = lab.plan.with_errors(lab.outcomes)
    (results,) = collect(store, plan)
    found = recommend(store, plan, results).point
    assert (found.seed, found.alpha) == (1, 1) and results.failures() == [
        (f"{first.label} seed=0", "the engine failed")
    ]
    assert [row.trial for row in results.rows if row.recommended] == [second.key]


def test_points_with_the_same_weights_enter_once_and_alpha_0_is_not_a_dropped_trials_best(raced, tmp_path):
    methods = "methods=[{name: oft, block_size: 8, train: {lr: 2e-3, steps: 4}}, {name: oft, block_size: 8}]"
    variants = "variants=[{name: interpolate, alpha: [0, 1], path: [generator, strength, dense]}]"
    results, _ = tiny.swept(raced[0], tmp_path, methods, variants)
    outcome = results.decision.outcome
    assert len(results.decision.entrants) == 2 and outcome.recommended is not None
    for trial in results.arena.trials:
        own = [row for row in results.rows if row.trial == trial.key]
        (chosen,) = [row for row in own if row.chosen]
        assert chosen.alpha == 1 or own[-1].target.select_delta + own[-1].general.select_delta <= 0
