import json
import time
from collections import Counter

import datasets
import huggingface_hub
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tiny
from arena_ray import InputError
from arena_ray.models.message import Message
from arena_ray.tasks import bbh
from arena_ray.tasks.catalog import BENCHMARKS, TRAINING_SETS
from arena_ray.tasks.loading import Task
from arena_ray.tasks.sources import Locations
from arena_ray.tasks.task import BenchmarkSettings, Caps, DataSettings


def benchmark(data_dir=None, **settings):
    return Task(BenchmarkSettings(**settings), Locations(data_dir=data_dir)).benchmark(Caps())


def training(data_dir=None, rewarded=False, **settings):
    return Task(DataSettings(**settings), Locations(data_dir=data_dir)).training_set(rewarded)


CLEAN = [{"question": "Café, ou thé?\nDis-le", "answer": "3.5"}, {"question": "Deux?", "answer": "2"}]
SAVED = {
    "excel.csv": '\ufeffQuestion, ANSWER\r\n"Café, ou thé?\r\nDis-le",3.5\r\n\r\nDeux?,2\r\n,\r\n',
    "french.csv": '\nsep=;\nquestion;answer;\n"Cafe\u0301, ou thé?\nDis-le";3,5;\nDeux?;2;\n',
    "tabs.tsv": 'answer\tquestion\n3.5\t"Café, ou thé?\nDis-le"\n2\tDeux?',
    "windows.jsonl": '\ufeff{"Question": "Café, ou thé?\\nDis-le", "Answer": 3.5}\r\n\r\n{"question": "Deux?", "answer": 2.0}',
    "science.csv": 'question,answer\n"Café, ou thé?\nDis-le",3.50E+00\nDeux?,\uff12\n',
    "title.csv": 'Quiz, March\n,\nquestion;answer;note;note\n"Café, ou thé?\nDis-le";3,5;x;y\nDeux?;2;;\n',
    "array.jsonl": json.dumps(CLEAN, indent=1),
    "lines.json": "\n".join(map(json.dumps, CLEAN)),
    "wrapped.json": json.dumps({"data": CLEAN[::-1]}, indent=1),
}


def write_workbook(path):
    (book := openpyxl.Workbook()).active.append(["How to fill this in"])
    sheet = book.create_sheet()
    for cells in (["Quiz"], [], ["Question", "Answer"], *([row["question"], float(row["answer"])] for row in CLEAN)):
        sheet.append(cells)
    book.save(path)


def write_shards(path):
    path.mkdir()
    tiny.write_rows(path / "part-0.jsonl", CLEAN[:1])
    (path / "part-1.csv").write_text("prompt,answer\nDeux?,2\n")
    (path / "README.md").write_text("Two shards")


WRITTEN = {
    **{name: lambda path: path.write_bytes(SAVED[path.name].encode()) for name in SAVED},
    "windows-1252.csv": lambda path: path.write_bytes(SAVED["excel.csv"][1:].encode("cp1252")),
    "utf-16.tsv": lambda path: path.write_bytes(SAVED["tabs.tsv"].encode("utf-16")),
    "table.parquet": lambda path: pq.write_table(pa.Table.from_pylist(CLEAN), path),
    "book.xlsx": write_workbook,
    "shards": write_shards,
    "saved": lambda path: datasets.Dataset.from_list(CLEAN).save_to_disk(path),
}


@pytest.mark.parametrize("name", WRITTEN)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name):
    WRITTEN[name](path := tmp_path / name)
    found, clean = (benchmark(path=str(x)) for x in (path, tiny.write_rows(tmp_path / "clean.jsonl", CLEAN)))
    assert [(x.messages, x.gold) for x in found.questions] == [(x.messages, x.gold) for x in clean.questions]
    assert (found.grader.name, found.dropped) == ("math", 0)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"question": "a", "answer": 1}\n{"question": ', r"a.jsonl, line 2: not JSON"),
        ("a.jsonl", b'{"question": "a", "answer": 1}\n[1]', r"line 2: expected a record"),
        ("a.jsonl", b'{"body": "a", "answer": 1}', r"line 1: it has no column 'prompt'.*only body, answer"),
        ("a.jsonl", b'{"question": "a", "options": ["x"], "answer": "Q"}', r"line 1: its answer 'Q' is not one"),
        ("a.jsonl", b'{"messages": [{"role": "critic", "content": "x"}]}', r"line 1: .*role 'critic'"),
        ("a.csv", b"question,answer\na,1\nb,1,200\n", r"line 3: 3 cells"),
        ("a.csv", b"question;answer\na;1,234\n", r"line 2: 1,234 is ambiguous"),
        ("a.csv", b'question,answer\n"a,1\nb,2\n', r"a.csv, line 2: .*must end with one"),
        ("a.csv", b"question,answer\n", r"has no rows"),
        ("a.parquet", b"PAR1", r"cannot read .*a.parquet"),
        ("a.xlsx", b"PK", r"cannot read .*a.xlsx"),
        ("a.docx", b"PK", r"must end in"),
    ],
)
def test_a_bad_file_is_named_with_its_row_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        benchmark(path=str(tmp_path / name))


@pytest.mark.parametrize("size", [1_000_001, 30_000_000])
def test_a_row_past_the_limit_is_refused_quickly(tmp_path, size):
    path, started = tiny.write_rows(tmp_path / "big.jsonl", [{"question": "x" * size, "answer": 1}]), time.monotonic()
    with pytest.raises(InputError, match="line 1: a row may hold at most 1,000,000"):
        benchmark(path=path)
    assert time.monotonic() - started < 2


TURNS = [{"role": "user", "content": "Add.\n\n1 2"}, {"role": "assistant", "content": "3"}]


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"messages": TURNS}, {}),
        ({"messages": str(TURNS)}, {}),
        ({"conversations": [{"from": "human", "value": "Add.\n\n1 2"}, {"from": "gpt", "value": "3"}]}, {}),
        ({"instruction": "Add.", "input": "1 2", "output": 3}, {}),
        ({"prompt": "Add.\n\n1 2", "completion": "3"}, {}),
        ({"prompt": TURNS[:1], "completion": TURNS[1:]}, {}),
        (
            {
                "prompt": [{"role": "user", "content": "for RL"}],
                "extra_info": {"question": "Add.\n\n1 2", "answer": "3"},
            },
            {},
        ),
        ({"In": "Add.\n\n1 2", "meta": {"out": "3"}}, {"columns": {"prompt": "in", "response": "meta.out"}}),
        ({"messages": TURNS[::-1], "q": "Add.\n\n1 2", "a": "3"}, {"columns": {"prompt": "q", "response": "a"}}),
        ({"question": "no", "Question": "Add.\n\n1 2", "output": "3"}, {"columns": {"prompt": "Question"}}),
        ({"A": 1, "B": 2.0, "response": "3"}, {"prompt": "Add.\n\n{a} {B}"}),
    ],
)
def test_every_layout_gives_the_same_chat(tmp_path, row, settings):
    (found,) = training(path=tiny.write_rows(tmp_path / "rows.jsonl", [row]), **settings).rows
    assert found.messages == (Message("user", "Add.\n\n1 2"), Message("assistant", "3"))


def test_empty_cells_drop_their_row_and_chats_without_answers_are_scored_by_likelihood(tmp_path):
    found = benchmark(
        path=tiny.write_rows(
            tmp_path / "a.jsonl", [*CLEAN, {"question": "x", "answer": None}, {"question": " ", "answer": 1}]
        )
    )
    assert (len(found.questions), found.dropped) == (2, 2)
    assert benchmark(path=tiny.write_rows(tmp_path / "b.jsonl", [{"messages": TURNS}])).grader.kind.is_likelihood


def overlap(data, benchmark):
    """The lines of the training rows that are dropped."""
    return [origin[-6:] for _, origin in data.apart_from(x.question for x in benchmark.questions).dropped]


def test_overlap_is_found_through_case_and_added_words(tmp_path):
    asked = "How many legs do three spiders and two ants have?"
    test = benchmark(
        name="b", path=tiny.write_rows(tmp_path / "b.jsonl", [{"question": x, "answer": 1} for x in (asked, "Two?")])
    )
    rows = [
        {"prompt": x, "response": "y"}
        for x in (f"Solve: {asked.upper()} Box it.", "two", "Two or three?", asked.replace("two", "six"))
    ]
    assert overlap(training(path=tiny.write_rows(tmp_path / "t.jsonl", rows)), test) == ["line 1", "line 2"]


def test_a_question_of_several_columns_overlaps_only_as_a_whole(tmp_path):
    row = {"body": "Ann has 3 pears and eats 1.", "question": "How many pears does she have left now?", "answer": 2}
    template = "Solve this. {body} {question} Answer in \\boxed{}."
    test = benchmark(name="b", path=tiny.write_rows(tmp_path / "b.jsonl", [row]), prompt=template)
    rows = [{"prompt": f"{x} {row['question']}", "response": "y"} for x in ("Eve has 9 and eats 4.", row["body"])]
    assert overlap(training(path=tiny.write_rows(tmp_path / "t.jsonl", rows)), test) == ["line 2"]


def test_the_large_word_problems_are_apart_from_their_training_too():
    assert not overlap(training(name="word_problems"), benchmark(name="word_problems_large"))


@pytest.mark.parametrize("name", ["word_problems", "clinical"])
def test_built_in_targets_are_right_and_apart_from_their_training(name):
    assert not overlap(training(name=name), benchmark(name=name))
    replies, graded = training(name=name), training(name=name, rewarded=True)
    assert all(
        graded.grader.score(a.messages[-1].content, b.gold)
        for a, b in zip(replies.rows[:50], graded.rows, strict=False)
    )


@pytest.mark.parametrize("name", ["puzzles", "puzzles_large", "facts_large"])
def test_no_question_is_asked_twice_or_gives_its_answer_away(name):
    puzzles = benchmark(name=name)
    assert len({x.question for x in puzzles.questions}) == len(puzzles.questions)
    assert not any(puzzles.grader.score(x.question, x.gold) for x in puzzles.questions)


SIZES = {
    "math500": 500,
    "amc23": 40,
    "aime24": 30,
    "gsm8k": 1319,
    "svamp": 1000,
    "medmcqa": 1046,
    "medqa": 425,
    "pubmedqa": 1000,
}
SIZES |= {
    "mmlu_pro_medical": 512,
    "medbullets_op4": 308,
    "medbullets_op5": 308,
    "ifeval": 541,
    "nq_open": 3610,
    "bbh": 6511,
}


@pytest.mark.parametrize("name", SIZES)
def test_real_benchmarks_load_whole_from_a_data_folder(real_data, name):
    found = benchmark(real_data, name=name)
    assert (len(found.questions), found.dropped) == (SIZES[name], 0)
    assert bool(found.size_warning) == (name in ("medmcqa", "medqa", "mmlu_pro_medical"))  # those copies are samples
    assert (found.samples, found.temperature) == ((16, 0.6) if name in ("math500", "amc23", "aime24") else (1, 0))


def test_bbh_has_its_authors_prompts_and_every_task_counts_the_same(real_data):
    found, totals = benchmark(real_data, name="bbh"), Counter()
    for question, weight in zip(found.questions, found.weights, strict=True):
        totals[question.stratum] += weight
    assert list(totals.values()) == pytest.approx([1] * 27)
    for question in found.questions[:27]:
        shots = (real_data / f"general/bbh/cot-prompts/{question.stratum}.txt").read_text().split("-----\n", 1)[1]
        assert (
            question.messages[0].content.split()
            == f"{shots} Q: {question.question} A: Let's think step by step.".split()
        )


def test_verls_schema_gives_sft_its_question_and_grpo_its_prompt(real_data):
    path = str(real_data / "math/verl_schema/math_train_every25th.parquet")
    row, sft, grpo = pq.read_table(path).to_pylist()[0], training(path=path), training(path=path, rewarded=True)
    assert sft.rows[0].messages[0].content == row["extra_info"]["question"].strip()
    assert grpo.rows[0].messages[-1].content == row["prompt"][-1]["content"].strip() and grpo.grader.name == "math"


CHOICE = {"question": "Q?", "options": {"A": "x", "B": "y"}, "answer": "y", "answer_idx": "B"}
SPLITS = {
    ("HuggingFaceH4/MATH-500", None, "test"): {"problem": "Q?", "solution": "\\boxed{2}", "answer": "2"},
    ("math-ai/amc23", None, "test"): {"question": "Q?", "answer": "2", "id": 0},
    ("Maxwell-Jia/AIME_2024", None, "train"): {"Problem": "Q?", "Answer": 2},
    ("ChilleD/SVAMP", None, "train+test"): {"Body": "B.", "Question": "Q?", "Answer": "2"},
    ("google/IFEval", None, "train"): {
        "prompt": "Q?",
        "instruction_id_list": ["punctuation:no_comma"],
        "kwargs": [{"keyword": None}],
    },
    ("google-research-datasets/nq_open", None, "validation"): {"question": "Q", "answer": ["2"]},
    **{("openai/gsm8k", "main", split): {"question": "Q?", "answer": "so\n#### 2"} for split in ("train", "test")},
    ("EleutherAI/asdiv", None, "validation"): {
        "body": "B.",
        "question": "Q?",
        "answer": "2 (cats)",
        "formula": "5-3=2 ",
    },
    **{(bbh.REPOSITORY, path.stem, "test"): {"input": "Q?", "target": "(B)"} for path in bbh._definitions()},
}


def test_every_hub_source_reads_its_documented_schema_and_is_fetched_for_use_without_the_hub(tmp_path, monkeypatch):
    """The Hub's datasets cannot be reached in CI, so its two download calls hand back rows of the documented columns."""

    def download(repository, file, **_):
        if file == "m1_eval_data.json":
            keys = [
                "MedMCQA_validation",
                "MedQA_USLME_test",
                "PubMedQA_test",
                "MMLU-Pro_Medical_test",
                "GPQA_Medical_test",
            ]
            suite = dict.fromkeys(
                [*keys, "Lancet", "NEJM", "MedBullets_op4", "MedBullets_op5", "MedXpertQA"], (CHOICE,)
            )
            (path := tmp_path / file).write_text(json.dumps(suite))
            return path
        truth = {"data/openr1-50k/train.parquet": "2", "data/medthink-23k/train.parquet": "B"}[file]
        row = {
            "prompt": [{"role": "user", "content": "Q?"}],
            "reward_model": {"ground_truth": truth},
            "extra_info": {"question": "Q?", "answer": "R"},
        }
        pq.write_table(pa.Table.from_pylist([row]), path := tmp_path / "train.parquet")
        return path

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda name, config, split, **_: datasets.Dataset.from_list([SPLITS[name, config, split]]),
    )
    real = [
        (kind, name)
        for kind, catalog in ((BenchmarkSettings, BENCHMARKS), (DataSettings, TRAINING_SETS))
        for name in catalog
        if not catalog[name].synthetic
    ]
    for kind, name in real:
        Task(kind(name=name), Locations(data_dir=tmp_path)).fetch()
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    monkeypatch.setattr(datasets, "load_dataset", None)
    for kind, name in real:
        found = benchmark(tmp_path, name=name) if kind is BenchmarkSettings else training(tmp_path, True, name=name)
        first = (found.questions if kind is BenchmarkSettings else found.rows)[0]
        reply = "The answer is (B)" if found.grader.name in ("choice", "bbh") else "The answer is 2"
        assert "Q?" in first.messages[0].content and found.grader.score(reply, first.gold) == 1, name
    assert "\nA. x\nB. y\nPlease reason" in benchmark(tmp_path, name="nejm").questions[0].messages[0].content
