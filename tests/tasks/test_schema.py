"""What a file's columns mean, and the check that its own answers score full marks."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pytest

import arena_ray
import tiny
from arena_ray import InputError
from arena_ray.config.loading import load_config
from arena_ray.planning.finder import Finder
from arena_ray.tasks.loading import Task
from arena_ray.tasks.sources import Locations
from arena_ray.tasks.task import BenchmarkSettings, Caps, DataSettings
from arena_ray.work.grade import Grading


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(content, name="rows.jsonl"):
    return tiny.write_rows(name, content) if isinstance(content, list) else (Path(name).write_text(content), name)[1]


def taught(content, file="rows.jsonl", **settings):
    data = Task(DataSettings(path=saved(content, file), **settings), Locations()).training_set(False)
    return [[turn.content for turn in row.messages] for row in data.rows], data


def benchmark(path, **settings):
    return Task(BenchmarkSettings(path=path, **settings), Locations()).benchmark(Caps())


def golds(found):
    return [question.gold["answer"] for question in sorted(found.questions, key=lambda x: x.question)]


def chat(*texts, **columns):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)], **columns}


def planned(base, **changes):
    return arena_ray.plan(tiny.sweep(base, "tiny", **changes))


def test_a_history_comes_before_the_question():
    rows = [
        {
            "instruction": "And Spain?",
            "output": "Madrid",
            "history": [["Of France?", "Paris"]],
            "system_prompt": "Be brief.",
        }
    ]
    chats, data = taught([*rows, {"instruction": "Of Peru?", "output": "Lima", "history": []}])
    assert (
        chats == [["Be brief.", "Of France?", "Paris", "And Spain?", "Madrid"], ["Of Peru?", "Lima"]]
        and not data.unused
    )


def test_a_reply_that_is_marked_bad_is_not_learnt():
    rows = [{"prompt": f"q{n}", "completion": f"reply {n}", "label": n != 1} for n in range(4)]
    chats, data = taught(rows)
    assert (
        [reply for _, reply in chats] == ["reply 0", "reply 2", "reply 3"]
        and len(data.dropped) == 1
        and not data.unused
    )
    rated = [chat(f"q{n}", f"reply {n}", is_correct=int(n != 1)) for n in range(4)]
    with pytest.raises(InputError, match=r"`is_correct` would be left out.*keep: is_correct"):
        taught(rated)
    assert [len(taught(rated, **x)[0]) for x in ({"columns": {"keep": "is_correct"}}, {"ignore": ["is_correct"]})] == [
        3,
        4,
    ]


@pytest.mark.parametrize(
    ("row", "column"),
    [
        (lambda n: {"question": f"Who {n}?", "text": "Ann came by."}, "text"),
        (lambda n: {"question": f"Who {n}?", "context": {"sentences": ["Ann came by."]}}, "context"),
        (lambda n: {"question": f"Who {n}?", "so_far": chat("Hello there", "Yes?")["messages"]}, "so_far"),
        (lambda n: {"question": f"Who {n}?", "images": ["a.png"]}, "images"),
        (lambda n: {"question": f"Who {n}?", "weight": n}, "weight"),
        (lambda n: {"question": f"Translate {n // 2}", "language": ["de", "fr"][n % 2]}, "language"),
    ],
)
def test_a_column_that_changes_what_a_row_teaches_is_not_merely_listed(row, column):
    rows = [row(n) | {"output": f"reply {n}"} for n in range(6)]
    with pytest.raises(InputError, match=f"line 1: the column `{column}` would be left out"):
        taught(rows)
    assert taught(rows, ignore=[column])[1].unused == (column,)


def test_a_copy_of_the_chat_in_another_column_is_merely_listed():
    rows = [
        {"instruction": f"Add {n}", "output": "ok", "text": f"### Instruction:\nAdd {n}\n### Response:\nok"}
        for n in range(3)
    ]
    assert taught(rows)[1].unused == ("text",)
    assert taught([chat(f"Add {n}", "ok", prompt=f"Add {n}") for n in range(3)])[1].unused == ("prompt",)


def test_a_files_own_class_names_count_and_its_missing_class_is_none():
    features = datasets.Features(
        {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["sad", "glad"])}
    )
    datasets.Dataset.from_dict({"text": list("abcd"), "label": [1, -1, 0, 0]}, features).to_parquet("a.parquet")
    assert golds(found := benchmark("a.parquet")) == ["glad", "sad", "sad"] and found.dropped == 1


@pytest.mark.parametrize(
    ("name", "content", "answers"),
    [
        ("a.csv", "text,label\na,1.1\nb,1.10\nc,007\nd,7\n", ["1.1", "1.10", "007", "7"]),
        ("a.csv", "question,answer\na,(4)\nb,4-\nc,4\nd,#N/A\n", ["-4", "-4", "4"]),
        ("a.csv", "question;answer\na;3,5\nb;1.250,5\nc;(2,5)\n", ["3.5", "1250.5", "-2.5"]),
        (
            "a.tsv",
            'question\tanswer\tnotes, if any, here\na\t"Hello" he said\t\nb\t5" disk\t\n',
            [['"Hello" he said'], ['5" disk']],
        ),
        (
            "a.jsonl",
            [
                {
                    "question": "a",
                    "context": "Ann came.",
                    "answers": {"text": ["Ann", "Ann came"], "answer_start": [0, 0]},
                }
            ],
            [["Ann", "Ann came"]],
        ),
        ("a.jsonl", [{"question": "a", "answers": [{"text": "Ann", "answer_start": 0}]}], [["Ann"]]),
        (
            "a.jsonl",
            [{"question": "a", "answer": {"value": "Oslo", "aliases": ["Oslo", "Kristiania"]}}],
            [["Oslo", "Kristiania"]],
        ),
        (
            "a.jsonl",
            [{"question": "a", "answer": {"text": "Ann", "type": "person"}}],
            [{"text": "Ann", "type": "person"}],
        ),
    ],
)
def test_answers_are_read_as_they_were_meant_and_score_full_marks(name, content, answers):
    assert golds(found := benchmark(saved(content, name))) == answers
    assert all(found.grader.score(question.answer, question.gold) == 1 for question in found.questions)


def test_labels_in_a_list_are_a_set():
    rows = [
        {"text": "a", "label": ["billing", "refund"]},
        {"text": "b", "label": ["login", "refund"]},
        {"text": "c", "label": []},
    ]
    assert [reply for _, reply in taught(rows)[0]] == ["billing, refund", "login, refund", "none"]
    both, _, neither = sorted((found := benchmark("rows.jsonl")).questions, key=lambda x: x.question)
    replies = "refund and billing", '["billing", "refund"]', "billing", "billing, refund, login", "none"
    verdicts = [found.grader.grade(reply, both.gold) for reply in replies]
    assert [(x.extras["all_right"], x.score) for x in verdicts] == [(1, 1), (1, 1), (0, 2 / 3), (0, 0.8), (0, 0)]
    assert [found.grader.score(reply, neither.gold) for reply in ("None.", "login", "")] == [1, 0, 0]


def test_shards_are_named_by_a_pattern_or_a_list_and_splits_are_not_mixed():
    Path("parts").mkdir()
    for n, name in enumerate(("train-0", "train-1", "test-0")):
        saved([{"question": f"q{n}", "answer": n}], f"parts/{name}.jsonl")
    assert (
        golds(benchmark("parts/train-*.jsonl"))
        == golds(benchmark(["parts/train-0.jsonl", "parts/train-1.jsonl"]))
        == ["0", "1"]
    )
    assert load_config({"data": ["a.csv", "b.csv"]}).sweep.data == DataSettings(path=("a.csv", "b.csv"), holdout="auto")
    with pytest.raises(InputError, match="parts holds the splits test, train"):
        benchmark("parts")


def test_a_sweep_file_may_have_a_space_in_its_name_and_benchmarks_a_dot(base):
    targets = [
        saved([{"question": f"{language}?", "answer": 1}], f"test.{language}.jsonl") for language in ("en", "de")
    ]
    Path("My Sweep.yaml").write_text(
        json.dumps({k: v for k, v in tiny.sweep(base, ".", target=targets).items() if k != "name"})
    )
    found = arena_ray.plan("My Sweep.yaml")
    assert found["sweep"] == "My_Sweep" and [x["name"] for x in found["data"] if x["role"] == "target"] == [
        "test.en",
        "test.de",
    ]


@pytest.mark.parametrize("form", [list, pd.DataFrame, datasets.Dataset.from_list])
def test_a_table_in_memory_serves_as_a_file(base, form):
    rows = [{"text": f"ask {n}", "label": None if n == 3 else "xy"[n % 2] * 2, "name": "Ann"} for n in range(41)]
    others = [{"text": f"tell {n}", "label": "xy"[n % 2] * 2} for n in range(4)]
    files = planned(
        base, data={"path": saved(rows, "data.jsonl"), "holdout": 0.25}, target=[saved(others, "target.jsonl")]
    )
    assert planned(base, data={"path": form(rows), "holdout": 0.25}, target=form(others))["data"] == files["data"]
    assert [x["rows"] for x in planned(base, data=form(rows), target=None)["data"]] == [32, 8, 12]
    assert arena_ray.score("exact", form([{"response": "a", "answer": "a"}]))["accuracy"] == 100


def test_long_rows_are_kept_up_to_the_models_context_and_too_many_past_it_stop_the_sweep(tmp_path):
    base = tiny.save_model(tmp_path / "model", max_position_embeddings=2048)

    def notes(long, size):
        rows = [{"prompt": f"ask {n}", "response": "x" * (size if n < long else 1)} for n in range(20)]
        return planned(base, data=saved(rows))["warnings"]

    assert notes(10, 1500) == [] and notes(2, 3000) == ["rows: 18 rows for sft; dropped 2 longer than 2048 tokens"]
    with pytest.raises(InputError, match="3 of its 20 rows are longer than 2,048 tokens"):
        notes(3, 3000)


def test_each_row_is_graded_by_its_kind(base):
    call = {"role": "assistant", "tool_calls": [{"name": "find", "arguments": {"order": 7}}]}
    rows = [chat(f"ask {n}", ["billing", "login"][n % 2]) for n in range(100)]
    for row in rows[::5]:
        row["messages"][1:] = [call, {"role": "tool", "content": "found"}, {"role": "assistant", "content": "login"}]
    task = Task(DataSettings(path=saved(rows), holdout=50), Locations())
    for found in (task.benchmark(Caps()), task.training_set(rewarded=True)):
        examples = getattr(found, "questions", None) or found.rows
        replies = json.dumps(call["tool_calls"][0]), "login"
        scores = {(int(x.question[4:]) % 5 == 0, *(found.grader.score(y, x.gold) for y in replies)) for x in examples}
        assert len(examples) == 50 and scores == {(True, 1, 0), (False, 0, 1), (False, 0, 0)}


@pytest.mark.parametrize("sign_offs", [["Glad to help!"], ["Glad to help!", "Any time."]])
def test_chats_that_end_with_a_sign_off_are_refused(base, sign_offs):
    rows = [chat(f"ask {n}", f"reply {n}", "thanks", sign_offs[n % len(sign_offs)]) for n in range(40)]
    with pytest.raises(InputError, match="constant answer, such as 'Glad to help!'"):
        planned(base, data=saved(rows), target=None)
    assert planned(base, data={"path": "rows.jsonl", "grader": "likelihood"}, target=None)["data"][1]["rows"] == 8


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        (
            lambda n: {"answer": f"line {n}\nand more"},
            {"grader": "nq"},
            "the grader nq marks 8 of the file's own answers wrong",
        ),
        (
            lambda n: {"answer": n + 2, "response": f"I get {n + 2}, give or take 1"},
            {},
            "the grader math marks 8 of the file's own replies",
        ),
        (
            lambda n: {"answer": f"a long answer {n}"},
            {},
            r"its own answer has 1\d tokens, and replies are cut off at 6",
        ),
    ],
)
def test_a_grader_or_a_limit_that_does_not_fit_the_file_is_refused(base, row, settings, message):
    rows = [{"question": f"ask {n}"} | row(n) for n in range(40)]
    with pytest.raises(InputError, match=rf"rows.jsonl, line \d+: {message}"):
        planned(base, data={"path": saved(rows)} | settings, target=None)


def test_a_users_grader_grades_again_when_a_file_that_it_reads_is_edited(base):
    Path("by_file.py").write_text(
        "import json\nRULE = json.load(open('rule.json'))\ndef grade(response, row):\n    return RULE\n"
    )
    described = tiny.sweep(
        base, ".", target=[{"path": "sevens.jsonl", "grader": "by_file:grade"}], variants="interpolate"
    )
    for rule, regraded in (("1", True), ("1", False), ("0.5", True)):
        Path("rule.json").write_text(rule)
        results, done = tiny.swept(described, "store", "train.steps=1")
        assert (
            results.rows[1].target.value == pytest.approx(100 * float(rule))
            and (Grading in map(type, done)) == regraded
        )


def test_a_spreadsheets_total_is_no_question_and_wide_digits_are_a_number(tmp_path):
    (path := tmp_path / "sums.csv").write_text("question,answer\n3 - 7?,\uff0d\uff14\n2 + 3?,5\nTotal,1\n", "utf-8")
    (found,) = Finder(load_config({"target": [str(path)], "checkpoints": ["x"]})).benchmarks("custom")["target"]
    assert found.dropped == 1 and sorted(found.grader.score("-4", x.gold) for x in found.questions) == [0, 1]
