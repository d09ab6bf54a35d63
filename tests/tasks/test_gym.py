"""Problems and rewards from the real reasoning-gym."""

import inspect
import re

import pytest

import tiny
from arena_ray import InputError
from arena_ray.tasks import gym
from arena_ray.tasks.graders import Grader

reasoning_gym = pytest.importorskip("reasoning_gym")


@pytest.mark.parametrize("task", gym.TASKS)
def test_an_allowed_task_runs_no_reply_and_marks_only_its_own_answers_right(task):
    scorer = inspect.getsource(reasoning_gym.get_score_answer_fn(task))
    assert not re.search(r"\b(eval|exec|parse_expr|sympify)\b", scorer)
    grader = Grader.named(gym.GRADER)
    for row in gym.rows(task, "size=3"):
        gold, answer = grader.gold(row), row["answer"]
        for reply in (
            answer,
            f"Let me see.\nThe answer is {answer}",
            f"<think>7 or 8</think><answer>{answer}</answer>",
        ):
            assert grader.score(reply, gold) == 1, reply
        assert grader.score("I do not know.", gold) == 0


def test_a_number_that_only_contains_the_answer_earns_nothing():
    (row,) = gym.rows("gcd", "size=1")
    grader = Grader.named(gym.GRADER)
    assert [grader.score(f"It is {x}{row['answer']}.", grader.gold(row)) for x in ("", "1", "-")] == [1, 0, 0]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("reasoning-gym:n_queens", "reasoning-gym task 'n_queens'"),
        ({"path": "reasoning-gym:gcd", "config": "most=3"}, "cannot take the options `most=3`"),
    ],
)
def test_a_task_that_runs_replies_and_a_wrong_option_are_refused(base, data, message):
    with pytest.raises(InputError, match=message):
        tiny.inputs({"model": str(base), "data": data, "algorithm": "grpo"})


def test_a_task_is_a_sweeps_data_with_held_out_problems(base, cli):
    options = "--model", base, "--algorithm", "grpo", "--set", "data.config=size=100,max_terms=2"
    status, said = cli("plan", "reasoning-gym:chain_sum", *options)
    assert status == 0 and re.search(r"chain_sum +grpo +80 +0 +reasoning_gym", said), said
    assert "20 rows are held out and graded by `reasoning_gym`" in said
