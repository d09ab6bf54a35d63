"""Rewards as users of TRL, of verl and of this project write them. They import little, so they start at once."""

import json
import re


def near_nine(response, row):
    digits = re.findall(r"[0-9]", response)
    return -abs(int(digits[0]) - 9) / 10 if digits else None


def fails_on_half(response, row):
    if len(response.encode()) and response.encode()[0] % 2:
        raise ValueError("an odd reply")
    return sum(response.encode()) % 7


def nan_on_half(response, row):
    return float("nan") if sum(response.encode()) % 2 else sum(response.encode()) % 7


def never(response, row):
    return 0


def thinks(response, row):
    return response.startswith("<think>")


def how_it_was_written(response, row):
    return {"score": response.answer == "7", "tokens": response.tokens, "cut": response.is_cut_off}


def formats_its_row(response, row):
    return json.loads(json.dumps(row))["Topic"] == "{Topic}".format(**row) == row["topic"] == response


def one_argument(response):
    return 1


def trl_letters(completions, **kwargs):
    """As TRL's examples are written for chats."""
    texts = [completion[0]["content"] for completion in completions]
    return [float(len(re.findall("[a-z]", text))) for text in texts]


def trl_length(prompts, completions, completion_ids, **kwargs):
    return [-abs(len(ids) - 2) for ids in completion_ids]


async def trl_by_topic(completions, Topic, trainer_state, **kwargs):
    return [
        text.count("7") + trainer_state.global_step if x == "sums" else None
        for text, x in zip(completions, Topic, strict=True)
    ]


def trl_wants_a_solution(completions, solution):
    return [0.0] * len(completions)


def trl_returns_one_number(completions, **kwargs):
    return 1.0


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    """As verl's examples are written."""
    digits = sum(map(str.isdigit, solution_str))
    return {"score": 100.0 * digits, "acc": str(ground_truth) in solution_str, "pred": solution_str[-1:]}


def verl_none(data_source, solution_str, ground_truth, extra_info=None):
    return None if "7" in solution_str else 1.0


def trl_adds(prompts, completions, **kwargs):
    sums = [sum(map(int, re.findall("[0-9]+", prompt[-1]["content"]))) for prompt in prompts]
    return [float(str(total) == reply[0]["content"]) for total, reply in zip(sums, completions, strict=True)]


def verl_equal(data_source, solution_str, ground_truth, extra_info=None):
    return float(solution_str == str(ground_truth))
