"""Problems that `reasoning-gym` makes up on the spot, as in `reasoning-gym:chain_sum`."""

import json
from collections.abc import Iterator
from importlib.util import find_spec

from arena_ray.errors import InputError, cause, unknown
from arena_ray.tasks.row import FileFacts, Row

PREFIX = "reasoning-gym:"
GRADER, ENTRY = "reasoning_gym", "gym_entry"
SIZE = 1000
TASKS = (
    *("acre", "aiw", "base_conversion", "basic_arithmetic", "caesar_cipher", "calendar_arithmetic", "chain_sum"),
    *("count_bits", "count_primes", "course_schedule", "decimal_chain_sum", "family_relationships"),
    *("fraction_simplification", "gcd", "gsm_symbolic", "isomorphic_strings", "knights_knaves", "largest_island"),
    *("lcm", "leg_counting", "letter_counting", "maze", "number_format", "number_sequence", "prime_factorization"),
    *("products", "ransom_note", "rotten_oranges", "simple_equations", "spell_backward", "syllogism"),
    *("time_intervals", "word_sequence_reversal", "word_sorting", "zebra_puzzles"),
)
"""Their scorers only compare text and numbers. Some others run the reply as Python, and so no other is allowed."""


def require_allowed(task: str) -> None:
    if task not in TASKS:
        raise unknown("reasoning-gym task", task, TASKS)
    if find_spec("reasoning_gym") is None:
        raise InputError(f"{PREFIX}{task} needs reasoning-gym, which is not installed: pip install '.[gym]'")


def rows(task: str, config: str | None) -> Iterator[Row]:
    """`config` holds the task's options, as in `max_terms=3,size=500`. The same options give the same problems."""
    from reasoning_gym import create_dataset

    try:
        pairs = (option.split("=") for option in config.split(",")) if config else ()
        options = {"size": SIZE, "seed": 0} | {name.strip(): json.loads(value) for name, value in pairs}
        problems = create_dataset(task, **options)
    except (ValueError, TypeError, AssertionError) as error:
        raise InputError(f"{PREFIX}{task} cannot take the options `{config}`: {cause(error)}") from error
    facts = FileFacts()
    for number, problem in enumerate(problems, 1):
        entry = json.dumps({"task": task, "answer": problem["answer"], "metadata": problem["metadata"]}, default=str)
        cells = {"question": problem["question"], "answer": problem["answer"], ENTRY: entry}
        yield Row(cells, f"{PREFIX}{task}, problem {number}", facts)
