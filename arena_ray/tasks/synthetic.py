"""The built-in target tasks: generated rows, split by their content so that no test item occurs in training."""

import random
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from arena_ray.store.keys import seed_of

Cells = dict[str, Any]

_NAMES = ("Ana", "Ben", "Chloe", "Dev", "Elif", "Femi", "Greta", "Hugo", "Ines", "Jun", "Kofi", "Lena")
_THINGS = ("apples", "pencils", "stamps", "marbles", "shells", "books", "coins", "buttons", "cards", "candles")
_STORIES = {
    "+": (
        "{name} has {a} {things} and buys {b} more. How many {things} does {name} have now?",
        "{name} finds {a} {things} on Monday and {b} on Tuesday. How many {things} is that in all?",
    ),
    "-": (
        "{name} has {a} {things} and gives away {b}. How many {things} are left?",
        "{name} needs {a} {things} and already has {b}. How many more {things} are needed?",
    ),
    "*": (
        "{name} has {a} boxes with {b} {things} in each. How many {things} are there?",
        "{name} buys {a} {things} every day for {b} days. How many {things} is that?",
    ),
    "/": ("{name} shares {a} {things} equally among {b} friends. How many {things} does each friend get?",),
}

# What is measured, its unit, the ranges that are low, normal and high, and the words for low and high.
_FINDINGS = (
    ("heart rate", "beats a minute", (30, 52), (64, 94), (108, 170), "bradycardia", "tachycardia"),
    ("temperature", "degrees Celsius", (29, 34), (37, 37), (39, 42), "hypothermia", "fever"),
    ("systolic pressure", "mmHg", (55, 84), (102, 118), (150, 210), "hypotension", "hypertension"),
    ("fasting glucose", "mg/dL", (25, 54), (76, 96), (180, 420), "hypoglycemia", "hyperglycemia"),
    ("serum sodium", "mmol/L", (112, 129), (137, 143), (150, 168), "hyponatremia", "hypernatremia"),
    ("breathing rate", "breaths a minute", (4, 9), (13, 18), (26, 44), "bradypnea", "tachypnea"),
)


def _word_problem(draw: random.Random) -> tuple[object, Cells]:
    sign = draw.choice("++--**/")
    small, other = (
        (draw.randint(2, 12), draw.randint(2, 12)) if sign in "*/" else (draw.randint(2, 40), draw.randint(2, 40))
    )
    a, b, answer = {
        "+": (small, other, small + other),
        "-": (small + other, other, small),
        "*": (small, other, small * other),
        "/": (small * other, other, small),
    }[sign]
    story = draw.choice(_STORIES[sign]).format(name=draw.choice(_NAMES), things=draw.choice(_THINGS), a=a, b=b)
    reply = f"{a} {sign} {b} = {answer}. The answer is \\boxed{{{answer}}}."
    return (sign, sorted((a, b))), {"question": story, "response": reply, "answer": answer}


def _clinical_case(draw: random.Random) -> tuple[object, Cells]:
    measure, unit, *ranges, low, high = draw.choice(_FINDINGS)
    level = draw.randrange(3)
    value = draw.randint(*ranges[level])
    age = draw.randint(20, 85)
    terms = (low, "a normal finding", high)
    other = draw.choice([term for finding in _FINDINGS for term in finding[-2:] if term not in terms])
    options = draw.sample([*terms, other], 4)
    letter = "ABCD"[options.index(terms[level])]
    question = f"A {age}-year-old patient has a {measure} of {value} {unit}. Which term describes this?"
    reply = f"That {measure} is {('low', 'normal', 'high')[level]}: {terms[level]}. The answer is \\boxed{{{letter}}}."
    return question, {"question": question, "options": options, "response": reply, "answer_idx": letter}


@cache
def _generate(make: Callable[[random.Random], tuple[object, Cells]], test: bool, count: int) -> tuple[Cells, ...]:
    draw = random.Random(seed_of(make.__name__, test))
    rows = dict[str, Cells]()
    while len(rows) < count:
        essence, row = make(draw)
        if (seed_of(essence) % 4 == 0) == test:
            rows[row["question"]] = row
    return tuple(rows.values())


def word_problems(test: bool) -> Iterator[Cells]:
    """One step of arithmetic. A test problem's sum occurs in no training problem, under any story."""
    return iter(_generate(_word_problem, test, 256 if test else 1024))


def word_problems_large() -> Iterator[Cells]:
    """The test problems of `word_problems`, and as many again."""
    return iter(_generate(_word_problem, True, 512))


def clinical(test: bool) -> Iterator[Cells]:
    """Naming one measurement. The cases are invented and are no medical advice."""
    return iter(_generate(_clinical_case, test, 256 if test else 1024))
