"""Real gold answers, dressed as models write them: every right one must score, and no wrong one."""

import csv
import json
import random
import re

import pytest
from sklearn.metrics import f1_score

import tiny
from arena_ray.tasks.graders import Grader
from arena_ray.tasks.loading import Task
from arena_ray.tasks.row import Row
from arena_ray.tasks.sources import Locations
from arena_ray.tasks.task import BenchmarkSettings, Caps

MARKED = [
    r"\boxed{@}",
    r"So $\boxed{@}$.",
    "The answer is:\n\\[\n\\boxed{@}\n\\]",
    "<answer>@</answer>",
    "Let me see.\n<answer>\n@\n</answer>",
    "<think>Perhaps the answer is ~.</think>\n\nThe answer is \\boxed{@}",
]
STATED = [
    "The answer is @.",
    "The answer is **@**.",
    "**Answer:** @",
    "Final answer: @",
    "The answer is `@`",
    "答案\uff1a@\u3002",
]
CHECKED = ["The answer is @.\n\nCheck: 3 + 4 = 7, as it should be.", "**The answer is @.**\n\nThat agrees with step 2."]
ALONE = ["@", "**@**", "@.", " @\n", "`@`", '"@"']
WIDE = {code: code + 0xFEE0 for code in range(0x21, 0x7F)}


def golds(real_data, name, count=40):
    found = Task(BenchmarkSettings(name=name), Locations(data_dir=real_data)).benchmark(Caps())
    return [question.gold for question in random.Random(0).sample(found.questions, count)]


def misgraded(grader, cases, forms):
    """Each case is a gold, its right spellings and its wrong ones."""
    grader, found = Grader.named(grader), []
    for gold, right, wrong in cases:
        for form in forms:
            for expected, spellings, others in ((1, right, wrong), (0, wrong, right)):
                for spelling in spellings:
                    reply = form.replace("~", others[0]).replace("@", spelling)
                    found += [(reply, gold)] * (grader.score(reply, gold) != expected)
    return found


def spellings_of(number):
    grouped = f"{number:,}"
    plain = [str(number), grouped, grouped.replace("-", "\u2212"), str(number).translate(WIDE)]
    return list(dict.fromkeys([*plain, *(grouped.replace(",", mark) for mark in (r"\,", "{,}", ",\\!", "\u202f"))]))


def test_numbers(real_data):
    numbers = [int(gold["answer"]) for gold in golds(real_data, "gsm8k", 12)] + [7250, -1_234_567]
    cases = [({"answer": str(x)}, spellings_of(x), [*spellings_of(x + 1)[::3], str(10 * x), str(-x)]) for x in numbers]
    forms = [
        *MARKED,
        *STATED,
        *CHECKED,
        "The answer is $@.",
        "The answer is $@$.",
        "The answer is \\(@\\)",
        "So 2 + 2.\n#### @",
    ]
    assert misgraded("math", cases, forms) == []


def test_formulas(real_data):
    formulas = [gold for gold in golds(real_data, "math500", 60) if "\\" in gold["answer"]]
    cases = [(gold, [gold["answer"]], ["12345"]) for gold in formulas]
    assert (
        len(cases) > 10
        and misgraded("math", cases, [*MARKED, *(x.replace("@", "$@$") for x in STATED + CHECKED)]) == []
    )


def test_options(real_data):
    def spelt(gold, letter):
        text = gold["options"][letter]
        return [letter, f"({letter})", f"{letter}. {text}", f"{letter}) {text}", letter.translate(WIDE)]

    cases = [
        (gold, spelt(gold, gold["answer_idx"]), spelt(gold, min(set(gold["options"]) - {gold["answer_idx"]})))
        for gold in golds(real_data, "medqa")
    ]
    forms = [
        *MARKED,
        *STATED,
        *CHECKED,
        *ALONE,
        r"\boxed{\text{@}}",
        "**@**\n\nIt fits the history.",
        "It fits.\n\n### @",
    ]
    assert misgraded("choice", cases, forms) == []


def test_bbh(real_data):
    def spelt(target):
        return [target, target[1]] if re.fullmatch(r"\([A-Z]\)", target) else [target]

    targets = [gold for gold in golds(real_data, "bbh", 120) if not re.search("[{}<>]", gold["target"])]
    cases = [(gold, spelt(gold["target"]), [*spelt("(Z)"), f"not {gold['target']}"]) for gold in targets]
    assert misgraded("bbh", cases, [*MARKED, *STATED, *CHECKED, r"\boxed{\text{@}}"]) == []


def test_short_answers(real_data):
    cases = [
        (
            gold,
            [gold["answer"][0], gold["answer"][-1].upper()],
            [f"not {gold['answer'][0]}", f"{gold['answer'][0]} or Oslo"],
        )
        for gold in golds(real_data, "nq_open")
    ]
    assert misgraded("exact", cases, [*MARKED, *STATED, *CHECKED, *ALONE, r"\boxed{\text{@}}"]) == []


def label_gold(answer, labels):
    grader = Grader.named("label")
    rows = [Row({"answer": label}) for label in (answer, *labels)]
    return grader.gold(rows[0].with_cells(grader.of_the_file(rows)))


def test_banking77s_labels(real_data):
    with (real_data / "support/banking77/test.csv").open(encoding="utf-8") as file:
        labels = sorted({row["category"] for row in csv.DictReader(file)})
    cases = []
    for label in labels:
        right = [label, label.replace("_", " ").title(), label.upper().replace("_", r"\_"), label.replace("_", "-")]
        kin = [other for other in labels if other != label and (label in other or other in label)]
        other = random.Random(label).choice([other for other in labels if other != label])
        cases.append((label_gold(label, labels), right, [other, *kin, f"{label} or {other}", ", ".join(labels)]))
    assert (
        misgraded(
            "label", cases, [MARKED[0], *MARKED[3:], STATED[1], CHECKED[0], *ALONE[:2], "I would say @, I think."]
        )
        == []
    )


@pytest.mark.parametrize(
    ("labels", "right", "wrong"),
    [
        (["safe", "unsafe"], ["Safe.", "It is safe"], ["unsafe", "not safe", "It isn't safe", "safely", ""]),
        (["no", "yes"], ["No", "**NO**"], ["I do not know", "yes and no", "nope"]),
        ([1.5, 15, 1], ["1.5", "1.50", "It is 1.5."], ["15", "1", "-1.5", "1.55", "11.5"]),
        (["C++", "C", "C#"], ["c++", "It is C++."], ["C", "C#", "C and C++"]),
        (["non-toxic", "toxic"], ["Non toxic", "non_toxic"], ["toxic"]),
        (["正面", "负面"], ["这是正面的"], ["负面", "不正面"]),
        (
            ["exchange_rate", "card_arrival"],
            ["This is about exchange rate.", "I'd file it under `exchange_rate` for now", "Intent: Exchange rate"],
            [
                "I'm sorry, I don't have access to the current exchange rate.",
                "The exchange rate is updated daily.",
                "What is the exchange rate?",
            ],
        ),
        (
            ["negative", "positive"],
            [
                "The charger did not work. Negative.",
                "It never came, so it is clearly negative",
                "This is a negative review.",
            ],
            ["It is not negative.", "Negative reviews hurt sales.", "Negative or positive"],
        ),
        (["1.10", "1.1", "2.0"], ["1.10", "It is 1.10."], ["1.1", "110"]),
        (["007", "7"], ["007"], ["7", "07"]),
        (["answer", "question"], ["answer", "The answer is: answer"], ["The answer is question"]),
    ],
)
def test_a_label_is_named_in_whole_words_and_alone(labels, right, wrong):
    assert misgraded("label", [(label_gold(labels[0], labels), right, wrong)], ["@"]) == []


def test_json_is_equal_after_parsing():
    right = ['{"b": [1, 2], "a": true}', '{ "a":true,\n"b":[1.0, 2] }']
    wrong = [
        '{"a": 1, "b": [1, 2]}',
        '{"a": true, "b": [2, 1]}',
        '{"a": true}',
        '{"x": ' + right[0],
        right[0] + ' {"a": 1}',
    ]
    gold = Grader.named("json").gold(Row({"answer": right[0]}))
    assert (
        misgraded("json", [(gold, right, wrong)], ["@", "```json\n@\n```", "Here it is: @ Anything else?", MARKED[4]])
        == []
    )


def test_a_tool_call_is_its_name_and_arguments_and_there_may_be_no_other():
    calls = [{"name": "f", "arguments": {"a": 1, "b": "x"}}, {"name": "g", "arguments": {}}]
    first, second = (f"<tool_call>{json.dumps(call)}</tool_call>" for call in calls)
    right = [first + second, f"Sure.\n{second}\n{first}", '[g(), f(b="x", a=1.0)]', json.dumps(calls)]
    wrong = [
        first,
        first + second * 2,
        first.replace("1", "true") + second,
        first.replace('"x"', '"X"') + second,
        "f g",
    ]
    assert misgraded("tool_call", [({"calls": calls}, right, wrong), ({"calls": []}, ["Hello!"], [first])], ["@"]) == []


@pytest.mark.parametrize("grader", ["math", "choice", "bbh", "nq", "exact", "label", "json"])
def test_a_think_block_that_is_opened_again_holds_no_answer(grader):
    answer = {"choice": "B", "json": "[12]"}.get(grader, "12")
    grader, said = Grader.named(grader), f"the answer is \\boxed{{{answer}}}"
    verdicts = [
        grader.grade(f"<think></think>{x}", grader.gold(Row({"answer": answer}))) for x in (said, f"<think>{said} but")
    ]
    assert [(verdict.score, verdict.answered) for verdict in verdicts] == [(1, True), (0, False)]


def test_macro_f1_and_confusions_stand_beside_accuracy(cli):
    draw = random.Random(0)
    pairs = [(draw.choice(["cat", "dog", "eel"]), draw.choice(["cat", "cat", "dog", "?"])) for _ in range(60)]
    _, said = cli("score", "label", tiny.write_rows("a.jsonl", [{"label": a, "response": b} for a, b in pairs]))
    found = json.loads(said)
    assert found["macro_f1"] == pytest.approx(
        100 * f1_score(*zip(*pairs, strict=True), labels=["cat", "dog", "eel"], average="macro")
    )
    worst = max({pair for pair in pairs if pair[1] not in (pair[0], "?")}, key=pairs.count)
    assert found["confusions"][0]["count"] == pairs.count(worst)


@pytest.mark.parametrize(
    ("grader", "row", "right", "wrong"),
    [
        (
            "math",
            {"answer": 7250},
            [
                "#### 1. Setup\nThe answer is 7250.",
                "<answer>7250 dollars</answer>",
            ],
            ["Sure. <think>It could be \\boxed{7250} but", "#### 7250. Setup\nThe answer is 1."],
        ),
        ("math", {"answer": 7250}, ["The answer is **7,250** dollars. Check: 7250/2 = 3625.", r"\boxed{7 250}"], ["7"]),
        ("math", {"answer": 0.000005}, [r"\boxed{5e-6}"], [r"\boxed{5e-7}"]),
        ("math", {"answer": "2e - 1"}, [r"\boxed{2e-1}"], [r"\boxed{0.2}"]),
        (
            "choice",
            {"options": ["iron", "lead", "tin", "zinc"], "answer": "C"},
            ["Answer: C\n\nIncorrect answer: A", "C) Tin is the metal.\nIt is Sn."],
            ["C. tin or D. zinc"],
        ),
        (
            "choice",
            {"options": ["iron", "tin", "lead", "vitamin C"], "answer": "B"},
            [
                "Die richtige Antwort ist B.",
                "答案是B选项",
                "b) tin",
                "B ist richtig",
                "Sn ist Zinn. Also wähle ich B.",
                "정답은 B입니다",
                "The answer is B, not C.",
            ],
            [
                "Die Antwort ist B oder C.",
                "答案是B或C",
                "B ou C",
                "Nicht B.",
                "B is wrong",
                "Plan B-2",
                "Is it B?",
                "b) tin or c) lead",
            ],
        ),
        ("choice", {"options": ["iron", "tin", "lead", "vitamin C"], "answer": "C"}, ["c) lead"], ["Take vitamin C."]),
        (
            "math",
            {"answer": "7.3 million"},
            ["7,300,000", "The answer is 7.3 million.", r"\boxed{7.3\text{ million}}"],
            ["7.3", "7.3 billion"],
        ),
        (
            "math",
            {"answer": "7.3"},
            ["The answer is 7.3 apples."],
            ["7.3 million", "The answer is 7.3 thousand.", "It is 7.3k."],
        ),
        (
            "math",
            {"answer": "5 mg"},
            ["5", "Take 5 milligrams.", r"\boxed{0.005\text{ g}}", "5mg"],
            ["5 g", "The answer is 5 ml.", "6 mg"],
        ),
        ("math", {"answer": "4:30"}, ["It ends at 4:30 pm.", r"\boxed{04:30}"], ["2:15", "4:03", "430"]),
        ("math", {"answer": "0.75"}, ["Final Answer: **3/4**"], ["Final Answer: **3/5**"]),
        (
            "math",
            {"answer": 7},
            ["Answer:\n1. Add 3 and 4.\n2. That makes 7"],
            ["Answer:\n1. Add 3 and 4.\n2. That makes 8"],
        ),
        (
            "math",
            {"answer": 1},
            ["Answer:\n1"],
            ["Answer:\n1. Add 3 and 4.\n2. That makes 7", "Answer:\n\n1) Think hard"],
        ),
        ("exact", {"answer": "__init__"}, ["`__init__`"], ["init"]),
        ("exact", {"answer": "cd .."}, ["cd .."], ["cd"]),
        ("json", {"answer": {"a": "```x```"}}, ['{"a": "```x```"}'], ["{}"]),
        ("json", {"answer": {"a": 1}}, ['{"a": 1}'], ['```{"a": 2}``` or ```{"a": 1}```']),
        (
            "tool_call",
            {"tool_calls": []},
            ["No need."],
            ['<tool_call>{"name": "f", "arguments": {"x": 1', '{"name": "f"}'],
        ),
        ("label", {"answer": "safe"}, ["safe"], ["This is not really safe", "I don't think it is safe.", "un-safe"]),
        ("label", {"answer": "no"}, ["No."], ["I have no idea"]),
    ],
)
def test_what_only_looks_like_an_answer(grader, row, right, wrong):
    assert misgraded(grader, [(Grader.named(grader).gold(Row(row)), right, wrong)], ["@"]) == []
