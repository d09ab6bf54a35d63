"""Rivals, the boundary of a task, and `predict`, through whole sweeps on a tiny model."""

import json
import random
import re
from pathlib import Path

import pandas as pd
import pytest
import torch
from sklearn.metrics import f1_score
from transformers import AutoTokenizer

import tiny
from arena_ray import InputError, export, load_results, predict, run_sweep
from arena_ray.checkpoints.task_file import TaskFile
from arena_ray.commands.predict import _chats
from arena_ray.models.chat import Chat, Renderer
from arena_ray.models.source import Source
from arena_ray.planning.plan import Plan
from arena_ray.report.recommendation import recommend
from arena_ray.store.files import Store
from arena_ray.tasks.files import read_rows
from arena_ray.training.distillation_tables import distillation_row
from arena_ray.work.rivals import looked_up
from arena_ray.work.shard import required_questions
from arena_ray.work.train import Training

INSTRUCTION = "Route:"


def word(seed):
    return "".join(random.Random(str(seed)).choices("abcdefgh", k=6))


def tickets(numbers):
    topics = ("card", "late"), ("bill", "twice")
    return [{"Message": f"{word(n)} {word(-n)} {topics[n % 2][0]}", "queue": topics[n % 2][1]} for n in numbers]


def described(base, folder, rows, **changes):
    return {
        "name": "tiny",
        "model": str(base),
        "data": tiny.write_rows(folder / "rows.jsonl", rows),
        "general": [{"name": "facts", "max_tokens": 4, "limit": 8}],
        "lessons": {"count": 32, "prompt_tokens": 8, "reply_tokens": 4},
        "train": {"lr": 1e-2, "steps": 64, "anchor": "none"},
        "variants": ["interpolate"],
        "eval": {"probe_prompts": 0, "everyday": False},
    } | changes


def verdict_of(storage, results):
    store = Store(str(storage))
    return recommend(store, Plan.require(store, "tiny"), results)


@pytest.fixture(scope="module")
def routed(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("routed")
    sweep = described(base, folder, tickets(range(1, 141)), instruction=INSTRUCTION)
    run_sweep(
        sweep, overrides={"eval.everyday": True, "eval.task_only": True}, storage=folder / "store", out=folder / "model"
    )
    return folder


def test_the_rivals_stand_in_the_tables_the_page_and_the_card(routed, cli):
    rows = load_results("tiny", storage=routed / "store", table="benchmarks").to_pylist()
    (tuned,) = (row for row in rows if row["role"] == "target" and row["algorithm"] == "sft")
    golds = [
        x["gold"]
        for x in load_results("tiny", storage=routed / "store", table="replies").to_pylist()
        if x["role"] == "target"
    ]
    assert tuned["constant"] == pytest.approx(100 * pd.Series(golds).value_counts(normalize=True).max())
    assert (tuned["lookup"], tuned["few_shot"]) == pytest.approx((100, 0)) and tuned["score_lo"] < tuned[
        "score"
    ] <= tuned["score_hi"]
    _, said = cli("report", "tiny", "--storage", routed / "store")
    for text in (
        said,
        (routed / "store/sweeps/tiny/report.html").read_text(),
        (routed / "model/README.md").read_text(),
    ):
        assert all(name in text for name in ("the best constant reply", "the base with examples"))
        assert "a linear classifier on words gets 100%" in text and "may not need a fine-tune" in text
    assert "Asked 20 of the task's prompts without the instruction" in said


def test_the_base_is_shown_the_labels_and_only_training_rows(routed):
    store = Store(str(routed / "store"))
    target = Plan.require(store, "tiny").arenas[0].benchmarks[0]
    key = target.rivals["the base with examples"]
    prompts = store.required_table(f"verdicts/{key}/{target.shards[0]}.parquet")["prompt"].to_pylist()
    turns = [re.findall(r"(\w+ \w+ (?:card|bill))<", prompt) for prompt in prompts]
    assert all("these labels: late, twice." in prompt and INSTRUCTION in prompt for prompt in prompts)
    assert {len(own) for own in turns} == {9} and {own[-1] for own in turns}.isdisjoint(turns[0][:-1])


def test_the_nearest_row_and_the_classifier_go_by_words():
    prompts, replies = ["my card is late", "charged twice", "the card never came"], ["a", "b", "c"]
    assert looked_up(prompts, replies, ["Twice charged!", "it never came"], classifies=False) == ["b", "c"]
    assert looked_up(prompts, ["a", "b", "a"], ["card", "twice"], classifies=True) == ["a", "b"]


def test_a_model_that_gives_the_commonest_label_to_all_is_not_recommended(base, tmp_path):
    rows = [{"text": f"{word(n)} {word(-n)}", "state": "bad" if n % 20 == 0 else "fine"} for n in range(1, 201)]
    results, _ = tiny.swept(described(base, tmp_path, rows), tmp_path / "store", "train.steps=24")
    tuned = [row for row in results.benchmarks if row.role == "target"][-1]
    assert (tuned.score, tuned.constant, tuned.extras["accuracy"]) == pytest.approx((50, 50, 95))
    verdict = verdict_of(tmp_path / "store", results)
    assert verdict.exported is None and not any(row.recommended for row in results.rows)
    assert "does not clearly beat giving one reply to every question" in verdict.meaning
    assert json.loads(results.benchmarks[0].confusions)[0] == {"gold": "fine", "given": None, "count": 38}


def test_empty_lists_score_nothing(base, tmp_path):
    rows = [{"text": f"{word(n)} {word(-n)}", "found": {"a": [word(n)] * (n % 4 == 0), "b": []}} for n in range(1, 101)]
    run_sweep(described(base, tmp_path, rows), storage=tmp_path / "store")
    tuned = [
        x
        for x in load_results("tiny", storage=tmp_path / "store", table="benchmarks").to_pylist()
        if x["role"] == "target"
    ][-1]
    assert (tuned["measure"], tuned["score"]) == ("F1", 0) and tuned["all_right"] > 50
    page = (tmp_path / "store/sweeps/tiny/report.html").read_text()
    assert f"{round(20 - tuned['all_right'] / 5)} of 20 questions still wrong" in page and "Keep the base" in page


def test_with_an_instruction_half_of_the_anchor_is_the_tasks_prompts_without_it(base, tmp_path):
    rows = tickets(range(1, 41))
    sweep = described(base, tmp_path, rows, instruction=INSTRUCTION, train={"lr": 1e-2, "steps": 2})
    results, done = tiny.swept(sweep, tmp_path / "store")
    (run,) = (piece.trained for piece in done if isinstance(piece, Training))
    assert [(term.rows_a_step, term.weight) for term in run.objective] == [(8, 1), (4, 0.5), (4, 0.5)]
    store, renderer = Store(str(tmp_path / "store")), Renderer(run.chat)
    table = store.required_table(run.objective[2].tables(1)[0])
    bare = [renderer.decode(distillation_row(table, row).transcript.tokens) for row in range(len(table))]
    assert len(bare) == 32 and all(re.match(r"<\|bos\|>u:\w+ \w+ (card|bill)<", text) for text in bare)
    for benchmark in results.arena.benchmarks:
        prompts = store.required_table(f"verdicts/{results.rows[1].point}/{benchmark.shards[0]}.parquet")["prompt"]
        assert {INSTRUCTION in prompt for prompt in prompts.to_pylist()} == {benchmark.role == "target"}


def test_lookalikes_are_in_the_tasks_language_and_on_its_subject(base, real_data):
    inputs = tiny.inputs({"model": str(base), "data": str(real_data / "tasks/nusax/sentiment_test.csv")})
    prompts = [question.question for question in inputs.benchmarks["custom"]["shown"][0].questions]
    assert len(set(prompts)) == 20 and prompts[0] == "Halo, apa kabar?" and any("makanan" in text for text in prompts)


@torch.no_grad()
def stock_probabilities(folder, text, labels):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), tiny.stock(folder)
    chat = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": text}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    replies = {label: [*tokenizer.encode(label, add_special_tokens=False), tiny.END] for label in labels}
    return {x: float(tiny.stock_logprobs(model, prompt + own)[-len(own) :].sum().exp()) for x, own in replies.items()}


def test_predict_gives_each_row_a_valid_label_with_its_probability(routed, cli):
    texts = [row["Message"] for row in tickets(range(500, 520))] + [
        "=1+1 什么 ???",
        "",
        "zzzzzzzzzzzzzzzzzzzzzzzzzzzzzz 9",
    ]
    new = pd.DataFrame({"ID": [f"00{n}" for n in range(23)], "Prediction": "mine", "Message": texts})
    new.to_csv("new.csv", index=False)
    status, said = cli("predict", routed / "model", "new.csv", "--out", "labelled.csv")
    assert status == 0 and "no prediction, in 1 row" in said
    labelled = pd.read_csv("labelled.csv", dtype=str, keep_default_na=False)
    assert labelled[list(new)].equals(new.astype(str)) and list(labelled)[3:] == ["prediction_2", "probability"]
    for text, label, probability in labelled[labelled.Message != ""].iloc[:, 2:].values:
        expected = stock_probabilities(routed / "model", text, ["late", "twice"])
        assert float(probability) == pytest.approx(expected[label], rel=1e-3) and label == max(
            expected, key=expected.get
        )
    assert f1_score(["late", "twice"] * 10, labelled.prediction_2[:20], average="macro") > 0.8
    before = Path("labelled.csv").read_bytes()
    assert cli("predict", routed / "model", "new.csv", "--out", "labelled.csv")[0] == 2
    assert Path("labelled.csv").read_bytes() == before


def test_a_reply_that_is_no_label_gives_way_to_the_likeliest(routed, tmp_path):
    export("tiny", tmp_path / "model", storage=routed / "store")
    task = json.loads((tmp_path / "model/arena_task.json").read_text())
    (tmp_path / "model/arena_task.json").write_text(json.dumps(task | {"labels": ["lake", "twine", "x"]}))
    for row in predict(tmp_path / "model", [{"message": row["Message"]} for row in tickets([600, 601])]):
        expected = stock_probabilities(tmp_path / "model", row["message"], ["lake", "twine", "x"])
        assert row["probability"] == pytest.approx(max(expected.values()), rel=1e-3) == expected[row["prediction"]]


def test_predict_takes_an_adapter_and_any_model_and_names_bad_input(routed, base, tmp_path):
    rows = [{"a": row["Message"], "b": "x"} for row in tickets(range(700, 704))]
    export("tiny", tmp_path / "adapter", adapter=True, storage=routed / "store")
    merged = predict(routed / "model", rows, column="a")
    adapted = predict(tmp_path / "adapter", rows, column="a", base=base)
    assert [row["probability"] for row in adapted] == pytest.approx([row["probability"] for row in merged], rel=1e-3)
    (free,) = predict(base, [{"text": "hi"}], out=tmp_path / "out.jsonl")
    renderer = Renderer(Chat(Source.find(str(base)), Source.find(str(base))))
    tokens = tiny.stock(base).generate(torch.tensor([renderer.encode_text("u:hi<|end|>a:")]), max_new_tokens=4)
    assert json.loads((tmp_path / "out.jsonl").read_text()) == free and "probability" not in free
    assert free["prediction"].startswith(renderer.decode(tokens[0, -4:].tolist()).strip()[:1])
    for given, options, problem in [
        (rows, {}, "--column NAME"),
        (rows, {"column": "c"}, "column"),
        ([{"ticket_no": 1}], {}, "--column NAME"),
        ([{"ticket_no": 1, "message": ""}], {}, "prompt is empty"),
        ([{"message": "a" * 2000}], {}, r"its \d+ tokens do not fit"),
        (rows, {"column": "a", "out": tmp_path / "x.xlsx"}, "must end in"),
    ]:
        with pytest.raises(InputError, match=problem):
            predict(routed / "model", given, **options)


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        (lambda n: {"system": f"Be {word(n % 3)}.", "text": word(n)}, {"instruction": INSTRUCTION}),
        (lambda n: {"messages": [{"role": "system", "content": "Route."}, {"role": "user", "content": word(n)}]}, {}),
        (lambda n: {"text": word(n), "endings": ["up", "down"]}, {"data.columns.options": "endings"}),
        (lambda n: {"text": word(n), "context": word(-n)}, {"data.ignore": ["context"]}),
        (lambda n: {"question": word(n), "context": [word(-n), word(2 * n)]}, {}),
        (lambda n: {"subject": word(n), "body": " ".join(word((n, x)) for x in range(4))}, {}),
    ],
)
def test_predict_asks_a_file_of_the_training_layout_as_it_was_scored(base, tmp_path, row, settings):
    sweep = described(base, tmp_path, [row(n) | {"answer": "AB"[n % 2]} for n in range(1, 31)])
    overrides = [f"{key}={json.dumps(value)}" for key, value in (settings | {"train.steps": 1}).items()]
    results, _ = tiny.swept(sweep, tmp_path / "store", *overrides)
    export(f"tiny:{results.rows[1].point}", tmp_path / "model", storage=tmp_path / "store")
    rows = list(read_rows(Path(tiny.write_rows(tmp_path / "new.jsonl", map(row, range(1, 31))))))
    asked = _chats(rows, TaskFile.read(tmp_path / "model"), None).values()
    scored = required_questions(Store(str(tmp_path / "store")), results.arena.benchmarks[0].shards[0])
    assert {question.messages for question in scored} < set(asked)


def test_an_anchor_with_its_own_data_also_keeps_to_an_instruction(base, tmp_path):
    anchor = {"data": {"path": tiny.write_rows(tmp_path / "own.jsonl", [{"prompt": word(n)} for n in range(900, 908)])}}
    train = {"lr": 1e-2, "steps": 1, "anchor": anchor}
    sweep = described(base, tmp_path, tickets(range(1, 41)), instruction=INSTRUCTION, train=train)
    (run,) = (piece.trained for piece in tiny.swept(sweep, tmp_path / "store")[1] if isinstance(piece, Training))
    assert [(term.name, term.count) for term in run.objective[1:]] == [("anchor", 8), ("bare", 32)]
