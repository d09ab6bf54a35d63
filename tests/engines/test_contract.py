"""One contract for both engines, against stock transformers."""

import weakref
from dataclasses import replace

import psutil
import pytest
import torch
from safetensors.torch import load_file

import tiny
from arena_ray.engines.engine import EngineSetup, Request
from arena_ray.engines.transformers_engine import TransformersEngine
from arena_ray.methods import METHODS
from arena_ray.models.source import Source
from arena_ray.models.weights import Weights
from arena_ray.training.settings import Grpo
from arena_ray.training.sft import Batch, update
from arena_ray.training.weight_sync import Link, Policy
from arena_ray.work.engines import EngineSpec
from arena_ray.work.generator import Generator

PROMPTS = [(tiny.BOS, *(x % 256 for x in range(10, 10 + n))) for n in (3, 40, 9, 3, 300)] + [(tiny.BOS, 99, 98)]


ON_TWO_RANKS = pytest.param(("vllm", 2), marks=pytest.mark.cluster, id="vllm on two ranks")


@pytest.fixture(scope="module", params=[("transformers", 1), ("vllm", 1), ON_TWO_RANKS], ids=lambda param: param[0])
def sampler(request, tmp_path_factory):
    kind, gpus = request.param
    if kind == "vllm":
        pytest.importorskip("vllm")
    folder = tiny.save_model(tmp_path_factory.mktemp("model"))
    (folder / "generation_config.json").write_text('{"repetition_penalty": 3.0, "top_k": 2, "top_p": 0.1}')
    spec = EngineSpec(kind, "float32", Source(str(folder)), True, 512, options='{"max_num_seqs": 77}', gpus=gpus)
    sampler = Generator(spec)
    sampler.folder = folder
    yield sampler
    if gpus > 1:
        workers = psutil.Process().children()
        sampler.close()
        assert len(psutil.wait_procs(workers, timeout=20)[0]) >= gpus
    elif kind == "vllm":  # which freezes the heap, so that only a shutdown frees its weights
        weights = [
            weakref.ref(weight) for weight in sampler.engine._llm.apply_model(lambda model: model)[0].parameters()
        ]
        sampler.close()
        assert not any(weight() is not None and weight().numel() for weight in weights)


@pytest.fixture
def engine(sampler):
    sampler.engine.load(load_file(sampler.folder / "model.safetensors").items(), "base")
    return sampler.engine


@pytest.fixture
def reference(base):
    return tiny.stock(base)


def test_greedy_replies_are_those_of_stock_generate(engine, reference):
    requests = [Request(prompt, 3 + 2 * number) for number, prompt in enumerate(PROMPTS)]
    for request, completion in zip(requests, engine.generate(requests), strict=True):
        expected = reference.generate(
            torch.tensor([request.prompt]), max_new_tokens=request.max_tokens, eos_token_id=263
        )
        assert request.prompt + completion.tokens == tuple(expected[0].tolist())
        assert (completion.truncated, completion.version) == (True, "base")


def test_a_request_joins_while_others_run_and_each_reply_comes_back_as_it_ends(engine):
    requests = [Request(PROMPTS[number], tokens, temperature=1.0) for number, tokens in enumerate((40, 3, 9, 2, 30))]
    alone = [engine.generate([request])[0] for request in requests]
    tickets = [engine.submit(request) for request in requests[:2]]
    ended = {}
    for request in requests[2:]:
        for _ in range(4):
            ended |= engine.step()
        tickets.append(engine.submit(request))
    while engine.is_busy:
        ended |= engine.step()
    assert [tickets.index(ticket) for ticket in ended][:3] == [1, 3, 2]
    for ticket, expected in zip(tickets, alone, strict=True):
        assert ended[ticket].tokens == expected.tokens
        assert ended[ticket].logprobs == pytest.approx(expected.logprobs, abs=1e-4)


def test_scoring_leaves_the_running_replies_alone_and_new_weights_end_them(engine, sampler):
    (expected,) = engine.generate([request := Request(PROMPTS[1], 12)])
    ticket = engine.submit(request)
    engine.step()
    engine.score(PROMPTS[:2])
    assert engine.step()[ticket].tokens == expected.tokens
    engine.submit(request)
    engine.step()
    engine.load(load_file(sampler.folder / "model.safetensors").items(), "again")
    assert not engine.is_busy and engine.generate([request])[0].tokens == expected.tokens


def test_more_sampled_prompts_than_one_pass_can_read_get_the_replies_of_their_own_seeds(engine):
    requests = [Request((seed, *PROMPTS[4]), 2, temperature=1.0, seed=seed) for seed in range(48)]
    together = engine.generate(requests)
    assert [x.tokens for x in together[::7]] == [engine.generate([request])[0].tokens for request in requests[::7]]


def test_a_reply_ends_with_its_stop_token_or_at_the_context(engine):
    (whole,) = engine.generate([Request(PROMPTS[1], 8, temperature=1.0)])
    stopped, cut = engine.generate([Request(PROMPTS[1], 8, (whole.tokens[2],), 1.0), Request((5,) * 510, 8)])
    assert (stopped.tokens, stopped.truncated) == (whole.tokens[: whole.tokens.index(whole.tokens[2]) + 1], False)
    assert (len(cut.tokens), cut.truncated) == (2, True)
    with pytest.raises(ValueError, match="does not fit the context"):
        engine.generate([Request((5,) * 512, 1)])


def test_scores_are_those_of_stock_transformers(engine, reference):
    for prompt, scores in zip(PROMPTS, [x.logprobs for x in engine.score(PROMPTS)], strict=True):
        torch.testing.assert_close(torch.tensor(scores), tiny.stock_logprobs(reference, prompt), atol=1e-4, rtol=0)


@pytest.mark.parametrize("start", [1, len(PROMPTS[4])])
def test_options_that_differ_in_their_last_token_read_their_prompt_once(engine, reference, start, monkeypatch):
    options, read = [(*PROMPTS[4], token) for token in range(150)], []
    if llm := getattr(engine, "_llm", None):
        generate = llm.generate
        monkeypatch.setattr(
            llm, "generate", lambda prompts, *x, **y: read.extend(prompts) or generate(prompts, *x, **y)
        )
    scores = engine.score(options, [start] * len(options))
    last = reference(torch.tensor([PROMPTS[4]])).logits[0, -1].log_softmax(-1).detach()
    torch.testing.assert_close(torch.tensor([x.logprobs[-1] for x in scores]), last[:150], atol=1e-4, rtol=0)
    expected = tiny.stock_logprobs(reference, options[-1])[start - 1 :]
    torch.testing.assert_close(torch.tensor(scores[-1].logprobs), expected, atol=1e-4, rtol=0)
    assert not llm or (len(read), llm.llm_engine.vllm_config.scheduler_config.max_num_seqs) == (2, 77)


def test_a_token_that_ties_for_the_likeliest_is_greedy(sampler, engine):
    (reply,) = engine.generate([Request(PROMPTS[0], 1)])
    weights, twin = load_file(sampler.folder / "model.safetensors"), tiny.VOCABULARY - 1
    weights["model.embed_tokens.weight"][twin] = weights["model.embed_tokens.weight"][reply.tokens[0]]
    engine.load(weights.items(), "tied")
    assert [x.greedy for x in engine.score([(*PROMPTS[0], x) for x in (*reply.tokens, 0)], [4, 4])] == [True, False]


@pytest.mark.parametrize("k", [3, 999])
def test_the_likeliest_tokens_are_those_of_stock_transformers(engine, reference, k):
    (scored,) = engine.score([PROMPTS[2]], [4], top_k=k)
    expected = reference(torch.tensor([PROMPTS[2]])).logits[0, 3:-1].log_softmax(-1).detach()
    tokens, logprobs = scored.top
    torch.testing.assert_close(logprobs, expected.topk(min(k, tiny.VOCABULARY)).values, atol=1e-4, rtol=0)
    torch.testing.assert_close(logprobs, expected.gather(1, tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize("temperature", [0.6, 1.0])
def test_sampled_logprobs_ignore_the_models_generation_config(engine, reference, temperature):
    for completion in engine.generate([Request(PROMPTS[0], 12, (), temperature, seed) for seed in range(4)]):
        expected = tiny.stock_logprobs(reference, PROMPTS[0] + completion.tokens, temperature)[-12:]
        torch.testing.assert_close(torch.tensor(completion.logprobs), expected, atol=1e-4, rtol=0)


def test_samples_follow_the_distribution_and_their_own_seed(engine, reference):
    requests = [Request(PROMPTS[0], 1, (), 0.3, seed) for seed in range(400)]
    drawn = torch.tensor([completion.tokens[0] for completion in engine.generate(requests)])
    chances = (reference(torch.tensor([PROMPTS[0]])).logits[0, -1] / 0.3).softmax(-1).detach()
    assert (drawn.bincount(minlength=len(chances)) / 400 - chances).abs().max() < 0.07
    longer = [replace(request, max_tokens=6, temperature=1.0) for request in requests[:6]]
    together = [completion.tokens for completion in engine.generate(longer)]
    assert len(set(together)) == 6
    assert [engine.generate([request])[0].tokens for request in longer] == together


def test_new_weights_reach_a_cached_prefix_and_a_tied_head_even_across_sleep(engine, reference):
    request = Request(PROMPTS[4], 4, temperature=1.0)
    engine.generate([request])
    engine.sleep()
    with pytest.raises(RuntimeError, match="no complete set of weights"):
        engine.generate([request])
    engine.load(((name, x.detach()) for name, x in tiny.perturb(reference, 0.1).named_parameters()), "tuned")
    (completion,) = engine.generate([request])
    expected = tiny.stock_logprobs(reference, request.prompt + completion.tokens)[-4:]
    torch.testing.assert_close(torch.tensor(completion.logprobs), expected, atol=1e-4, rtol=0)
    assert completion.version == "tuned"


def test_a_load_that_fails_leaves_the_engine_refusing_work(engine, sampler, monkeypatch):
    tensors = load_file(sampler.folder / "model.safetensors")
    if hasattr(engine, "_llm"):
        monkeypatch.setattr(engine._llm, "reset_prefix_cache", lambda: False)
        with pytest.raises(RuntimeError, match="prefix cache"):
            engine.load(tensors.items(), "stale cache")
        assert engine.version is None
    with pytest.raises(RuntimeError, match="lack"):
        engine.load([item for item in tensors.items() if "1.mlp.down" not in item[0]], "part")
    with pytest.raises(RuntimeError, match="no complete set of weights"):
        engine.score(PROMPTS)


@pytest.mark.parametrize("name", METHODS)
def test_after_an_update_and_a_sync_the_engine_is_the_trainer(sampler, name):
    learner, batch = (
        tiny.learner(sampler.folder, name, Grpo(), **{"rank": 16} if name in ("lora", "pissa") else {}),
        tiny.transcripts(),
    )
    policy, link = Policy(learner, Weights.of_model(sampler.folder), torch.float32), Link(sampler)
    before = learner.logprobs(batch)
    for step in (1, 2):
        link.send(policy.calls(f"before {step}", sampler.takes_disk_form))
        update(learner, [Batch.of(batch)], 1e-2)
    sent = link.send(policy.calls("1", sampler.takes_disk_form))
    scores = [x.logprobs for x in sampler.engine.score([one.tokens for one in batch])]
    found = torch.tensor([x[position - 1] for one, x in zip(batch, scores, strict=True) for position in one.supervised])
    assert (learner.logprobs(batch) - before).abs().max() > 5e-3
    torch.testing.assert_close(found, learner.logprobs(batch).cpu(), atol=1e-3, rtol=0)
    header = 150 * len(learner.optimizer.parameters)  # a name and a shape for each tensor
    size = 4 * learner.trainable_params + header
    assert (0.6 if name == "adalora" else 0.9) * (size - header) <= sent["sync_bytes"] <= size


def test_in_bf16_a_reply_is_that_of_the_last_weights_that_were_loaded(base, tmp_path):
    """An engine on a CPU decodes from a blocked copy of its weights, which must not outlive them."""
    engine = TransformersEngine(EngineSetup(str(base), "bfloat16"))
    prompt = (tiny.BOS, 10, 11, 12)
    for folder in (base, tiny.save_model(tmp_path, seed=1)):
        engine.load(load_file(folder / "model.safetensors").items(), str(folder))
        (reply,) = engine.generate([Request(prompt, 12, temperature=1.0)])
        expected = tiny.stock_logprobs(tiny.stock(folder), prompt + reply.tokens)[len(prompt) - 1 :]
        torch.testing.assert_close(torch.tensor(reply.logprobs), expected, atol=0.1, rtol=0)


def test_an_engine_serves_its_own_folder_only_if_that_has_every_weight(base, reference):
    engine = TransformersEngine(EngineSetup(str(base)))
    names = list(Weights.of_model(base))
    with pytest.raises(RuntimeError, match="lack 1 tensors"):
        engine.use_own_weights(names[1:], "own")
    engine.use_own_weights(names, "own")
    (scored,) = engine.score(PROMPTS[:1])
    assert scored.logprobs == pytest.approx(tiny.stock_logprobs(reference, PROMPTS[0]).tolist(), abs=1e-4)
