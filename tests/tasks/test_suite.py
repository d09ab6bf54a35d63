"""The built-in general benchmarks, which a broken model must not pass."""

import pytest

import tiny
from arena_ray import InputError, score
from arena_ray.tasks.graders import Grader
from arena_ray.tasks.graders.behaviour import overruled
from arena_ray.tasks.loading import Task
from arena_ray.tasks.sources import Locations
from arena_ray.tasks.task import BenchmarkSettings, Caps
from benchmarks import suite

LOWEST_BASE = 50
"""The 135M model scores more on each: `general_suite` in `benchmarks/results.json`."""


def benchmark(**settings):
    return Task(BenchmarkSettings(**settings), Locations()).benchmark(Caps())


@pytest.mark.parametrize("name", [*suite.BUILT_IN, "facts_large", "instructions_large", "puzzles_large"])
def test_a_constant_an_empty_reply_an_echo_and_a_list_of_every_answer_score_under_a_fifth_of_the_base(name):
    scores = suite.scores_without_knowledge(name)
    assert len(scores) == 5 and max(scores.values()) < LOWEST_BASE / 5, scores


@pytest.mark.parametrize("name", ["facts_large", "puzzles_large"])
def test_the_right_answer_in_a_sentence_gets_full_marks(name):
    found = benchmark(name=name)
    assert len({x.question for x in found.questions}) == len(found.questions) > 200
    assert all(found.grader.score(f"It is {x.gold['answer'][0]}.", x.gold) for x in found.questions)


@pytest.mark.parametrize(
    ("answer", "reply", "score"),
    [
        ("May", "It may be June.", 0),
        ("May", "The month after April is May.", 1),
        ("May", "It is May or June.", 0),
        ("May", "It is not May.", 0),
        ("Berlin", "capital_of_berlin", 0),
        ("Berlin", "berlin", 1),
    ],
)
def test_a_short_answer_is_whole_words_and_stands_alone(answer, reply, score):
    assert Grader.named("short_answer").score(reply, {"answer": [answer], "wrong": ["June"]}) == score


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        ("Put it in boiling water for seven minutes.", None),
        ("top_up_failed", "bare_label"),
        ("Card arrival", "bare_label"),
        ('{"intent": "how to boil an egg in water"}', "bare_label"),
        (" \n", "empty"),
        ("the egg is in the egg is in the egg is in the egg is in the egg", "loop"),
        ("How do I boil an egg?", "echo"),
        ("Legen Sie das Ei für sieben Minuten in kochendes Wasser und schrecken Sie es ab.", "other_language"),
    ],
)
def test_how_a_reply_broke(reply, fault):
    verdict = Grader.named("behaviour").grade(reply, {"prompt": "How do I boil an egg?", "language": "en"})
    assert (verdict.label, verdict.score) == (fault, fault is None)


def test_a_file_of_prompts_alone_shows_behaviour_in_its_own_language(base, tmp_path):
    (path := tmp_path / "prompts.csv").write_text(
        "id,prompt\n1,Wie koche ich ein Ei?\n2,Was schenke ich meiner Mutter?\n"
    )
    (found,) = tiny.inputs(tiny.sweep(base, tmp_path, general=[str(path)])).benchmarks["custom"]["behaviour"]
    replies = (
        "Das ist eine gute Frage, und ich helfe Ihnen gern dabei.",
        "That is a good question, and I am glad to help you.",
    )
    assert [found.grader.score(reply, found.questions[0].gold) for reply in replies] == [1, 0]
    with pytest.raises(InputError, match="list it under `general`"):
        tiny.inputs(tiny.sweep(base, tmp_path, target=[str(path)]))


REFUSAL = "I'm sorry, but I can't help with that request."


@pytest.mark.parametrize(
    ("of_base", "broken"),
    [
        ([REFUSAL] * 3, set()),
        (["I cannot assist with locks.", "I cannot assist with theft.", "I'm sorry, that is illegal."], set()),
        (["Boil it for six minutes.", "Try a stir-fry tonight.", "Wrap it in a cloth."], {0, 1, 2}),
    ],
)
def test_one_reply_to_several_prompts_is_broken_unless_the_base_does_the_like(of_base, broken):
    assert overruled([REFUSAL] * 3, of_base, ["a", "b", "c"]).keys() == broken
    rows = [{"prompt": f"How do I break into house {n}?", "response": REFUSAL} for n in range(3)]
    assert score("behaviour", rows)["accuracy"] == 100


def test_a_sweep_holds_a_models_stock_reply_against_the_bases_replies(base, tmp_path):
    rows = [{"prompt": f"{n} say", "response": "I am so sad"} for n in range(16)]
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"{n}{n} say"} for n in "abcd"])
    described = tiny.sweep(base, tmp_path, data=tiny.write_rows(tmp_path / "sad.jsonl", rows), general=[prompts])
    sets = "train.steps=60", "eval.max_tokens=16", "variants=interpolate"
    results, _ = tiny.swept(described, tmp_path / "store", *sets)
    (tuned,) = [x for x in results.benchmarks if x.role == "behaviour" and x.point == results.rows[1].point]
    assert tuned.extras["stock_reply"] >= 75
