"""Free text and records: the metrics against their libraries, and what is asked of a chat."""

import json

import pytest
import sacrebleu
from markupsafe import escape
from rouge_score.rouge_scorer import RougeScorer
from transformers.data.metrics.squad_metrics import compute_f1

import tiny
from arena_ray import load_results, run_sweep, score
from arena_ray.errors import printable
from arena_ray.tasks.graders import Grader
from arena_ray.tasks.row import Row

RECORD = {"name": "Ada", "age": 36, "tags": ["a", "b"], "vip": True, "home": {"city": "Oslo", "zip": None}}
METRICS = {
    "chrf": lambda reply, answers: sacrebleu.CHRF().sentence_score(reply, answers).score,
    "rouge": lambda reply, answers: (
        100 * max(RougeScorer(["rougeL"]).score(x, reply)["rougeL"].fmeasure for x in answers)
    ),
    "f1": lambda reply, answers: 100 * max(compute_f1(x, reply) for x in answers),
}


@pytest.mark.parametrize("name", METRICS)
def test_a_metric_is_its_librarys_on_published_replies(real_data, name):
    lines = (real_data / "oracles/nq_open/NQ301_text-davinci-003_zeroshot.jsonl").read_text().splitlines()
    rows = [
        {"answer": x["answer"], "response": x["prediction"]}
        for x in map(json.loads, lines)
        if isinstance(x["prediction"], str) and str([x["prediction"], x["answer"]]).isascii()
    ]
    expected = sum(METRICS[name](row["response"], row["answer"]) for row in rows) / len(rows)
    assert 10 < expected < 90 and score(name, rows)["accuracy"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (json.dumps(RECORD | {"age": 37}), 5 / 6),
        (f"Here:\n```json\n{json.dumps(RECORD | {'age': 36.0})}\n```", 1),
        (json.dumps(RECORD | {"home": {"city": "Oslo"}, "vip": 1}), 4 / 6),
        (json.dumps(RECORD | {"invented": 1}), 6 / 7),
        (json.dumps(RECORD)[:-1], 0),
    ],
)
def test_fields_count_one_by_one(reply, expected):
    grader = Grader.named("fields")
    assert grader.score(reply, grader.gold(Row({"answer": RECORD}))) == pytest.approx(expected)


def test_each_fields_accuracy_is_over_the_rows_that_have_it_and_a_users_grader_may_give_them(tmp_path, monkeypatch):
    rows = [({"a": 1, "b": 2}, '{"a": 1, "b": 3}'), ({"a": 1}, "no"), ({"a": 1, "c": 1}, '{"a": 1, "c": 1}')]
    found = score("fields", [{"answer": answer, "response": reply} for answer, reply in rows])
    figures = [found[name] for name in ("accuracy", "parses", "field_a", "field_b", "field_c")]
    assert figures == pytest.approx([50, 200 / 3, 200 / 3, 0, 100])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "by_parts.py").write_text("def grade(reply, row):\n    return {'short': len(reply) < 3, 'kind': 0.5}")
    found = score("by_parts:grade", [{"response": "no", "id": 1}])
    assert (found["accuracy"], found["field_short"], found["field_kind"]) == (75, 100, 50)


def chats():
    def words(seed):
        return " ".join(f"w{(seed * 31 + place * 7) % 997}x" for place in range(12))

    roles = ("user", "assistant") * 2
    return [
        {"messages": [{"role": role, "content": words(4 * n + x)} for x, role in enumerate(roles)]} for n in range(30)
    ]


def test_every_turn_of_a_held_out_chat_is_a_question_in_its_chats_group(base, tmp_path):
    data = {"path": tiny.write_rows(tmp_path / "chats.jsonl", chats()), "holdout": 6, "grader": "chrf"}
    (target,) = tiny.inputs(tiny.sweep(base, tmp_path, target=None) | {"data": data}).benchmarks["custom"]["target"]
    assert sorted(len(x.messages) for x in target.questions) == [1] * 6 + [3] * 6
    assert target.groups == [0, 0, 2, 2, 4, 4, 6, 6, 8, 8, 10, 10]


def test_free_text_is_generated_and_shown_while_likelihood_chooses(base, tmp_path):
    data = {"path": tiny.write_rows(tmp_path / "chats.jsonl", chats()), "holdout": 6, "grader": "likelihood"}
    rows = run_sweep(tiny.sweep(base, tmp_path, target=None) | {"data": data}, storage=tmp_path / "store").to_pylist()
    replies = load_results("tiny", storage=tmp_path / "store", table="replies").to_pylist()
    shown = [row for row in replies if row["role"] == "shown"]
    assert len(shown) == 3 * 12 and 0 < rows[0]["target"] < rows[-1]["target"] < 100
    page = (tmp_path / "store/sweeps/tiny/report.html").read_text()
    assert str(escape(printable(shown[-12]["response"]))) in page and "its first replies" in page


def test_objects_are_graded_by_field_and_the_report_has_each(base, tmp_path, capsys):
    rows = [{"prompt": f"{n} {x}", "answer": {"k": x, "n": n % 7}} for n in range(100, 130) for x in "ab"]
    data = {"path": tiny.write_rows(tmp_path / "records.jsonl", rows), "holdout": 12}
    described = tiny.sweep(base, tmp_path, target=None, methods=["full"], train={"lr": 5e-3, "steps": 60})
    run_sweep(described | {"data": data}, overrides={"eval.max_tokens": 24}, storage=tmp_path / "store")
    *_, tuned = (
        x
        for x in load_results("tiny", storage=tmp_path / "store", table="benchmarks").to_pylist()
        if x["role"] == "target"
    )
    assert tuned["grader"] == "fields" and tuned["score"] == pytest.approx((tuned["field_k"] + tuned["field_n"]) / 2)
    assert tuned["parses"] == 100 and "(is JSON)" in capsys.readouterr().out
