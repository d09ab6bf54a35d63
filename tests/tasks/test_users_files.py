"""Every field of a user's file is used, or is named as unused."""

import gzip
import json
import random
import re
from itertools import product
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tiny
from arena_ray import InputError
from arena_ray.commands import rewind
from arena_ray.models.message import Message
from arena_ray.tasks.loading import Task
from arena_ray.tasks.sources import Locations
from arena_ray.tasks.task import BenchmarkSettings, Caps, DataSettings


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(content, name):
    if isinstance(content, list):
        return tiny.write_rows(name, content)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def benchmark(content, file="rows.jsonl", **settings):
    return Task(BenchmarkSettings(path=saved(content, file), **settings), Locations()).benchmark(Caps())


def data(content, file="rows.jsonl", **settings):
    return Task(DataSettings(path=saved(content, file), **settings), Locations())


def chat(*texts, **columns):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)], **columns}


METALS = ["iron", "tin", "lead", "zinc"]


@pytest.mark.parametrize(
    ("content", "file"),
    [
        ("question,A,B,C,D,answer\nSn?,iron,tin,lead,zinc,B\n", "a.csv"),
        ("question,option_a,option_b,option_c,option_d,answer\nSn?,iron,tin,lead,zinc,tin\n", "a.csv"),
        ([{"question": "Sn?", "choices": {"text": METALS, "label": list("1234")}, "answerKey": "2"}], "a.jsonl"),
    ],
)
def test_options_are_shown_and_graded_as_a_choice_in_any_layout(content, file):
    (question,) = (found := benchmark(content, file)).questions
    assert question.messages[0].content == "Sn?\nA. iron\nB. tin\nC. lead\nD. zinc"
    assert (found.grader.name, question.gold["answer_idx"], found.unused) == ("choice", "B", ())


def test_a_file_shows_where_its_options_numbers_start_and_whether_they_are_numbers_at_all():
    def letters(answers, column="choices", options=METALS):
        found = benchmark([{"question": str(n), column: options, "answer": x} for n, x in enumerate(answers)])
        return "".join(x.gold["answer_idx"] for x in sorted(found.questions, key=lambda x: x.question))

    assert (letters([1, 0]), letters([1, 4])) == ("BA", "AD")
    assert (letters([1, 4], options=list("4321")), letters([1, 2], "options", list("4321"))) == ("AD", "DC")
    with pytest.raises(InputError, match="line 1: its answer 1 is ambiguous, as options may count from 0 or 1"):
        letters([1, 2, 3])
    with pytest.raises(InputError, match=r"line 1 counts its options from 0, and .*line 2 from 1"):
        letters([0, 4])
    sums = benchmark([{"question": "3 + 40?", "a": 3, "b": 40, "answer": 43}])
    assert (sums.grader.name, sums.unused) == ("math", ("a", "b"))


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"instruction": "Who?", "context": "Ann came.", "response": "Ann"}, {}),
        ({"question": "Who?", "input": "Ann came.", "answer": "Ann"}, {}),
        ({"q": "Who?", "passage": "Ann came.", "input": "Ann"}, {"columns": {"prompt": "q", "response": "input"}}),
        ({"question": "Who?", "context": "Ann came.", "output": "Ann"}, {"prompt": "{prompt}\n\n{context}"}),
    ],
)
def test_a_context_is_in_the_prompt_once(row, settings):
    found = data([row], **settings).training_set(False)
    assert found.rows[0].messages == (Message("user", "Who?\n\nAnn came."), Message("assistant", "Ann"))
    assert found.unused == ()


def test_unused_fields_are_named_at_any_depth():
    row = chat("a", "b", id=1, meta={"system": "x", "rating": 5}, empty=None)
    row["messages"][0]["sent_at"] = "noon"
    assert data([row], prompt="{prompt} {meta.system}").training_set(False).unused == (
        "id",
        "messages.sent_at",
        "meta.rating",
    )
    assert benchmark(",question,answer,note\n0,a,1,x\n", "a.csv").unused == ("column 1", "note")
    dolly = benchmark([{"instruction": "a", "response": "b", "category": "qa"}])
    assert (dolly.grader.name, dolly.unused) == ("likelihood", ("category",))


@pytest.mark.parametrize(("answer", "right", "wrong"), [(1.6e-19, "1.6e-19", "0"), (6.02e23, "6.02e23", "6.03e23")])
def test_a_number_with_an_exponent_is_that_number(answer, right, wrong):
    (question,) = (found := benchmark([{"question": "q", "answer": answer}])).questions
    assert float(question.gold["answer"]) == answer
    spelt = [right, right.replace("e", r" \times 10^{") + "}", wrong, right.replace("6", "7")]
    assert [found.grader.score(rf"\boxed{{{text}}}", question.gold) for text in spelt] == [1, 1, 0, 0]


def test_text_stays_as_typed():
    rows = data("prompt;response\n1,5;2,3\n", "a.csv").training_set(False).rows
    assert rows[0].messages == (Message("user", "1,5"), Message("assistant", "2,3"))
    for row in ({"prompt": "  if x:", "response": "    return 1\n"}, chat("  if x:", "    return 1")):
        assert [turn.content for turn in data([row]).training_set(False).rows[0].messages] == [
            "  if x:",
            "    return 1",
        ]


@pytest.mark.parametrize("lacking", range(3))
def test_a_row_without_an_answer_is_dropped_wherever_it_stands(lacking):
    found = benchmark([{"question": f"q{n}"} | ({} if n == lacking else {"answer": n}) for n in range(3)])
    assert (found.grader.name, len(found.questions), found.dropped) == ("math", 2, 1)


GOOD = b'{"question": "a", "answer": 1}\n'
PACKED = gzip.compress(b"".join(GOOD.replace(b'"a"', b'"%f"' % random.Random(n).random()) for n in range(5000)))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("a.tsv", 'question\tanswer\na\t1\n"Big\nb\t2\n', r"a.tsv, line 3: .*must end with one"),
        ("a.jsonl", GOOD + rb'{"question": "\ud83d", "answer": 1}', r"a.jsonl, line 2: it holds \\ud83d, half of"),
        ("a.csv", 'messages\n"[{""role"": ""user"", ""content"": ""\\ud83d""}]"', r"a.csv, line 2: it holds \\ud83d"),
        ("a.jsonl.gz", PACKED[:-500], r"a.jsonl.gz: its gzip compression is damaged"),
        (
            "a.jsonl.gz",
            PACKED[:20] + bytes([255] * 50) + PACKED[70:],
            r"a.jsonl.gz: its gzip compression is damaged",
        ),
        (
            "a.jsonl",
            GOOD + b'{"question": "a", "answer": ' + b"9" * 5000 + b"}",
            r"a.jsonl, from line 2: a number has too many",
        ),
        (
            "a.json",
            b'[\n{"question": "a",\n"answer": ' + b"9" * 5000 + b"}]",
            r"a.json, from line 1: a number has too many",
        ),
        ("a.csv", "question,answer,answer\na,1,2\n", r"names the column answer twice"),
        ("a.csv", "question;answer\na;1.250\nb;7\n", r"a.csv, line 2: 1.250 is ambiguous in a file with semicolons"),
        ("a.csv", b"question,answer\n\x81\x8d\x00\x90,1\n", "save it as UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_fault_is_named_with_its_file_row_and_cause(file, content, message):
    with pytest.raises(InputError, match=message):
        benchmark(content, file)


def test_a_split_of_a_local_file_is_refused():
    with pytest.raises(InputError, match="`split` is only for a Hub id"):
        data([chat("a", "b")], split="train[:50%]")


@pytest.mark.parametrize(
    ("answers", "column", "grader"),
    [
        (["safe", "unsafe"] * 2, "answer", "label"),
        ([0, 1, 1] * 7, "label", "label"),
        (["top_up", "card_arrival", "top_up"], "intent", "label"),
        ([1, 2, 1, 2], "answer", "math"),
        (["Paris", "Rome", "Oslo"], "answer", "exact"),
        ([["Paris"], ["Rome", "Roma"]], "answer", "exact"),
        ([{"city": "Paris"}, '{"city": "Rome"}'], "answer", "fields"),
        (["a long answer " * 9, "another answer " * 9], "answer", "likelihood"),
        (["007", "7", "8", "7"], "answer", "label"),
        ([["billing", "refund"], ["refund"], []], "label", "labels"),
        (["billing; refund", "refund", "billing"], "tags", "labels"),
    ],
)
def test_the_answers_choose_the_grader(answers, column, grader):
    found = benchmark([{"text": f"q{n}", column: answer} for n, answer in enumerate(answers)])
    assert (found.grader.name, found.unused) == (grader, ())


WORDS = ["".join(letters) for letters in product("bdfgk", "aeiou", "lmnpr")]


def conversations(seed):
    """Some are saved once for each of their replies, some again in capitals, and some as windows of two exchanges."""
    draw, rows = random.Random(seed), []
    for number in range(80):
        opening = ["hi", "Hello, how can I help?"] * draw.randrange(2)
        texts = [f"{who} {number} says " + " ".join(draw.sample(WORDS, 7)) for _ in range(3) for who in ("ann", "bob")]
        kind = draw.randrange(4)
        saved_as = [
            [opening + texts],
            [opening + texts[:end] for end in (2, 4, 6)],
            [opening + texts, [text.upper() + "!" for text in opening + texts]],
            [texts[:4], texts[2:]],
        ][kind]
        rows += [chat(*turns) for turns in saved_as]
    draw.shuffle(rows)
    return rows


@pytest.mark.parametrize("seed", range(5))
def test_held_out_rows_share_no_conversation_with_the_training_rows_and_follow_from_content(seed):
    rows = conversations(seed)
    task = data(rows, holdout=30, grader="likelihood")
    training, target = task.training_set(False), task.benchmark(Caps(limit=4))
    assert (len(target.questions), len(training.rows), target.grader.name) == (30, len(rows) - 30, "likelihood")
    sides = [
        {example.messages[-1].content.split()[1] for example in side} for side in (training.rows, target.questions)
    ]
    assert sides[0].isdisjoint(sides[1])
    assert {x.messages for x in training.validation} == {x.messages for x in target.questions}
    assert {x.messages for x in data(rows[::-1], holdout=30, grader="likelihood").benchmark(Caps()).questions} == {
        x.messages for x in target.questions
    }


def test_rows_with_one_conversation_id_stay_together_and_a_holdout_must_be_possible():
    rows = [chat(f"question {n}", f"reply {n}", conversation_id=n // 5) for n in range(50)]
    held = data(rows, holdout=12).benchmark(Caps()).questions
    assert len(held) == 10 and len({int(x.question.split()[1]) // 5 for x in held}) == 2
    for holdout, message in ((50, "only 50 usable rows"), (4, "cannot be set aside")):
        with pytest.raises(InputError, match=message):
            data(rows, holdout=holdout).benchmark(Caps())


@pytest.mark.parametrize(
    ("reply", "grader"),
    [
        (lambda n: ("billing", "login")[n % 2], "label"),
        (lambda n: f"<think>hm</think>SKU-{n}", "exact"),
        (lambda n: json.dumps({"id": n}), "fields"),
        (lambda n: f"So it is \\boxed{{{n}}}.", "math"),
    ],
)
def test_held_out_replies_get_a_grader_that_finds_them_right(reply, grader):
    for row in (lambda n: chat(f"q {n}", reply(n)), lambda n: {"prompt": f"q {n}", "completion": reply(n)}):
        task = data([row(n) for n in range(20)], holdout=5)
        target, prompts = task.benchmark(Caps()), task.training_set(True)
        assert (target.grader.name, prompts.grader.name, target.unused) == (grader, grader, ())
        assert {x.messages for x in target.questions}.isdisjoint(x.messages for x in prompts.rows)
        for question in target.questions:
            number = int(question.question.split()[1])
            assert [target.grader.score(reply(n), question.gold) for n in (number, number + 1)] == [1, 0]


def test_banking77_needs_no_more_than_its_path(real_data):
    task = Task(DataSettings(path=str(real_data / "support/banking77/train.csv"), holdout=300), Locations())
    training, target = task.training_set(False), task.benchmark(Caps(limit=48))
    assert (len(training.rows), len(target.questions), target.grader.name, training.unused) == (9703, 300, "label", ())
    assert len(target.questions[0].gold["labels"]) == 77
    assert {x.question.lower() for x in training.rows}.isdisjoint(x.question.lower() for x in target.questions)


def test_chats_as_apis_save_them():
    call = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": '{"order": 7}'}}
    turns = [
        {"role": "developer", "content": [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]},
        {"role": "user", "content": "Where is it?"},
        {"role": "assistant", "content": None, "tool_calls": [call], "weight": 0},
        {"role": "tool", "tool_call_id": "c1", "content": {"at": "Oslo"}},
        {"role": "assistant", "content": "In Oslo.", "reasoning_content": "It says Oslo.", "loss": True},
    ]
    row = {"messages": turns, "tools": [{"name": "find", "parameters": {}}]}
    found = data([row, chat("a", "b") | {"messages": [*turns[1:3]]}]).training_set(False)
    (example,) = found.rows
    assert (len(found.dropped), found.unused) == (1, ())
    assert [turn.is_target for turn in example.messages] == [False] * 4 + [True]
    assert [turn.fields() for turn in example.messages] == [
        {"role": "system", "content": "Be brief.", "tools": [{"type": "function", "function": row["tools"][0]}]},
        turns[1],
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [call | {"function": {"name": "find", "arguments": {"order": 7}}}],
        },
        {"role": "tool", "content": '{"at": "Oslo"}', "tool_call_id": "c1"},
        {"role": "assistant", "content": "In Oslo.", "reasoning_content": "It says Oslo."},
    ]
    for turn, message in (({"weight": 0.5}, "weight is 0.5"), ({"content": [{"type": "image_url"}]}, "'image_url'")):
        with pytest.raises(InputError, match=f"line 1: .*{message}"):
            data([{"messages": [turns[1], turns[-1] | turn]}]).training_set(False)


def test_parquet_does_not_give_one_call_the_arguments_of_another():
    calls = [{"name": "f", "arguments": {"a": 1}}, {"name": "g", "arguments": {"b": "x"}}]
    rows = [{"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "tool_calls": [x]}]} for x in calls]
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    found = Task(DataSettings(path="a.parquet"), Locations()).training_set(False)
    assert [row.messages[-1].calls for row in found.rows] == [[call] for call in calls]


def test_plan_shows_what_it_understood(cli, base):
    rows = [{"text": f"say {n}", "category": "ab"[n % 2] * 2, "agent": "x"} for n in range(30)]
    sweep = {"model": str(base), "data": {"path": saved(rows, "t.jsonl")}, "methods": ["lora"], "general": ["facts"]}
    Path("s.yaml").write_text(json.dumps(sweep))
    status, said = cli("plan", "s.yaml")
    lines = [line.split() for line in said.splitlines()]
    assert ["t", "sft", "24", "0", "agent"] in lines and ["t_holdout", "target", "6", "0", "label", "agent"] in lines
    assert status == 0 and re.search(r"<\|bos\|>u:say \d+<\|end\|>a:«(aa|bb)<\|end\|>»", said) and "<|end|>a:\n" in said


@pytest.mark.parametrize("role", ["target", "data"])
def test_a_row_past_the_models_context_is_named_before_any_work(cli, base, monkeypatch, role):
    """It has far fewer characters than its neighbours, and more tokens."""
    monkeypatch.setattr("arena_ray.commands.sweep.started", None)
    rows = [{"prompt": f"{n} " + "a" * 900, "answer": 1} for n in range(20)] + [{"prompt": "漢" * 400, "answer": 1}]
    Path("s.yaml").write_text(json.dumps(tiny.sweep(base, ".", **{role: saved(rows, "long.jsonl")})))
    status, said = cli("sweep", "s.yaml", "--set=train.max_length=4096")
    assert status == 2 and "long.jsonl, line 21: its 12" in said and "context of 1024" in said


def test_an_escape_character_is_shown_as_text(cli, base):
    rows = [{"prompt": "\x1b[2Ja", "answer": 1, "\x1b[31m": 1}]
    target = [{"path": saved(rows, "a.jsonl"), "name": "\x1b]0;name\x07"}]
    Path("s.yaml").write_text(json.dumps(tiny.sweep(base, ".", target=target)))
    for arguments in (("plan", "s.yaml"), ("plan", "s.yaml", '--set=data="\\e[2J.csv"'), ("fetch", "s.yaml")):
        _, said = cli(*arguments)
        assert "\\x1b" in said and "\x1b" not in said


def test_rewind_takes_a_sweep_files_entries(base):
    tiny.stock_checkpoint(base, "lora", "lora")
    target = ["{path: a.csv, columns: {prompt: q, answer: a}, grader: exact}"]
    sweep = rewind.describe(
        "lora", None, target, ["facts,puzzles", "[{name: bbh, limit: 9}]"], 1, "cpu", [], None
    ).sweep
    assert sweep.target == (BenchmarkSettings(path="a.csv", columns={"prompt": "q", "answer": "a"}, grader="exact"),)
    assert [(x.name, x.limit) for x in sweep.general] == [("facts", None), ("puzzles", None), ("bbh", 9)]


SHOWN = "\nA. iron\nB. tin\nC. lead\nD. zinc"


@pytest.mark.parametrize(
    ("row", "settings", "asked"),
    [
        (chat("Sn?", options=METALS), {}, "Sn?" + SHOWN),
        (chat("Sn: iron, tin, lead or zinc?", options=METALS), {}, "Sn: iron, tin, lead or zinc?"),
        ({"question": "Sn?", "choices": METALS}, {"prompt": "Q: {question}"}, "Q: Sn?" + SHOWN),
    ],
)
def test_options_are_shown_once_in_a_chat_and_under_a_template(row, settings, asked):
    assert benchmark([row | {"answer": "B"}], **settings).questions[0].messages[0].content == asked


def test_the_right_option_is_found_or_its_row_is_named():
    def letter(content, file="a.jsonl"):
        return min(benchmark(content, file).questions, key=lambda x: x.question).gold["answer_idx"]

    assert letter("question,option1,option2,option3,answer\na,x,y,z,2\nb,x,y,z,1\n", "a.csv") == "B"
    assert letter([{"question": "1 + 1?", "choices": [1, 2, 3], "answer": 2}]) == "B"
    assert letter([{"question": x, "choices": ["AB", "O", "A"], "answer": x} for x in "AO"]) == "C"
    for content, message in (
        ("question,A,B,C,answer\na,x,y,z,A\nb,x,y,z,B\nc,x,y,z,E\n", "line 4: its answer 'E'"),
        ('question,choices,answer\na,"[""1"", ""2""]",1\n', "line 2: .* an option's text or its number"),
    ):
        with pytest.raises(InputError, match=message):
            letter(content, "a.csv")


@pytest.mark.parametrize(
    "other",
    [
        {"a": [1, 2], "b": [3]},
        {"a": 3, "b": 5},
        {"tools": ["saw"]},
        {"choices": [{"text": "x"}]},
    ],
)
def test_a_column_with_a_usual_name_and_another_meaning_is_only_named(other):
    found = benchmark([{"question": "Which?", "answer": 5} | other])
    assert (found.grader.name, found.questions[0].messages, found.unused) == (
        "math",
        (Message("user", "Which?"),),
        tuple(other),
    )


@pytest.mark.parametrize("answer", ["2024-01-05", "03/04/2020", "1.2.3", "555-0100", r"C:\users\ann"])
def test_dates_versions_and_paths_are_no_mathematics(answer):
    assert benchmark([{"question": "q", "answer": answer}]).grader.name == "exact"


def test_a_csv_keeps_indentation_and_a_context_that_the_prompt_holds_is_not_repeated():
    assert (
        data("prompt, response\nfix,    return 1\n", "a.csv").training_set(False).rows[0].messages[1].content
        == "    return 1"
    )
    (row,) = data([{"prompt": "Do x to y", "input": "y", "output": "z"}]).training_set(False).rows
    assert row.question == "Do x to y"


def test_support_chats_with_a_greeting_a_stock_opening_thanks_and_a_rating_are_held_out_by_their_replies():
    rows = [
        chat("Hello, I need some help", "Sure.", f"order {n}", f"SKU-{n}", "thanks", label="good") for n in range(40)
    ]
    for row in rows:
        row["messages"].insert(0, {"role": "assistant", "content": "Welcome!"})
    task = data(rows, holdout=10)
    training, target = task.training_set(False), task.benchmark(Caps())
    assert [turn.content[:3] for turn in training.rows[0].messages if turn.is_target] == ["Sur", "SKU"]
    assert (len(target.questions), target.grader.name, target.unused) == (10, "exact", ("label",))
    assert all(x.gold["answer"] == [x.messages[-1].content.replace("order ", "SKU-")] for x in target.questions)


def test_a_calls_arguments_are_read_or_refused():
    def arguments(call):
        row = {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "tool_calls": [call]}]}
        return data([row]).training_set(False).rows[0].messages[-1].calls[0]["arguments"]

    assert arguments({"name": "f", "args": {"x": 1}}) == {"x": 1}
    with pytest.raises(InputError, match="'with' where 'arguments' is expected"):
        arguments({"name": "f", "with": {"x": 1}})
