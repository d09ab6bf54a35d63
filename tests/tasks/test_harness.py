"""Tasks of lm-evaluation-harness on our engines, against the harness itself on the exported model."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tiny
from arena_ray import InputError, export
from arena_ray.work.grade import Grading
from benchmarks.harness_tasks import mmlu, task_file, validation_set

ROWS = 12


def entries(real_data, folder):
    data = real_data / "harness"
    questions = [{"question": f"say {n}", "answer": f"#### {n}"} for n in range(ROWS)]
    pq.write_table(pa.Table.from_pylist(questions), folder / "sums.parquet")
    decoding = {"until": ["\n", "ee"], "do_sample": False, "max_gen_toks": 16}
    options = {"generation_kwargs": decoding, "fewshot_split": None, "num_fewshot": None}
    sums = task_file(folder, "sums", "gsm8k/gsm8k.yaml", {"test": folder / "sums.parquet"}, ROWS, **options)
    lambada = {"test": data / "lambada_openai/test_every4th.parquet"}
    return [
        {"harness": validation_set(data, folder, "arc_easy", ROWS), "metric": "acc_norm"},
        {"harness": validation_set(data, folder, "piqa", ROWS), "shots": 2},
        {"harness": validation_set(data, folder, "winogrande", ROWS)},
        {"harness": mmlu(data, folder, ROWS), "shots": 5, "name": "five_shot"},
        {"harness": task_file(folder, "lambada", "lambada/lambada_openai.yaml", lambada, ROWS)},
        {"harness": sums, "metric": "exact_match,flexible-extract"},
    ]


def by_the_harness(model, entry, folder):
    """By task and row: the verdict and the model's answers."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=folder, include_defaults=False)
    found = simple_evaluate(
        model,
        tasks=[f"local_{Path(entry['harness']).stem}"],
        num_fewshot=entry.get("shots"),
        task_manager=manager,
        bootstrap_iters=0,
    )
    metric, _, filter_name = entry.get("metric", "acc").partition(",")
    samples = [
        (task, x) for task, own in found["samples"].items() for x in own if x["filter"] == (filter_name or "none")
    ]
    return {
        (task, json.dumps(x["doc"], sort_keys=True)): (x[metric], [y[0] for y in x["resps"]]) for task, x in samples
    }


def check_against_the_harness(results, store, plan, described, folder):
    """Returns how many verdicts were compared."""
    from lm_eval.models.huggingface import HFLM

    row, count = results.rows[-1], 0
    model = HFLM(
        str(export(row.checkpoint, folder / "out", alpha=row.alpha, dtype="float32")), dtype="float32", device="cpu"
    )
    for entry, benchmark in zip(described["general"], results.arena.of_role("general"), strict=True):
        theirs, ours = by_the_harness(model, entry, folder), {}
        for grading in (x for x in tiny.pieces(plan.trials[0], Grading) if x.shard.key in benchmark.shards):
            for verdict in store.read_table(grading.name).to_pylist():
                gold = json.loads(verdict["gold"])
                ours[gold["task"], json.dumps(gold["doc"], sort_keys=True)] = verdict
        assert ours.keys() == theirs.keys()
        for key, (score, answers) in theirs.items():
            assert (ours[key]["score"], ours[key]["error"]) == (score, None), key
            if isinstance(answers[0], str):
                assert ours[key]["response"] == answers[0]
            else:
                assert json.loads(ours[key]["response"]) == [
                    [pytest.approx(x, abs=2e-3), greedy] for x, greedy in answers
                ]
        table = next(x for x in results.benchmarks if (x.point, x.benchmark) == (row.point, benchmark.name))
        assert table.score == pytest.approx(100 * sum(score for score, _ in theirs.values()) / len(theirs))
        assert benchmark.name == "sums" or table.probability.lo <= table.probability.value <= table.probability.hi
        count += len(theirs)
    return count


def test_our_verdicts_are_the_harnesss_own_question_by_question(real_data, tmp_path):
    base = tiny.save_model(tmp_path / "base", max_position_embeddings=4096)
    changes = {"general": entries(real_data, tmp_path), "variants": [{"name": "interpolate", "alpha": 0.5}]}
    described = tiny.sweep(base, tmp_path, **changes) | {"eval": {"probe_prompts": 2, "probe_tokens": 2}}
    results, _ = tiny.swept(described, tmp_path / "store")
    assert [x.name for x in results.arena.of_role("general")] == [
        "arc_easy",
        "piqa",
        "winogrande",
        "five_shot",
        "lambada",
        "sums",
    ]
    store, plan = tiny.prepared(described, tmp_path / "store")
    assert check_against_the_harness(results, store, plan, described, tmp_path) == 8 * ROWS


def test_shots_rename_the_replies_and_a_metric_only_the_verdicts(real_data, base, tmp_path):
    entry = entries(real_data, tmp_path)[1]

    def names(**changes):
        (arena,) = tiny.plan(tiny.sweep(base, tmp_path, general=[entry | changes]), tmp_path).arenas
        grading = tiny.pieces(arena, Grading)[-1]
        return grading.needs[0].name, grading.name

    first, other_metric, other_shots = names(), names(metric="acc_norm"), names(shots=1)
    assert first == names(name="mine") and first[0] == other_metric[0] != other_shots[0] and first[1] != other_metric[1]
    for changes, message in (
        ({"metric": "f1"}, "it has acc, acc_norm"),
        ({"grader": "nq"}, "cannot be set with `harness`"),
    ):
        with pytest.raises(InputError, match=message):
            names(**changes)


def test_a_tasks_own_python_reaches_the_grading_process(base, tmp_path):
    (tmp_path / "rules.py").write_text("def judge(doc, results):\n    return {'short': len(doc['q']) < 2}\n")
    files = {
        "data_files": {
            "test": tiny.write_rows(tmp_path / "rows.jsonl", [{"q": "a"}, {"q": "bb"}, {"q": "c"}, {"q": "d"}])
        }
    }
    (tmp_path / "own.yaml").write_text(
        f"task: own\ndataset_path: json\ndataset_kwargs: {files}\ntest_split: test\ndoc_to_text: q\ndoc_to_target: q\n"
        "generation_kwargs: {until: ['.'], max_gen_toks: 2}\nprocess_results: !function rules.judge\n"
        "metric_list: [{metric: short, aggregation: mean, higher_is_better: true}]"
    )
    results, _ = tiny.swept(
        tiny.sweep(base, tmp_path, general=[{"harness": str(tmp_path / "own.yaml")}]), tmp_path / "s"
    )
    assert [row.general.value for row in results.rows] == pytest.approx([75] * 3)


def test_a_misspelt_task_is_refused_with_the_nearest(base, tmp_path):
    with pytest.raises(InputError, match="did you mean 'arc_easy'"):
        tiny.inputs(tiny.sweep(base, tmp_path, general=[{"harness": "arc_eazy"}]))


def test_every_part_of_a_group_holds_each_tasks_share_and_a_metric_past_1_is_refused(base, tmp_path):
    (tmp_path / "scales.py").write_text("def judge(doc, results):\n    return {'share': 1, 'percent': 100}\n")
    for name, size in (("few", 8), ("many", 80)):
        files = {
            "data_files": {
                "test": tiny.write_rows(tmp_path / f"{name}.jsonl", [{"q": f"{name} {n}"} for n in range(size)])
            }
        }
        (tmp_path / f"{name}.yaml").write_text(
            f"task: {name}\ndataset_path: json\ndataset_kwargs: {files}\ntest_split: test\ndoc_to_text: "
            "q\ndoc_to_target: q\n"
            "process_results: !function scales.judge\nmetric_list: "
            "[{metric: share, aggregation: mean, higher_is_better: true},"
            " {metric: percent, aggregation: mean, higher_is_better: true}]"
        )
    (tmp_path / "both.yaml").write_text(
        "group: both\ntask: [few, many]\naggregate_metric_list: [{metric: share, weight_by_size: false}]"
    )
    entry = {"harness": str(tmp_path / "both.yaml"), "limit": 88}
    (found,) = tiny.inputs(tiny.sweep(base, tmp_path, general=[entry])).benchmarks["custom"]["general"]
    for start in range(0, 88, 22):
        part = list(zip(found.questions, found.weights, strict=True))[start : start + 22]
        assert [sum(weight for x, weight in part if x.stratum == name) for name in ("few", "many")] == pytest.approx(
            [0.25] * 2
        )
    with pytest.raises(InputError, match="percent = 100"):
        tiny.inputs(tiny.sweep(base, tmp_path, general=[entry | {"metric": "percent"}]))
