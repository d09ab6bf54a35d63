"""Rows that are not independent: the holdout, the halves and the intervals."""

import csv
import random
import time
from collections import Counter

import numpy as np
import pytest

import tiny
from arena_ray import InputError
from arena_ray.analysis.intervals import Term, difference
from arena_ray.tasks.loading import Task
from arena_ray.tasks.sources import Locations
from arena_ray.tasks.task import BenchmarkSettings, Caps, DataSettings, selection_half


@pytest.fixture(scope="module")
def messages(real_data):
    """Of Banking77, each with its intent."""
    with (real_data / "support/banking77/test.csv").open(encoding="utf-8") as file:
        return random.Random(0).sample([(row["text"].strip(), row["category"]) for row in csv.DictReader(file)], 1000)


def sides(folder, rows, holdout, **settings):
    """The `family` of each training row, and of each held-out one."""
    task = Task(
        DataSettings(path=tiny.write_rows(folder / "rows.jsonl", rows), holdout=holdout, **settings), Locations()
    )
    examples = task.training_set(False).rows, task.benchmark(Caps()).questions
    return [[rows[int(x.origin.split()[-1]) - 1]["family"] for x in side] for side in examples]


TWINS = {
    "an order number": lambda text, n, draw: {"text": f"Order #{draw.randrange(10**6)}: {text}"},
    "a greeting": lambda text, n, draw: {"text": ["", "Hi, ", "Hello! "][n] + text},
    "a passage": lambda text, n, draw: {
        "context": f"{text} " * 5,
        "question": ["Who?", "What is asked?", "Is it urgent?"][n],
    },
}


@pytest.mark.parametrize("kind", TWINS)
def test_near_duplicates_stay_on_one_side(tmp_path, messages, kind):
    draw = random.Random(0)
    rows = [
        TWINS[kind](text, n, draw) | {"label": intent, "family": family}
        for family, (text, intent) in enumerate(messages[:300])
        for n in range(3)
    ]
    training, held = sides(tmp_path, rows, 180)
    assert len(held) >= 175 and np.mean([family in training for family in held]) <= 0.02


def test_an_instruction_that_all_rows_share_and_sums_of_one_form_join_nothing(tmp_path, messages):
    instruction = "You route the messages of a bank's customers to the team that can help them. Read the message below "
    instruction += "with care, and reply with the name of one team and nothing else.\n"
    routed = [{"text": instruction + text, "label": intent, "family": text} for text, intent in messages[:400]]
    sums = [{"question": f"What is the sum of {n} and {3 * n}?", "answer": 4 * n, "family": n} for n in range(400)]
    for rows in (routed, sums):
        task = Task(BenchmarkSettings(path=tiny.write_rows(tmp_path / "rows.jsonl", rows)), Locations())
        assert len(set(task.benchmark(Caps()).groups or range(400))) > 380


def test_group_by_names_a_column_and_a_file_of_a_few_templates_cannot_be_held_out(tmp_path, messages):
    rows = [{"text": text, "label": intent, "family": n // 8} for n, (text, intent) in enumerate(messages[:400])]
    training, held = sides(tmp_path, rows, 0.2, group_by="family")
    assert len(held) == 80 and set(held).isdisjoint(training)
    rows = [{"text": f"Order {n}: {text}", "label": intent} for n in range(50) for text, intent in messages[:4]]
    with pytest.raises(InputError, match="most rows are near-duplicates"):
        sides(tmp_path, rows, 40)


def test_a_groups_size_does_not_change_its_chance(tmp_path):
    shares = []
    for seed in range(8):
        rows = [
            {"text": f"{seed} {n}", "label": "xy"[n % 2] * 2, "family": n < 500, "thread_id": n // 10 if n < 500 else n}
            for n in range(1000)
        ]
        shares.append(np.mean(sides(tmp_path, rows, 200)[1]))
    assert np.mean(shares) == pytest.approx(0.5, abs=0.1)


def test_the_halves_split_no_group_and_intervals_cover_what_they_say(tmp_path):
    rows = [{"text": f"ask {n}", "label": "xy"[n % 2] * 2} for n in range(61) for _ in range(5 if n % 4 else 1)]
    found = Task(BenchmarkSettings(path=tiny.write_rows(tmp_path / "rows.jsonl", rows)), Locations()).benchmark(Caps())
    asked, half = [question.question for question in found.questions], selection_half(len(rows), found.groups)
    assert set(asked[:half]).isdisjoint(asked[half:]) and abs(half - len(rows) / 2) <= 3
    assert sorted(Counter(found.groups).values()) == sorted(Counter(asked).values())
    generator, groups = np.random.default_rng(0), np.array(found.groups)
    draws = [[{"x": 100.0 * (generator.random(len(rows)) < p)[groups][None]} for p in (0.7, 0.5)] for _ in range(1000)]
    for term, covered in (
        (Term("x", np.ones(len(rows)), groups=groups), (0.93, 0.98)),
        (Term("x", np.ones(len(rows))), (0, 0.8)),
    ):
        intervals = [difference(*pair, [term.between(half)]) for pair in draws]
        assert covered[0] <= np.mean([x.low <= 20 <= x.high for x in intervals]) <= covered[1]


def test_a_sweep_plans_its_groups(base, tmp_path):
    target = tiny.write_rows(tmp_path / "t.jsonl", [{"prompt": f"tell {n // 3}", "answer": 7} for n in range(15)])
    planned, _ = tiny.plan(tiny.sweep(base, tmp_path, target=[target]), tmp_path).arenas[0].benchmarks
    assert planned.groups == [n // 3 * 3 for n in range(15)] and planned.selection == 9


def test_training_rows_that_ask_a_scored_question_are_dropped_or_refused(base, tmp_path):
    def training(asked, *settings):
        target = tiny.write_rows(
            tmp_path / "t.jsonl", [{"prompt": f"Say {100 + n}", "answer": 7} for n in range(asked)]
        )
        (data,) = tiny.inputs(tiny.sweep(base, tmp_path, target=[target]), *settings).training_sets.values()
        return len(data.rows), [cause for cause, _ in data.dropped]

    assert training(3) == (13, ["that ask a scored question"] * 3)
    assert training(9, "protocol=release") == (16, [])
    with pytest.raises(InputError, match="9 of the 16 training rows ask a question that is scored"):
        training(9)


def test_a_cell_that_repeats_one_word_takes_linear_time(tmp_path):
    def seconds(words):
        rows = [
            {"text": "0 " * (words // (n + 1)) if n < 2 else f"ask {n}", "label": "xy"[n % 2] * 2, "family": 0}
            for n in range(20)
        ]
        task = Task(DataSettings(path=tiny.write_rows(tmp_path / "rows.jsonl", rows), holdout=4), Locations())
        started = time.process_time()
        task.training_set(False).apart_from([rows[1]["text"]])
        return time.process_time() - started

    assert seconds(10) > 0 and seconds(160_000) < 5
