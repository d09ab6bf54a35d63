"""`arena-ray score` on other people's model outputs, against their published verdicts."""

import gzip
import json
from pathlib import Path

import pytest

import tiny


def lines(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        return [json.loads(line) for line in file]


@pytest.fixture
def score(cli):
    def run(grader, rows):
        status, said = cli("score", grader, tiny.write_rows("rows.jsonl", rows), "--out", "out.jsonl")
        assert status == 0, said
        return json.loads(said), lines(Path("out.jsonl"))

    return run


def test_math(score, real_data):
    problems = lines(real_data / "oracles/math_qwen_cot/math_cot_100.jsonl.gz")
    summary, graded = score(
        "math", [{"response": text, "answer": x["answer"]} for x in problems for text in x["response"]]
    )
    agreed = sum(
        line["correct"] == label for line, label in zip(graded, (y for x in problems for y in x["score"]), strict=True)
    )
    print(f"math: {agreed} of {summary['n']}")
    assert summary["n"] == 800 and agreed >= 798


def test_math500s_own_solutions_are_right(score, real_data):
    rows = [{"response": x["solution"], "answer": x["answer"]} for x in lines(real_data / "math/math500/test.jsonl")]
    assert score("math", rows)[0]["accuracy"] == 100


def test_ifeval(score, real_data):
    prompts = {x["prompt"]: x for x in lines(real_data / "general/ifeval/input_data.jsonl")}
    published = lines(real_data / "oracles/ifeval_gpt4/eval_results_strict.jsonl.gz")
    _, graded = score("ifeval", [prompts[x["prompt"]] | {"response": x["response"]} for x in published])
    ours, theirs = ([y for x in rows for y in x["follow_instruction_list"]] for rows in (graded, published))
    print(f"ifeval: {(agreed := sum(a == b for a, b in zip(ours, theirs, strict=True)))} of {len(ours)}")
    assert len({kind for x in published for kind in x["instruction_id_list"]}) == 25
    assert len(ours) == 832 and agreed >= 830


def test_bbh(score, real_data):
    rows, published = [], {}
    for path in sorted((real_data / "oracles/bbh_codex_cot").glob("*.json.gz")):
        published[path.name] = lines(path.with_name(path.name.replace(".json.gz", "_eval_metrics.jsonl")))[0][
            "accuracy"
        ]
        outputs = json.loads(gzip.decompress(path.read_bytes()))["outputs"]
        rows += [{"task": path.name, "response": x["prediction"], "target": x["target"]} for x in outputs]
    found = score("bbh", rows)[0]["tasks"]
    print(f"bbh: at most {max(abs(found[task] - published[task]) for task in found):.2f} from the published")
    assert len(found) == 18 and found == pytest.approx(published, abs=1)


@pytest.mark.parametrize(("file", "exact"), [("NQ_DPR", 1477), ("NQ301_text-davinci-003_zeroshot", 38)])
def test_nq(score, real_data, file, exact):
    summary, _ = score(
        "nq", [x | {"response": x["prediction"]} for x in lines(real_data / f"oracles/nq_open/{file}.jsonl")]
    )
    print(f"nq: {summary}")
    assert summary["exact_match"] * summary["n"] / 100 == pytest.approx(exact)


def test_choice(score, real_data):
    path = real_data / "oracles/mmlu_pro_llama3_70b/model_outputs_health_biology.json.gz"
    rows = json.loads(gzip.decompress(path.read_bytes()))
    _, graded = score(
        "choice", [{"response": x["generated_text"], "options": x["options"], "answer_idx": x["answer"]} for x in rows]
    )
    agreed = sum(line["correct"] == (x["pred"] == x["answer"]) for line, x in zip(graded, rows, strict=True))
    print(f"choice: {agreed} of {len(rows)}")
    assert agreed >= 0.98 * len(rows)
