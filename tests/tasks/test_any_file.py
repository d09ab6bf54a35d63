"""Files unlike short balanced labels: how they are read, held out and graded."""

import json
import random
import shlex
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from sacrebleu import sentence_chrf
from sklearn.metrics import balanced_accuracy_score, f1_score

import tiny
from arena_ray import InputError
from arena_ray.analysis.intervals import Standings, Term, difference, items_of
from arena_ray.config.loading import load_config
from arena_ray.planning.finder import Finder
from arena_ray.tasks.graders import Grader
from arena_ray.training.settings import Use


def word(seed):
    return "".join(random.Random(str(seed)).choices("abcdefgh", k=6))


def sentence(seed, words=10):
    return " ".join(word((seed, place)) for place in range(words)).capitalize() + "."


@pytest.fixture
def read(base, tmp_path):
    """Returns the target and the training set that a sweep makes of some rows or of a file."""

    def run(rows, *overrides):
        if isinstance(rows, list):
            rows = tiny.write_rows(tmp_path / "file.jsonl", rows)
        finder = Finder(load_config(str(rows), overrides=[f"model={base}", "eval.everyday=false", *overrides]))
        return finder.benchmarks("custom")["target"][0], finder.training_set("custom", Use())

    return run


def offered(refusal):
    return [shlex.split(line)[1::2] for line in str(refusal.value).splitlines()[1:]]


@pytest.mark.parametrize(
    ("answer", "grader"),
    [
        (lambda n: f"SELECT name , age FROM {word(n)} WHERE city = 'Oslo' AND age > {n} ORDER BY age ;", "code"),
        (lambda n: f"select count(*) from {word(n)} as a join {word(-n)} as b on a.id = b.owner_id", "code"),
        (lambda n: f"find /var/{word(n)} -name '*.log' -mtime +{n} -exec gzip {{}} +", "code"),
        (lambda n: f"def {word(n)}(a, b):\n    total = a + b * {n}\n    return max(total, 0)", "code"),
        (sentence, "chrf"),
        (lambda n: sentence(n).lower().rstrip("."), "chrf"),
        (lambda n: sentence(n, 4), "chrf"),
        (lambda n: f"{sentence(n)}\n\n```python\nx = {word(n)}(y)\n```\n\n{sentence(-n)}", "chrf"),
        (lambda n: "这家餐厅的菜很好吃，服务也很周到，我们下次还会再来" + "好" * n + "。", "chrf"),  # noqa: RUF001
        (lambda n: f"{word(n)} {word(-n)}", "exact"),
        (lambda n: [{"text": word(n), "type": "person"}] * (n % 3 == 0), "items"),
        (lambda n: [{"text": word(n), "type": "person", "start": 3, "end": 9}] * (n % 3 == 0), "items"),
        (lambda n: {"people": [word(n)] * (n % 3 == 0), "places": [word(-n)] * (n % 5 == 0)}, "items"),
        (lambda n: [word(n), word(-n)][: n % 3], "items"),
        (lambda n: {"name": word(n), "age": n}, "fields"),
        (lambda n: ["red", "green", "blue"][n % 2 : n % 4], "labels"),
        (lambda n: ["red", "green", "red, green"][n % 3], "labels"),
        (lambda n: ["O", "O", "B-PER", "O", "B-LOC"][n % 3 :], "json"),
        (lambda n: random.Random(n).sample(["a", "b", "c"], 3), "items"),
        (lambda n: "none" if n % 3 else word(n), "exact"),
        (lambda n: n % 2, "label"),
        (lambda n: n % 12, "label"),
        (lambda n: n * 7 % 59, "math"),
    ],
)
def test_the_values_decide_the_grader(read, answer, grader):
    target, data = read([{"text": sentence(n + 1000), "outcome": answer(n)} for n in range(1, 61)])
    assert target.grader.name == grader and len(data.rows) >= 48
    assert all(target.grader.score(question.taught, question.gold) == 1 for question in target.questions)


def test_a_column_called_label_may_hold_something_else(read):
    assert read([{"text": sentence(n), "label": word(n)} for n in range(60)])[0].grader.name == "exact"
    assert read([{"text": f"What is {n} plus 3?", "label": n % 15} for n in range(60)])[0].grader.name == "math"


def test_a_general_file_of_long_replies_keeps_its_likelihood_and_a_target_is_written(base, tmp_path):
    file = tiny.write_rows(tmp_path / "x.jsonl", [{"prompt": word(n), "response": sentence(n)} for n in range(9)])
    described = tiny.sweep(base, tmp_path, target=[file], general=[{"path": file, "name": "kept"}], eval={})
    by_role = tiny.inputs(described).benchmarks["custom"]
    assert [by_role[role][0].grader.name for role in ("target", "general")] == ["chrf", "likelihood"]


@pytest.mark.parametrize(
    ("reply", "answer", "is_right"),
    [
        ("SELECT a,b FROM t WHERE x=1;", "SELECT a , b FROM t WHERE x = 1 ;", True),
        ("Here it is:\n```sql\nSELECT a\nFROM t\n```", "SELECT a FROM t", True),
        ("SELECT a FROM t WHERE x = 'eecs'", "SELECT a FROM t WHERE x = 'EECS'", False),
        ("SELECT a FROM t WHERE x = 'a  b'", "SELECT a FROM t WHERE x = 'a b'", False),
        ("SELECT a FROM t WHERE x < = 1", "SELECT a FROM t WHERE x <= 1", False),
        ("SELECT a FROM t ; DROP TABLE t", "SELECT a FROM t ;", False),
        ("rm -rf / tmp/build", "rm -rf /tmp/build", False),
        ("ls - l", "ls -l", False),
        ("WHERE b>-5 AND c=d*-1", "WHERE b > -5 AND c = d * -1", True),
        ("if a:\n    b()\nc()", "if a:\n    b()\n    c()", False),
        ("if a :\n\n    b( )", "if a:\n    b()", True),
    ],
)
def test_code_is_right_token_for_token(reply, answer, is_right):
    assert Grader.named("code").score(reply, {"answer": answer}) == is_right


def test_a_ranking_is_not_right_in_any_order_and_records_are():
    grader, records = Grader.named("items"), [{"a": 1}, {"a": 2}]
    assert grader.score('["c", "b", "a"]', {"answer": ["a", "b", "c"]}) < 0.5
    assert grader.score(json.dumps(records[::-1]), {"answer": records}) == 1
    assert grader.score("I found none.", {"answer": []}) == 0


def f1_scores(given, right):
    verdicts = [
        Grader.named("items").grade(
            json.dumps({"x": np.flatnonzero(a).tolist()}), {"answer": {"x": np.flatnonzero(b).tolist()}}
        )
        for a, b in zip(given, right, strict=True)
    ]
    return {"x": np.array([[100 * x.score for x in verdicts]]), items_of("x"): np.array([[x.items for x in verdicts]])}


def test_the_f1_is_micro_averaged_on_any_part_and_its_interval_holds_the_truth():
    draw, covered = np.random.default_rng(0), []
    term = Term("x", np.ones(150))
    for _ in range(100):
        right = draw.random((150, 6)) < 0.1
        given = np.where(right, draw.random(right.shape) < 0.6, draw.random(right.shape) < 0.02)
        scores, empty = f1_scores(given, right), f1_scores(0 * right, right)
        lead = difference(scores, empty, [term])
        covered.append(lead.low < 100 * 0.12 / (0.1 + 0.06 + 0.018) < lead.high)
    assert 0.9 <= np.mean(covered) < 1
    assert lead.value == pytest.approx(100 * f1_score(right, given, average="micro"))
    half = Standings([scores, empty], [term.between(75)]).scores
    assert half == pytest.approx([100 * f1_score(right[75:], given[75:], average="micro"), 0])


def test_a_reply_is_held_against_all_of_its_references(read):
    rows = [{"prompt": sentence(n), "response": sentence((n, way))} for n in range(30) for way in range(3)]
    target, _ = read(rows)
    assert len(target.questions) == 6
    for question in target.questions:
        references = [row["response"] for row in rows if row["prompt"] == question.question]
        reply = references[1][:40]
        assert target.grader.score(reply, question.gold) == pytest.approx(sentence_chrf(reply, references).score / 100)


@pytest.mark.parametrize("seed", range(5))
def test_uneven_labels_are_in_both_halves_and_a_constant_gets_chance(read, seed):
    target, data = read([{"text": sentence((seed, n)), "state": "fraud" if n < 10 else "fine"} for n in range(200)])
    golds = [question.answer for question in target.questions]
    assert target.measure == "balanced accuracy" and Counter(golds[:20]) == Counter(golds[20:]) == {
        "fine": 19,
        "fraud": 1,
    }
    given = random.Random(seed).choices(["fine", "fraud"], k=40)
    score = np.average([a == b for a, b in zip(given, golds, strict=True)], weights=target.weights)
    assert score == pytest.approx(balanced_accuracy_score(golds, given))
    assert Counter(row.taught for row in data.rows) == {"fine": 152, "fraud": 4 * 8}


def test_rows_are_repeated_only_for_single_labels_and_only_if_wanted(read):
    sums = [{"text": f"{sentence(n)} {n} + 1", "answer": n % 40 * (n % 4 > 1)} for n in range(200)]
    assert len(read(sums)[1].rows) == 160
    rows = [{"text": sentence(n), "state": "fraud" if n < 10 else "fine"} for n in range(200)]
    assert len(read(rows, "data.balance=false")[1].rows) == 160


def test_a_budget_leaves_a_target_of_uneven_labels_whole(base, tmp_path):
    rows = [{"text": sentence(n), "label": "bad" if n < 4 else "fine"} for n in range(200)]
    inputs = tiny.inputs(tiny.sweep(base, tmp_path, target=[tiny.write_rows(tmp_path / "x.jsonl", rows)]))
    assert len(inputs.with_first_questions(16).benchmarks["custom"]["target"][0].questions) == 200


def test_numbers_beside_an_order_number_are_classes_and_sorted_ones_are_a_sequence(read):
    assert read([{"text": f"{sentence(n)} {n}", "y": n % 14} for n in range(60)])[0].grader.name == "label"
    lists = [random.Random(n).sample(range(40), 5) for n in range(60)]
    assert read([{"text": f"Sort {own}", "y": sorted(own)} for own in lists])[0].grader.name == "json"


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("label", [lambda n: f"kind_{min(n, 40 + n % 9)}", lambda n: [f"tag_{n % 45}", "all"]])
def test_every_label_keeps_a_training_row(read, seed, label):
    rows = [{"text": sentence((seed, n)), "topic": label(n)} for n in range(100)]
    target, data = read(rows)
    taught = {name for row in data.rows for name in row.taught.split(", ")}
    assert len(target.questions) == 20 and taught == set(target.questions[0].gold["labels"])


@pytest.mark.parametrize(
    "names", [("Subject", "Body", "queue"), ("title", "text", "label"), ("premise", "hypothesis", "y")]
)
def test_usual_inputs_are_joined_under_their_names(read, names):
    rows = [dict(zip(names, (sentence(n, 1), sentence(-n - 1), "xy"[n % 2]), strict=True)) for n in range(40)]
    target, data = read(rows)
    first, second, _ = names
    joined = {f"{first.lower()}: {row[first]}\n{second.lower()}: {row[second]}" for row in rows}
    assert {row.messages[0].content for row in (*data.rows, *target.questions)} == joined


def test_other_inputs_are_joined_on_request(read):
    rows = [{"complaint": sentence(n), "our reply": sentence(-n - 1), "team": "xy"[n % 2]} for n in range(40)]
    with pytest.raises(InputError, match="more than one way") as refusal:
        read(rows)
    target, _ = read(rows, *offered(refusal)[0])
    assert target.template == "complaint: {complaint}\nour_reply: {our_reply}"
    assert len({(read(rows, *flags)[0].questions[0].messages, flags[1]) for flags in offered(refusal)}) == 5


def test_the_real_files_are_read_or_refused_with_the_right_flags(read, real_data, tmp_path):
    pd.read_csv(real_data / "tasks/e2e/devset.csv")[::4].to_csv(tmp_path / "e2e.csv", index=False)
    with pytest.raises(InputError, match="more than one way") as refusal:
        read(tmp_path / "e2e.csv")
    assert ["data.columns.prompt=mr", "data.columns.response=ref"] in offered(refusal)
    with pytest.raises(InputError, match=r"prompt=dialogue --set data.columns.answer=section_header"):
        read(real_data / "tasks/mts_dialog/test.csv")
    files = {"wnut17/test.jsonl": "F1", "advising/train.csv": "exact match", "nusax/sentiment_test.csv": "accuracy"}
    assert {name: read(real_data / "tasks" / name)[0].measure for name in files} == files
