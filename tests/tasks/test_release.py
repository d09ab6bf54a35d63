"""`protocol: release`: the prompts and grading rules of the paper's own code, and the data that it reads."""

import gzip
import json

import pytest
from transformers import PreTrainedTokenizerFast

import tiny
from arena_ray import InputError
from arena_ray.config.loading import load_config
from arena_ray.models.chat import Chat, Renderer
from arena_ray.models.source import Source
from arena_ray.planning.finder import Finder
from arena_ray.report.protocols import two_gradings
from arena_ray.tasks.graders import Grader
from arena_ray.tasks.loading import Task
from arena_ray.tasks.row import Row
from arena_ray.tasks.sources import Locations
from arena_ray.tasks.task import BenchmarkSettings, Caps, DataSettings
from arena_ray.work.constants import ConstantGrading
from arena_ray.work.generate import Generation
from arena_ray.work.grade import Grading


def lines(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        return [json.loads(line) for line in file]


@pytest.fixture(scope="module", params=["llama", "qwen"])
def renderer(request, tmp_path_factory):
    """With the family's template and special tokens. Llama's tokenizer adds a start token, and Qwen's does not."""
    folder, is_llama = tmp_path_factory.mktemp(request.param), request.param == "llama"
    tiny.save_tokenizer(
        folder,
        tiny.real_template("llama3_2" if is_llama else "qwen2_5"),
        end="<|eot_id|>" if is_llama else "<|im_end|>",
        eos="<|eot_id|>" if is_llama else "<|eos|>",
    )
    for path in (folder / "tokenizer.json", folder / "tokenizer_config.json"):
        described = json.loads(path.read_text().replace("<|bos|>", "<|begin_of_text|>" if is_llama else "<|im_start|>"))
        path.write_text(
            json.dumps(described | ({"post_processor": None} if path.stem == "tokenizer" and not is_llama else {}))
        )
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(["<|start_header_id|>", "<|end_header_id|>"] * is_llama, special_tokens=True)
    tokenizer.save_pretrained(folder)
    return Renderer(Chat(Source(str(folder)), Source(str(folder))))


def prompts(real_data, name, renderer, limit=None):
    found = Task(BenchmarkSettings(name=name), Locations(data_dir=real_data), of_release=True).benchmark(Caps(limit))
    assert found.grader.of_release
    return found.questions, [renderer.prompt(x.messages, found.bare_for_base) for x in found.questions]


def templated(renderer, text):
    chat = [{"role": "user", "content": text}]
    return renderer.tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=False, date_string="26 Jul 2024"
    )


@pytest.mark.parametrize("name", ["math500", "amc23", "aime24", "gsm8k"])
def test_the_mathematics_prompt_is_the_templates_text_tokenized_again(real_data, renderer, name):
    rows = lines(real_data / f"math/{name}/test.jsonl")
    texts = [
        templated(renderer, f"Question: {(row.get('question') or row['problem']).strip()}\nAnswer:") for row in rows
    ]
    assert set(prompts(real_data, name, renderer)[1]) == {tuple(renderer.tokenizer.encode(text)) for text in texts}


def test_the_medical_prompt_is_written_out_by_hand(real_data, renderer):
    form = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n@<|im_end|>\n<|im_start|>assistant\n"
    if renderer.instruct:
        form = (
            "<|begin_of_text|>" * 3
            + "<|start_header_id|>system<|end_header_id|>\n\nYor are a helpful assistant.\n\n<|eot_id|>"
        )
        form += (
            "<|start_header_id|>user<|end_header_id|>\n\n@<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"
        )
    asked = [
        [
            row["question"],
            *map(". ".join, row["options"].items()),
            "Please reason step by step, and put your final answer within \\boxed{}.",
        ]
        for row in lines(real_data / "medical/medbullets/medbullets_op4.jsonl")
    ]
    found = {renderer.tokenizer.decode(tokens) for tokens in prompts(real_data, "medbullets_op4", renderer)[1]}
    assert found == {form.replace("@", "\n".join(parts)) for parts in asked}


def test_the_general_prompts_are_opencompasss(real_data, renderer):
    def chat(text):
        return tuple(renderer.tokenizer.encode(templated(renderer, text), add_special_tokens=False))

    instruction = "Answer these questions, your answer should be as simple as possible, start your answer with the prompt 'The answer is '."
    for question, tokens in zip(*prompts(real_data, "nq_open", renderer, 20), strict=True):
        assert tokens == chat(f"{instruction}\nQ: {question.question}?")
    assert set(prompts(real_data, "ifeval", renderer)[1]) == {
        chat(x["prompt"]) for x in lines(real_data / "general/ifeval/input_data.jsonl")
    }
    for question, tokens in zip(*prompts(real_data, "bbh", renderer, 27), strict=True):
        shots = (real_data / f"general/bbh/cot-prompts/{question.stratum}.txt").read_text().split("-----\n", 1)[
            1
        ] + "\n"
        text = f"Follow the given examples and answer the question.\n{shots}\n\nQ: {question.question}\nA: Let's think step by step."
        assert tokens == (chat(text) if renderer.instruct else tuple(renderer.tokenizer.encode(text)))


def test_pubmedqa_from_its_authors_file_is_the_m1_suites(real_data):
    found = Task(BenchmarkSettings(name="pubmedqa"), Locations(data_dir=real_data), of_release=True).benchmark(Caps())
    sample = json.loads((real_data / "medical/m1_style/eval_data_samples.json").read_bytes())
    expected = {(x["question"], x["answer_idx"]) for x in sample if x["source"] == "PubMedQA_test"}
    assert len(expected) == 13 and expected <= {
        (x.messages[0].content.partition("\nA. yes\nB. no")[0], x.gold["answer_idx"]) for x in found.questions
    }


DRUGS = {"options": {"A": "Aspirin", "B": "Nitrates", "C": "Statins", "D": "Heparin"}}
NO_COMMA = {"prompt": "Hi", "instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}


@pytest.mark.parametrize(
    ("name", "row", "response", "release", "ours"),
    [
        ("choice", DRUGS | {"answer_idx": "B"}, "The answer is Nitrates. \\boxed{B}", 0, 1),
        ("choice", DRUGS | {"answer_idx": "B"}, "\\boxed{B} since vitamin D is low", 0, 1),
        ("choice", DRUGS | {"answer_idx": "B"}, "Not C, but B. A patient needs it", 1, 0),
        ("choice", DRUGS | {"answer_idx": "C"}, "not heparin but statins", 1, 0),
        ("choice", DRUGS | {"answer_idx": "A"}, "asprin", 1, 0),
        ("choice", DRUGS | {"answer_idx": "D"}, "", 1, 0),
        ("math", {"answer": "12"}, "\\boxed{1200}", 1, 0),
        ("math", {"answer": "12"}, "<think>it is \\boxed{12}", 1, 0),
        ("math", {"answer": "12"}, "It is \\boxed{12}.\n\nQuestion: and 3 + 4?\n\\boxed{7}", 1, 1),
        ("math", {"answer": "12"}, "The answer is 12.\nI checked it 2 times.", 0, 1),
        ("math", {"answer": "1200"}, "We get 5, then 1,200 in all", 1, 1),
        ("math", {"answer": "5"}, "The answer is five apples", 1, 0),
        ("math", {"answer": "(3,4]"}, "\\boxed{[3, 4)}", 1, 0),
        ("math", {"answer": "\\frac{1}{3}"}, "\\boxed{0.33333}", 1, 0),
        ("math", {"answer": "x^2+2x+1"}, "\\boxed{(x+1)^2}", 1, 1),
        ("math", {"answer": "7"}, "\\boxed{__import__('os').getpid()*0+7}", 0, 0),
        ("nq", {"answer": ["Paris"]}, "Well, Paris", 0, 1),
        ("nq", {"answer": ["July 4, 1776"]}, "The answer is July 4, 1900.", 1, 0),
        ("bbh", {"target": "(B)"}, "So the answer is probably B or C", 1, 0),
        ("bbh", {"target": "yes"}, "So the answer is Yes.", 0, 1),
        ("bbh", {"target": "yes"}, "So the answer is **yes**.", 1, 1),
        ("ifeval", NO_COMMA, "<think>Well, no commas</think>Hello", 0, 1),
        ("ifeval", NO_COMMA, "<think>No commas and", 1, 0),
    ],
)
def test_each_rule_where_the_two_protocols_part(name, row, response, release, ours):
    graders = Grader.named(name, of_release=True), Grader.named(name)
    assert [grader.score(response, grader.gold(Row(row))) for grader in graders] == [release, ours]


def oracle(name, data):
    if name == "math":
        problems = lines(data / "oracles/math_qwen_cot/math_cot_100.jsonl.gz")
        return [
            {"response": text, "answer": x["answer"], "label": label}
            for x in problems
            for text, label in zip(x["response"], x["score"], strict=True)
        ]
    if name == "choice":
        rows = json.loads(
            gzip.decompress((data / "oracles/mmlu_pro_llama3_70b/model_outputs_health_biology.json.gz").read_bytes())
        )
        return [{"response": x["generated_text"], "options": x["options"], "answer_idx": x["answer"]} for x in rows]
    if name == "nq":
        files = sorted((data / "oracles/nq_open").glob("*.jsonl"))
        return [{"response": x["prediction"], "answer": x["answer"]} for file in files for x in lines(file)]
    if name == "bbh":
        files = sorted((data / "oracles/bbh_codex_cot").glob("*.json.gz"))
        return [
            {"response": x["prediction"], "target": x["target"]}
            for file in files
            for x in json.loads(gzip.decompress(file.read_bytes()))["outputs"]
        ]
    asked = {x["prompt"]: x for x in lines(data / "general/ifeval/input_data.jsonl")}
    return [
        asked[x["prompt"]] | {"response": x["response"]}
        for x in lines(data / "oracles/ifeval_gpt4/eval_results_strict.jsonl.gz")
    ]


@pytest.mark.parametrize("name", ["math", "choice", "nq", "bbh", "ifeval"])
def test_the_manual_says_how_far_the_gradings_differ_on_published_replies(real_data, cli, name, tmp_path, request):
    rows, found = oracle(name, real_data), []
    for protocol in ("arena", "release"):
        status, said = cli(
            "score", name, tiny.write_rows("rows.jsonl", rows), "--out", "out.jsonl", "--protocol", protocol
        )
        assert status == 0 and not json.loads(said)["errors"], said
        found.append((json.loads(said)["accuracy"], [line["score"] for line in lines(tmp_path / "out.jsonl")]))
    (ours, our_scores), (theirs, their_scores) = found
    if name == "math":  # labelled by the evaluation that the release's is a copy of
        assert their_scores == [row["label"] for row in rows]
    differing = sum(a != b for a, b in zip(our_scores, their_scores, strict=True))
    row = f"| {ours:.1f} | {theirs:.1f} | {differing:,} of {len(rows):,} |"
    assert row in (request.config.rootpath / "docs/paper.md").read_text()


def test_replies_are_stored_once_and_graded_both_ways(base, tmp_path):
    tiny.stock_checkpoint(base, tmp_path / "tuned", "lora")
    empty = [{"prompt": f"name {n}", "answer": ["A+" if n < 5 else "zzzzzz"]} for n in range(12)]
    general = [{"path": tiny.write_rows(tmp_path / "grades.jsonl", empty), "grader": "nq"}]
    described = tiny.sweep(base, tmp_path, methods=[], checkpoints=[str(tmp_path / "tuned")], general=general)
    for protocol, work in (("arena", {Generation, Grading}), ("release", {Grading})):
        results, done = tiny.swept(described, tmp_path / "store", f"protocol={protocol}")
        assert set(map(type, done)) == work | {ConstantGrading} and results.rows[0].general.value == pytest.approx(
            100 * 5 / 12 * (protocol == "release")
        )
        table = two_gradings(tiny.plan(described, tmp_path / "store", f"protocol={protocol}"), results)
        assert ["base", "", "grades", "0.0", "", "41.7", "", "5 of 12"] in table.rows


@pytest.mark.parametrize(
    ("odd", "usual", "kept"),
    [
        ({"answer": "0.125,8"}, {"answer": "3"}, 9),
        ({"answer": "1.250,8"}, {"answer": "3"}, 8),
        (DRUGS | {"answer_idx": 2}, DRUGS | {"answer_idx": "B"}, 8),
        (DRUGS | {"answer_idx": "Z"}, DRUGS | {"answer_idx": "B"}, 8),
        (DRUGS | {"answer_idx": 0}, DRUGS | {"answer_idx": 2}, 9),
    ],
)
def test_one_odd_answer_is_read_or_dropped_and_counted(tmp_path, odd, usual, kept):
    rows = [{"question": f"Q{n}?"} | (odd if n == 3 else usual) for n in range(9)]
    data = Task(DataSettings(path=tiny.write_rows(tmp_path / "rows.jsonl", rows)), Locations()).training_set(True)
    assert (len(data.rows), len(data.dropped)) == (kept, 9 - kept)
    assert all("cannot be read" in cause and "rows.jsonl" in origin for cause, origin in data.dropped)


def test_a_file_of_mostly_odd_answers_is_refused(tmp_path):
    rows = [{"question": f"Q{n}?", "answer": "1.250,8" if n else "3"} for n in range(9)]
    with pytest.raises(InputError, match="decimal comma"):
        Task(DataSettings(path=tiny.write_rows(tmp_path / "rows.jsonl", rows)), Locations()).training_set(True)


def test_the_wider_suite_names_tasks_that_the_harness_has():
    config = load_config("lora_vs_oft", "cpu", ["general=[ifeval, {name: wider_retention, limit: 9}]"])
    assert [(x.harness, x.limit) for x in config.sweep.general[1:]] == [
        (name, 9) for name in ("hellaswag", "winogrande", "mmlu", "arc_challenge", "xcopa")
    ]
    assert len(Finder(config).tasks("math")) == 8
