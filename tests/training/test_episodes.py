"""Episodes with tools and lagged rollouts, on a tiny model that has been taught to look now and then."""

import json
import random
import shutil
import subprocess
import sys
import time
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import own_environments
import pytest
import torch

import tiny
from arena_ray import InputError, load_results
from arena_ray.engines.engine import Request
from arena_ray.models.chat import Chat, Renderer
from arena_ray.models.source import Source
from arena_ray.models.weights import Weights
from arena_ray.tasks.graders import Grader
from arena_ray.tasks.graders.environment import tools_of
from arena_ray.tasks.graders.functions import ASKED
from arena_ray.tasks.graders.tool_call import calls_to
from arena_ray.training.episodes import openings_of
from arena_ray.training.graded_prompts import GradedPrompts
from arena_ray.training.learner import StoppedError
from arena_ray.training.sampler import SamplerLostError
from arena_ray.training.snapshots import stored_rollouts
from arena_ray.work.engines import EngineSpec
from arena_ray.work.generate import Generation
from arena_ray.work.generator import Generator

TOOLS = tools_of("own_environments:Safe")
LOOK = {"type": "function", "function": {"name": "look", "arguments": {}}}


def engine(model):
    return Generator(EngineSpec("transformers", "float32", Source(str(model)), True, 512))


@pytest.fixture(scope="module")
def sampler(looker):
    sampler = engine(looker)
    sampler.engine.load(Weights.of_model(looker).items(), "base")
    yield sampler
    sampler.close()


def openings(looker, name, count=24, max_tokens=40, max_turns=4, seconds=20, **row):
    grader = Grader.named(f"reward own_environments:{name}").in_environment(max_turns, seconds)
    chat = Chat(Source(str(looker)), Source(str(looker)))
    row = {"code": 4, ASKED: {"turns": [{"role": "user", "content": "code?", "tools": TOOLS}]}} | row
    request = Request((1,), max_tokens, Renderer(chat).stop, temperature=1.0)
    return openings_of(request, range(count), grader.environment, chat, row)


def played(sampler, *groups):
    ended = dict(sampler.play([opening for group in groups for opening in group]))
    return [ended[place] for place in sorted(ended)]


def with_calls(episodes):
    found = [episode for episode in episodes if episode.played.counts()["tool_calls"]]
    assert found
    return found


def test_an_episode_is_the_templates_chat_and_only_the_models_own_tokens_are_supervised(sampler, looker):
    episodes = played(sampler, openings(looker, "Curious"))
    renderer = Renderer(Chat(Source(str(looker)), Source(str(looker))))
    for episode in episodes:
        expected = tiny.stock_logprobs(tiny.stock(looker), episode.transcript.tokens)
        own = expected[[position - 1 for position in episode.transcript.supervised]]
        torch.testing.assert_close(torch.tensor(episode.logprobs), own, atol=1e-4, rtol=0)
        assert episode.played.values["Curious"][0] == bool(episode.played.counts()["tool_calls"])
    episode = next(x for x in with_calls(episodes) if x.response(renderer) == "4")
    turns = [{"role": "user", "content": "code?"}, *episode.played.turns]
    assert [turn["role"] for turn in turns] == ["user", "assistant", "tool", "assistant"]
    whole = renderer.tokenizer.apply_chat_template(turns, tools=TOOLS, return_dict=False)
    assert list(episode.transcript.tokens) == whole
    written = [renderer.decode(episode.transcript.tokens[slice(*span)]) for span in episode.transcript.spans]
    assert written == ["look()", "4"] and episode.played.shown() == "[call] look()\n[result] 4\n4"


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1"])
def test_a_tools_results_get_the_tokens_of_a_real_templates_chat(tmp_path, name):
    end = "<|eot_id|>" if "llama" in name else "<|im_end|>"
    tiny.save_tokenizer(tmp_path, tiny.real_template(name), eos=end, end=end)
    renderer = Renderer(Chat(Source(str(tmp_path)), Source(str(tmp_path))))
    count = 1 if "llama" in name else 2
    results = [("look", f"found {number}") for number in range(count)]
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": [LOOK] * count}]
    turns += [{"role": "tool", "name": tool, "content": text} for tool, text in results]
    whole = renderer.tokenizer.apply_chat_template(
        turns, add_generation_prompt=True, tokenize=False, enable_thinking=False
    )
    between = renderer.tokenizer.decode(renderer.after_calls(results))
    assert whole.endswith(end + between) and between.count("found") == count and "look" not in between


@pytest.mark.parametrize(
    ("reply", "calls"),
    [
        ('<tool_call>{"name": "find", "arguments": {"key": "7"}}</tool_call>', [("find", {"key": "7"})]),
        ('<tool_call>{"name": "other", "arguments": {}}</tool_call>', [("other", {})]),
        (
            "<function=find><parameter=key>7</parameter><parameter=n>7</parameter></function>",
            [("find", {"key": "7", "n": 7})],
        ),
        ('{"name": "Ann"}', []),
        ("print()", []),
        ('<think>find(key="a")</think>No.', []),
    ],
)
def test_calls_are_read_with_their_types_and_an_answer_is_not_taken_for_one(reply, calls):
    parameters = {"properties": {"key": {"type": "string"}, "n": {"type": "integer"}}}
    assert calls_to([{"function": {"name": "find", "parameters": parameters}}], reply) == calls


@pytest.mark.parametrize(("trouble", "told"), [("raises", "locked"), ("hangs", "took more than 0.2 s")])
def test_a_tools_error_goes_back_to_the_model_as_text(sampler, looker, trouble, told):
    for episode in with_calls(played(sampler, openings(looker, "Troubled", seconds=0.2, trouble=trouble))):
        assert told in episode.played.turns[1]["content"] and episode.played.tool_errors and not episode.played.crash


def test_a_crash_ends_only_its_own_episode(sampler, looker):
    groups = (openings(looker, "Troubled", trouble=trouble) for trouble in ("dies", "reset", ""))
    episodes = played(sampler, *groups)
    dying, unstarted, sound = episodes[:24], episodes[24:48], episodes[48:]
    assert {bool(x.played.crash) for x in dying} == {True, False} and not any(x.played.crash for x in sound)
    assert {x.played.crash for x in unstarted} == {"the environment crashed: OSError: no server"}


def test_a_tools_result_cannot_forge_a_turn(sampler, looker):
    for episode in with_calls(played(sampler, openings(looker, "Troubled", trouble="forges"))):
        if len(episode.transcript.spans) > 1:
            (_, start), (end, _) = episode.transcript.spans[:2]
            assert episode.transcript.tokens[start:end].count(tiny.END) == 1


def test_the_engine_goes_on_while_a_tool_is_slow(sampler, looker):
    slow, quick = (openings(looker, "Troubled", trouble=trouble) for trouble in ("slow", ""))
    ends = [(place < 24 and episode.played.counts()["tool_calls"] > 0) for place, episode in sampler.play(slow + quick)]
    assert any(ends) and ends == sorted(ends)


def test_turns_and_tokens_have_limits(sampler, looker):
    for episode in with_calls(played(sampler, openings(looker, "Curious", max_turns=1))):
        assert len(episode.transcript.spans) == 1 and episode.played.values["Curious"][0] == 1
    for episode in with_calls(played(sampler, openings(looker, "Curious", max_tokens=10))):
        assert episode.truncated and len(episode.transcript.tokens) - len(episode.prompt) <= 10


def test_a_group_meets_one_drawn_problem_which_repeats_and_coroutines_are_awaited(sampler, looker):
    first, again, other = ({x.prompt for x in played(sampler, openings(looker, "Dice", 3, n=n))} for n in (1, 1, 2))
    assert len(first) == 1 and first == again != other
    episode = with_calls(played(sampler, openings(looker, "Asynchronous")))[0]
    assert (episode.played.turns[1]["content"], episode.played.values["Asynchronous"][0]) == ("4", 3)


def described(looker, folder, **row):
    """Every row has the same prompt, as is usual where `reset` gets the problem."""
    draw = random.Random(0)
    rows = [{"prompt": "code?", "id": n, "code": draw.randrange(10)} | row for n in range(160)]
    sweep = tiny.sweep(looker, folder, algorithm="grpo", variants=["interpolate"])
    del sweep["target"]
    sweep["data"] = {"path": tiny.write_rows(folder / "safes.jsonl", rows), "holdout": 40}
    sweep["eval"] = {name: value for name, value in sweep["eval"].items() if name != "max_tokens"}
    sweep["general"] = [{"name": "facts", "limit": 4, "max_tokens": 4}]
    sweep["lessons"] = {"prompt_tokens": 4, "reply_tokens": 4}
    sweep["grpo"] |= {"environment": "own_environments:Safe", "reward": "own_environments:says_the_code"}
    sweep["grpo"] |= {"group_size": 8, "max_response_tokens": 24, "steps": 12, "lr": 3e-3}
    return sweep


@pytest.mark.parametrize(("method", "lag"), [("lora", 0), ("oft", 1)])
def test_a_model_learns_to_look_the_answer_up_and_is_scored_in_the_environment(looker, tmp_path, method, lag):
    sweep = described(looker, tmp_path) | {"methods": [{"name": method, **tiny.SETTINGS[method]}]}
    results, _ = tiny.swept(sweep, tmp_path / "store", f"grpo.lag={lag}")
    of_base, tuned = (row.target.value for row in results.rows)
    assert of_base < 30 and tuned > 80
    (ready,) = tiny.runs(sweep, tmp_path / "store", f"grpo.lag={lag}")
    history = history_of(ready)
    assert history[0]["turns"] < 1.6 < history[-1]["turns"] and max(x.get("logprob_gap", 0) for x in history) < 1e-4
    assert any("[result]" in x.response for x in stored_rollouts(ready.store, ready.run.checkpoint_name()))


def test_one_command_plays_an_environment_with_trls_reward_and_shows_its_crashes(looker, tmp_path, cli):
    shutil.copy(own_environments.__file__, "my.py")
    rows = [{"prompt": "code?", "code": n % 10, "n": n, "trouble": "dies" * (n % 4 == 0)} for n in range(40)]
    tiny.write_rows(Path("safes.jsonl"), rows)
    tiny.write_rows(Path("test.jsonl"), [{"prompt": "code?", "code": n} for n in range(10)])
    settings = "general=[facts]", "eval={limit: 4, everyday: false, probe_prompts: 0}", "target=[test.jsonl]"
    settings += ("grpo={steps: 3, lr: 1e-3, anchor: none, start: null, max_response_tokens: 24}",)
    flags = ["--model", looker, "--environment", "my.py:Troubled", "--reward", "my.py:trl_looked_once"]
    status, said = cli("sweep", "safes.jsonl", *flags, *(word for x in settings for word in ("--set", x)))
    assert status == 0 and "has the tools: look" in said and "the environment crashed" in said, said
    rollouts = load_results("safes", table="rollouts").to_pylist()
    assert {row["reward"] for row in rollouts if not row["error"]} >= {0, 2}
    assert {row["advantage"] for row in rollouts if row["error"]} == {0}
    assert max(load_results("safes", table="history")["environment_crashes"].to_pylist()) > 0


def test_an_episode_that_crashed_in_an_outage_is_played_again(looker, tmp_path, monkeypatch):
    outage = tmp_path / "outage"
    monkeypatch.setenv("OUTAGE", str(outage))
    sweep = described(looker, tmp_path) | {"methods": ["lora"], "algorithm": "sft", "grpo": {}}
    sweep |= {"data": tiny.sweep(looker, tmp_path)["data"], "train": sweep["train"] | {"steps": 1}}
    target = tiny.write_rows(tmp_path / "test.jsonl", [{"prompt": "code?", "code": n} for n in range(4)])
    sweep["target"] = [{"path": target, "environment": "own_environments:Flaky", "max_tokens": 12}]
    outage.touch()
    assert tiny.swept(sweep, tmp_path / "store", may_fail=True)[0].rows[0].status == "failed"
    outage.unlink()
    assert {row.target.value for row in tiny.swept(sweep, tmp_path / "store")[0].rows} == {100}


def test_a_changed_file_of_the_environments_has_its_episodes_played_again(looker, tmp_path, monkeypatch):
    monkeypatch.setenv("PAYMENT", str(payment := tmp_path / "payment"))
    sweep = described(looker, tmp_path) | {"methods": ["lora"], "algorithm": "sft", "grpo": {}}
    sweep |= {"data": tiny.sweep(looker, tmp_path)["data"], "train": sweep["train"] | {"steps": 1}}
    target = tiny.write_rows(tmp_path / "test.jsonl", [{"prompt": "code?", "code": n} for n in range(4)])
    sweep["target"] = [{"path": target, "environment": "own_environments:FromAFile", "max_tokens": 12}]
    for paid, is_played in (("0.25", True), ("0.25", False), ("0.5", True)):
        payment.write_text(paid)
        results, done = tiny.swept(sweep, tmp_path / "store")
        assert results.rows[0].target.value == 100 * float(paid)
        assert any(isinstance(piece, Generation) for piece in done) == is_played


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["grpo.reward=null"], "has no `get_reward`"),
        (["grpo.environment=own_environments:Undocumented"], "needs type hints and a docstring"),
        (["grpo.environment=own_environments:says_the_code"], "is not a class"),
        (["grpo.environment=own_environments:Path"], "no `reset` method"),
        (["grpo.environment=null", "grpo.reward=own_environments:trl_looked_once"], "needs episodes"),
        (["grpo.environment={name: 'own_environments:Safe', max_turns: 0}"], "max_turns"),
        (["algorithm=sft"], "would change nothing"),
        ([f"chat.template={json.dumps(tiny.TEMPLATE)}"], "leaves out its tools"),
        (["grpo.lag=1", "grpo.importance_correction=false"], "a lag needs"),
        (["grpo.lag=1", "resources.engine_gpus=2"], "only vLLM"),
        (["engine=vllm", "engine_options={tensor_parallel_size: 2}"], "resources.engine_gpus"),
    ],
)
def test_what_cannot_work_is_refused_before_any_work(looker, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        tiny.prepared(described(looker, tmp_path), tmp_path / "store", *settings)


def test_an_environment_that_fails_at_once_is_refused_with_its_error(looker, tmp_path):
    with pytest.raises(InputError, match="no server"):
        tiny.prepared(
            described(looker, tmp_path, trouble="reset"),
            tmp_path / "store",
            "grpo.environment=own_environments:Troubled",
        )


def history_of(ready):
    return ready.store.read_json_in(ready.run.checkpoint_name(), "arena.json")["history"]


def lagged(base, folder, method="lora", lag=2):
    sweep = tiny.sweep(base, folder, algorithm="grpo", methods=[{"name": method, **tiny.SETTINGS[method]}])
    settings = f"grpo.lag={lag}", "train.steps=7", "train.checkpoint_every=3", "grpo.reward=own_graders:checksum"
    (ready,) = tiny.runs(sweep, folder / "store", *settings, "train.lr=3e-3")
    return ready


class Mortal:
    """A sampler that comes late, or whose engine is lost in the middle of some of its shares."""

    def __init__(self, base, deaths=(), delay=0):
        self._deaths, self._ready_at = deaths, time.monotonic() + delay
        self._sampler = engine(base)
        self.versions = []

    def __getattr__(self, name):
        return getattr(self._sampler, name)

    def get_ready(self):
        time.sleep(max(0, self._ready_at - time.monotonic()))

    def play(self, openings):
        self.versions.append(self._sampler.engine.version)
        for number, ended in enumerate(self._sampler.play(openings)):
            if number == 2 and len(self.versions) in self._deaths:
                self._sampler.sleep()
                self._sampler._frozen = {}
                raise SamplerLostError
            yield ended


@pytest.mark.parametrize("method", ["vera", "full"])
def test_a_lagged_run_is_the_same_in_turn_on_engines_that_come_and_go_and_after_a_stop(base, tmp_path, method):
    in_turn, apart = (lagged(base, tmp_path / name, method) for name in ("in turn", "apart"))
    history = []
    in_turn.train(lambda step, steps, metrics, _: history.append(metrics), sampler=(alone := Mortal(base)))
    assert alone.versions == ["0", "0", "0", "1", "2", "3", "4"]
    assert max(x.get("logprob_gap", 0) for x in history) < 1e-4 < min(x["lag_gap"] for x in history[1:])
    with pytest.raises(ZeroDivisionError):
        apart.train(
            lambda step, *_: 1 / (step - 5), sampler=[Mortal(base, (2, 3)), Mortal(base, delay=1), Mortal(base, (1,))]
        )
    apart.train(sampler=[resumed := Mortal(base)])
    assert resumed.versions == ["3", "4"]
    # Engines that batch otherwise round otherwise. One step alone moves a weight by 3e-3.
    assert tiny.distance(tiny.weights(in_turn.checkpoint()), tiny.weights(apart.checkpoint())) < 1e-4


def test_a_lagged_run_repeats_and_resumes_bit_for_bit(base, tmp_path):
    whole, broken = (lagged(base, tmp_path / name, lag=1) for name in "ab")
    whole.train(sampler=[engine(base), engine(base)])
    with pytest.raises(ZeroDivisionError):
        broken.train(lambda step, *_: 1 / (step - 4), sampler=[engine(base), engine(base)])
    broken.train(sampler=[engine(base), engine(base)])
    assert tiny.distance(tiny.weights(whole.checkpoint()), tiny.weights(broken.checkpoint())) == 0


def test_an_outage_of_the_reward_is_not_saved_into_a_lagged_runs_state(base, tmp_path, monkeypatch):
    ready = lagged(base, tmp_path, lag=1)
    when_up = GradedPrompts.grade

    def grade(self, row, group, steps_taken, steps):
        samples = when_up(self, row, group, steps_taken, steps).result()
        graded = Future()
        graded.set_result([replace(x, reward=None, error="down") for x in samples] if steps_taken == 3 else samples)
        return graded

    with monkeypatch.context() as patch, pytest.raises(StoppedError, match="every reply of step 4"):
        patch.setattr(GradedPrompts, "grade", grade)
        ready.train(sampler=engine(base))
    ready.train(sampler=engine(base))
    assert len(history_of(ready)) == 7


def test_a_lagged_run_probes_with_a_reply_that_filled_the_context(base, tmp_path):
    settings = "grpo.lag=1", "train.steps=3", "grpo.max_response_tokens=200", "grpo.reward=own_graders:checksum"
    (ready,) = tiny.runs(tiny.sweep(base, tmp_path, algorithm="grpo"), tmp_path / "store", *settings)
    ready.train(sampler=Generator(EngineSpec("transformers", "float32", Source(str(base)), True, 32)))
    assert history_of(ready)[0]["truncated"] > 0.5


def test_with_a_lag_an_engine_with_stale_weights_still_stops_the_run(base, tmp_path, monkeypatch):
    sampler, sent = engine(base), []
    load = sampler.load_adapter
    monkeypatch.setattr(sampler, "load_adapter", lambda live, version: sent.append(live) or load(sent[0], version))
    sweep = tiny.sweep(base, tmp_path, algorithm="grpo")
    (ready,) = tiny.runs(sweep, tmp_path / "store", "grpo.lag=1", "train.lr=0.1", "grpo.reward=own_graders:checksum")
    with pytest.raises(StoppedError, match="max_logprob_gap"):
        ready.train(sampler=[sampler])


def test_an_episodes_process_is_forked_from_a_light_one():
    program = (
        "import sys, arena_ray.tasks.forking, arena_ray.tasks.graders.environment; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
