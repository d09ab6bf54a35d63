import json
import os
import random
import subprocess
import sys
import time

import pytest

import tiny
from arena_ray.tasks.graders import Grader
from arena_ray.tasks.graders.functions import Function
from arena_ray.tasks.graders.response import Response
from arena_ray.tasks.grading_pool import GradingError, GradingPool
from arena_ray.tasks.row import Row

OPTIONS = {"A": "Aspirin", "B": "Nitrates", "C": "Heparin", "D": "Vitamin D", "I": "Iron"}


def grade(name, response, **row):
    grader = Grader.named(name)
    return grader.grade(response, grader.gold(Row(row)))


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        ("The answer is Nitrates. \\boxed{B}", "B"),
        ("\\boxed{B} since vitamin D is low", "B"),
        ("\\boxed{A} no, \\boxed{\\text{C. Heparin}}", "C"),
        ("The answer is A. On reflection the answer is (C).", "C"),
        ("**Answer:** **D**", "D"),
        ("The correct answer is:\n\nB. Nitrates", "B"),
        ("the answer is vitamin d.", "D"),
        ("The answer is (B).\n\nQuestion:\nAnother?\nThe answer is (A).", "B"),
        ("<think>\\boxed{A}</think>The answer is C", "C"),
        ("C", "C"),
        ("", None),
        ("The answer is (A) or (B).", None),
        ("\\boxed{B, C}", None),
        ("The answer is Not clear", None),
        ("The answer is A drug that I forget", None),
        ("I think it depends.", None),
        ("<think>\\boxed{A}", None),
        ("<answer>C</answer>", "C"),
        ("**C. Heparin**\n\nIt acts at once.", "C"),
        ("A. Aspirin\nB. Nitrates\nC. Heparin", None),
        ("\\boxed{Z}", None),
    ],
)
def test_choice_reads_what_was_stated_and_nothing_else(response, letter):
    verdicts = {option: grade("choice", response, options=OPTIONS, answer_idx=option) for option in OPTIONS}
    assert [option for option, verdict in verdicts.items() if verdict.score] == ([letter] if letter else [])
    assert verdicts["A"].answered == (letter is not None)


@pytest.mark.parametrize(
    ("response", "answer", "right"),
    [
        ("\\boxed{27}", 27.0, True),
        ("\\boxed{2700}", 27, False),
        ("\\boxed{0.27}", 27, False),
        ("so $\\boxed{\\frac{1}{2}}$ of 8", "0.5", True),
        ("\\boxed{3} or rather \\boxed{4}", "3", False),
        ("It makes 1200 dollars.", "3 * 400\n#### 1,200", True),
        ("The answer is 3/4", "0.75", True),
        ("\\boxed{25}", "025", True),
        ("\\boxed{7}\nQuestion: and now?\n\\boxed{8}", 7, True),
        ("\\boxed{1, 2}", 2, False),
        ("", 0, False),
    ],
)
def test_math(response, answer, right):
    assert grade("math", response, answer=answer).score == right


def test_model_text_is_never_evaluated(tmp_path, monkeypatch):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    grade("math", "The answer is 1+1", answer=2)
    monkeypatch.setattr("sympy.parsing.sympy_parser.eval_expr", lambda *_: pytest.fail("evaluated"))
    for response in (
        code,
        f"\\boxed{{{code}}}",
        f"The answer is ${code}$",
        f"\\boxed{{\\{{\\text{{{code}}}, 2\\}}}}",
        "The answer is (2+3)*7",
    ):
        assert grade("math", response, answer=99).score == 0
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "form",
    [
        "So the answer is {}.",
        "the answer is {} ",
        "The answer is: **{}**.\n",
        "So the answer is {}.\n\nQ: x\nA: the answer is no",
    ],
)
@pytest.mark.parametrize("target", ["(B)", "True", "-12", "] ) >", "apple pear", "invalid"])
def test_bbh_golds_score_under_harmless_changes_of_format(form, target):
    assert grade("bbh", form.format(target), target=target).score == 1
    assert grade("bbh", form.format({"invalid": "valid", "(B)": "(C)"}.get(target, "12")), target=target).score == 0
    assert not grade("bbh", target, target=target).answered
    assert grade("bbh", form.format(f"{target} or (C)"), target=target).score == 0


def test_nq_reads_the_first_line():
    verdicts = [
        grade("nq", x, answer=["The Beatles"])
        for x in ("The answer is Beatles.", "\nIt was the beatles!", "No.\nBeatles", "")
    ]
    assert [(x.score, x.extras["exact_match"], x.answered) for x in verdicts] == [
        (1, 1, True),
        (1, 0, True),
        (0, 0, True),
        (0, 0, False),
    ]
    assert [grade("nq", response, answer=["A+"]).score for response in ("Paris", "A+")] == [0, 1]


def test_ifeval_is_the_same_in_any_process_and_order_and_counts_hashes(tmp_path):
    rules = [
        ("keywords:letter_frequency", {"letter": "#", "let_frequency": 2, "let_relation": "at least"}),
        ("language:response_language", {"language": "it"}),
        ("length_constraints:number_sentences", {"num_sentences": 2.0, "relation": "at least", "keyword": None}),
        ("change_case:capital_word_frequency", {"capital_frequency": 1, "capital_relation": "at least"}),
    ]
    ids, arguments = zip(*rules, strict=True)
    rows = [
        {"prompt": "p", "instruction_id_list": ids, "kwargs": arguments, "response": x}
        for x in ("#one #two. OK.", "# a", "no ora", "la sole", "casa")
    ]
    found = []
    for seed in (1, 2):
        random.Random(seed).shuffle(rows)
        command = [
            sys.executable,
            "-c",
            "from arena_ray.cli import main; main()",
            "score",
            "ifeval",
            tiny.write_rows(tmp_path / "in.jsonl", rows),
        ]
        subprocess.run(
            [*command, "--out", tmp_path / "out.jsonl"], check=True, env=os.environ | {"PYTHONHASHSEED": str(seed)}
        )
        lines = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
        found.append({row["response"]: line["follow_instruction_list"] for row, line in zip(rows, lines, strict=True)})
    assert found[0] == found[1]
    assert [found[0]["#one #two. OK."][i] for i in (0, 2, 3)] == [True] * 3 and not found[0]["# a"][0]


def test_a_runaway_is_ended_on_time_and_counted_apart_from_a_wrong_answer():
    grader, started = Grader.named("own_graders:equal"), time.monotonic()
    with GradingPool(1, seconds=1) as pool:
        pool.submit(len, "").result()
        with pytest.raises(GradingError, match="died"):
            pool.submit(os._exit, 3).result()
        with pytest.raises(GradingError, match="no verdict within 1 s"):
            pool.submit(pow, 9, 9**9).result()
    assert time.monotonic() - started < 10
    with GradingPool(1, seconds=60) as pool:
        graded = grader.grade_all(pool, ["x", "no", "yes"], [{}, {"answer": "yes"}, {"answer": "yes"}])
    assert [(verdict.score, bool(error)) for verdict, error in graded] == [(0, True), (0, False), (1, False)]


def test_a_slow_import_does_not_count_against_the_limit(tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text("import time\ntime.sleep(1)\ndef grade(response, row):\n    return True\n")
    monkeypatch.syspath_prepend(tmp_path)
    with GradingPool(1, seconds=0.5) as pool:
        (value,) = pool.submit(Function.named("slow:grade", False).values, [Response.of("")], [{}]).result()
    assert value.score == 1
