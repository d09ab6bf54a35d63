"""Users' reward functions: how each kind is called, and what its values mean."""

import json
import random
from pathlib import Path

import pytest

import tiny
from arena_ray import InputError
from arena_ray.tasks.graders import TIME_LIMIT, Grader
from arena_ray.tasks.graders.kinds import reward_name, terms_of
from arena_ray.tasks.graders.response import Response
from arena_ray.tasks.grading_pool import GradingPool
from arena_ray.tasks.row import FileFacts, Row

ROW = Row({"prompt": "3 + 4", "topic": "sums", "answer": 7}, file=FileFacts(spellings={"topic": "Topic"}))


@pytest.fixture(scope="module")
def rewards():
    """Returns each reply's score, or the reason why it has none."""

    def of(names, replies, weights=None, row=ROW, whole=False):
        terms = [name if name == "math" else f"own_rewards:{name}" for name in names.split()]
        grader = Grader.named(reward_name(terms, weights)).for_file(row, False)
        graded = grader.grade_all(pool, replies, [grader.gold(row)] * len(replies))
        return [verdict if whole else error or verdict.score for verdict, error in graded]

    with GradingPool(1, TIME_LIMIT) as pool:
        yield of


@pytest.mark.parametrize("weight", [1, 0.5, -2])
def test_no_answer_never_ranks_above_an_answer(rewards, weight):
    draw = random.Random(0)
    for _ in range(10):
        answers = [str(draw.randint(0, 9)) for _ in range(draw.randint(1, 4))]
        *of_answers, of_none = rewards("near_nine", [*answers, "no digit"], [weight])
        assert of_none <= min(of_answers) and (of_none < min(of_answers) or min(of_answers) == 0)


def test_no_answer_does_not_win_by_another_term_of_the_sum(rewards):
    empty, *answers = rewards("near_nine trl_letters", ["", "9 abc", "9 abcd"], [1, -0.01])
    assert empty < min(answers)


LAYOUTS = {
    "columns": lambda n: {"Question": f"Add {n} and 1", "Target": str(n + 1)},
    "alpaca": lambda n: {"instruction": "Add", "input": f"{n} and 1", "output": str(n + 1)},
    "sharegpt": lambda n: {
        "conversations": [{"from": "human", "value": f"Add {n} and 1"}, {"from": "gpt", "value": str(n + 1)}]
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_prompt_as_it_is_asked_and_the_right_answer(base, tmp_path, layout):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", map(LAYOUTS[layout], range(10, 40)))
    described = {"model": str(base), "data": rows, "algorithm": "grpo", "grpo": {"start": None}}
    terms = "[own_rewards:trl_adds, own_rewards:verl_equal, math]"
    (data,) = tiny.inputs(described, f"grpo.reward={terms}").training_sets.values()
    right = str(int(data.rows[0].question.split()[1]) + 1)
    with GradingPool(1, TIME_LIMIT) as pool:
        graded = data.grader.grade_all(pool, [right, "0"], [data.rows[0].gold] * 2)
    assert [(verdict.score, error) for verdict, error in graded] == [(3, None), (0, None)]


def test_a_reward_sees_the_reasoning_the_length_and_a_cut_and_a_grader_sees_the_answer(rewards):
    reply = Response.of("<think>So.</think>7", [5, 6, 7], is_cut_off=True)
    assert rewards("thinks", [reply]) == [1]
    (verdict,) = rewards("how_it_was_written", [reply], whole=True)
    assert (verdict.score, verdict.extras) == (1, {"field_tokens": 3, "field_cut": 1})
    assert Grader.named("own_rewards:thinks").score(reply, {}) == 0


def test_a_row_is_a_dict_as_its_file_spells_it(base, tmp_path, rewards):
    assert rewards("formats_its_row", ["sums", "other"]) == [1, 0]
    (tmp_path / "rows.csv").write_text("Question,Topic\n" + "".join(f"ask {n},sums\n" for n in range(20)))
    described = {"model": str(base), "data": str(tmp_path / "rows.csv"), "algorithm": "grpo"}
    (data,) = tiny.inputs(described, "grpo.reward=own_rewards:formats_its_row").training_sets.values()
    assert data.grader.score("sums", data.rows[0].gold) == 1


def test_trls_functions_get_batches_in_the_form_that_they_take_and_none_means_that_one_does_not_apply(rewards):
    assert rewards("trl_letters", ["ab", "1", ""]) == [2, 0, 0]
    assert rewards("trl_length", [Response.of("a", [1, 2, 3, 4, 5]), Response.of("b", [1, 2])]) == [-3, 0]
    late = Response.of("77", step=10)
    assert rewards("trl_by_topic trl_letters", [late], [2, 1]) == [24]
    other = ROW.with_cells({"topic": "poems"})
    assert rewards("trl_by_topic trl_letters", ["77 a"], row=other) == [1]
    (verdict,) = rewards("trl_by_topic", ["77"], row=other, whole=True)
    assert (verdict.answered, verdict.reason) == (False, "every reward function returned None or NaN")


def test_verls_function_gets_its_arguments_and_its_dict_gives_curves_and_none_is_a_failure(rewards):
    (verdict,) = rewards("compute_score", ["it is 17"], whole=True)
    assert (verdict.score, verdict.extras) == (200, {"field_acc": 1})
    in_verls_layout = Row({"prompt": [], "data_source": "x", "reward_model": {"ground_truth": "5"}, "extra_info": {}})
    assert rewards("compute_score", ["5"], row=in_verls_layout, whole=True)[0].extras == {"field_acc": 1}
    failed, scored = rewards("verl_none", ["7", "8"])
    assert "not a number" in failed and scored == 1


def test_a_built_in_grader_can_be_a_term_of_the_sum(rewards):
    right, wrong = rewards("math thinks", ["<think>a</think>\\boxed{7}", "\\boxed{8}"], [1, 0.25], whole=True)
    assert (right.score, wrong.score, right.extras) == (1.25, 0, {"field_math": 1, "field_thinks": 1})


def test_a_sums_name_holds_its_terms_and_weights():
    terms = [("a.py:f", 1e-05), ("2d.py:g", -0.5), ("math", 1)]
    assert terms_of(reward_name(*zip(*terms, strict=True))) == terms and reward_name(["math"]) == "math"


@pytest.fixture
def problems(base, cli):
    Path("problems.csv").write_text("Problem,Topic\n" + "".join(f"Write {n} again,sums\n" for n in range(40)))
    return lambda *words: cli("plan", "problems.csv", "--model", base, *words)


def test_plan_calls_each_reward_of_a_list_and_plans_one_experiment(problems):
    Path("math.py").write_text("def score(response, row):\n    return len(response) / 4\n")
    status, said = problems("--reward", "math.py:score", "--reward", "own_rewards:compute_score", "--json")
    planned = json.loads(said)
    assert status == 0 and len(planned["trials"]) == 1 and planned["trials"][0]["algorithm"] == "grpo"
    ours, verls = planned["rewards"]
    assert "math.py:score gives 0.5 to the reply '42'" in ours and "in verl's form, gives 200" in verls


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["own_rewards:one_argument"], "takes (response), and must be one of f(response, row), TRL's"),
        (["own_rewards:trl_wants_a_solution"], "takes `solution`, and the rows have only Problem, Topic"),
        (["own_rewards:trl_returns_one_number"], "not a list with a reward for each completion"),
        (["own_graders:broken"], "fails on every sample reply"),
        (["gone.py:score"], "cannot import 'gone.py:score'"),
        (["own_rewards:never", "--set", "grpo.reward_weights=[1, 2]"], "2 reward_weights for 1 rewards"),
        (["own_rewards:never", "--algorithm", "sft"], "--reward is for GRPO"),
    ],
)
def test_a_reward_that_cannot_be_called_is_refused_by_plan(problems, words, message):
    status, said = problems("--reward", *words)
    assert status == 2 and message in " ".join(said.split()), said


def test_a_judge_cannot_be_a_term():
    with pytest.raises(InputError, match="cannot be one of several"):
        Grader.named(reward_name(["judge", "own_rewards:never"]))
