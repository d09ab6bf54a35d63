"""The branches for a GPU, run on the stand-in with a tiny model."""

import gc

import pytest
import torch

import stand_in
import tiny
from arena_ray.engines import memory as engine_memory
from arena_ray.engines.engine import Request
from arena_ray.engines.transformers_engine import TransformersEngine
from arena_ray.models.weights import TensorFiles
from arena_ray.training import loop
from arena_ray.training.settings import Sft
from benchmarks import gpu_check
from benchmarks.gpu import TOY

pytestmark = pytest.mark.skipif(tiny.GPU, reason="`make gpu-check` runs these on the real one")


@pytest.fixture
def gpu(monkeypatch):
    card = stand_in.Gpu(monkeypatch, "A10G")
    with card.running():
        yield card


@pytest.fixture(scope="module")
def specimen(tmp_path_factory):
    gpu_check.random_model(TOY, "bfloat16").save_pretrained(folder := tmp_path_factory.mktemp("specimen"))
    return folder


@pytest.mark.parametrize(
    "mistake",
    [
        lambda here, there: there + here,
        lambda here, there: torch.cat([there, here]),
        lambda here, there: there.index_select(0, here.long()),
        lambda here, there: here[there.long()],
        lambda here, there: there * torch.tensor([1.0, 2.0]),
        lambda here, there: there.numpy(),
        lambda here, there: there.normal_(generator=torch.Generator()),
    ],
)
def test_the_stand_in_refuses_what_cuda_would(gpu, mistake):
    here, there = torch.ones(2), torch.ones(2, device="cuda")
    assert (there[here.long()] * here.sum()).is_cuda and there.cpu().is_cpu and here.to(there).is_cuda
    with pytest.raises((RuntimeError, TypeError), match="cuda"):
        mistake(here, there)


@pytest.mark.parametrize("name", tiny.SETTINGS)
def test_each_methods_step_takes_flash_attention_and_agrees_with_the_cpu(gpu, specimen, name):
    gpu_check.step_against_the_cpu(specimen, name, Sft(dtype="bfloat16", gradient_checkpointing=name == "lora"))
    assert gpu.flash_calls and gpu.operations


def watch_engines_and_trainers(monkeypatch, gpu):
    """Returns the engines that start, and the bytes on the card as each run starts."""
    engines, held = [], []
    start, new_learner = TransformersEngine.__init__, loop.new_learner
    monkeypatch.setattr(
        TransformersEngine, "__init__", lambda own, setup: (engines.append(setup), start(own, setup))[1]
    )
    monkeypatch.setattr(loop, "new_learner", lambda *given: (held.append(gpu.allocated), new_learner(*given))[1])
    return engines, held


def test_pilots_an_anchor_grpo_and_analysis_share_one_engine_that_sleeps_while_a_run_trains(
    gpu, base, tmp_path, monkeypatch
):
    engines, held = watch_engines_and_trainers(monkeypatch, gpu)
    pins, pin = [], TensorFiles.pin
    monkeypatch.setattr(TensorFiles, "pin", lambda files: (pins.append(files), pin(files)))
    described = tiny.sweep(base, tmp_path, algorithm=["sft", "grpo"], engine="transformers", variants=["interpolate"])
    described |= {"sft": {"lr": "auto", "steps": 8, "anchor": "kl"}, "lessons": {"prompt_tokens": 3, "reply_tokens": 2}}
    described["analysis"] = {"spectra": True, "layers": [0], "modules": ["q_proj"]}
    described["grpo"] |= {"steps": 2, "max_prompt_tokens": 64}
    described["eval"] |= {"probe_prompts": 2, "probe_tokens": 2, "max_tokens": 3, "limit": 4}
    results, _ = tiny.swept(described, tmp_path / "store", profile=None)
    assert [row.status for row in results.rows] == ["ok"] * 3 and results.spectra
    scorer, probe = engines
    assert scorer.dtype == probe.dtype == "bfloat16" and scorer.trainer_bytes
    weights = 2 * tiny.stock(base).num_parameters()
    assert len(held) > 4 and max(held) < weights / 10
    assert len(set(map(id, pins))) == 1 and gpu.flash_calls


def test_a_named_cpu_profile_leaves_the_gpu_alone(gpu, base, tmp_path):
    from arena_ray.config.schema import Resources
    from arena_ray.runners import started
    from arena_ray.work.graph import Graph

    store, plan = tiny.prepared(
        tiny.sweep(base, tmp_path, variants=["interpolate"]), tmp_path / "store", "train.steps=1"
    )
    with started("local", store, Resources(gpu=False)) as runner:
        runner.run(graph := Graph(store, plan.work))
    assert not any(graph.outcomes.values()) and gpu.peak == 0


REQUESTS = [Request((1, 2, *range(3 + seed, 40)), 4 + seed, temperature=1.0, seed=seed) for seed in range(16)]


def test_an_engine_that_runs_out_of_memory_goes_on_in_smaller_batches_with_the_same_replies(gpu, specimen):
    engine = gpu_check._engine(specimen, "float32")
    gc.collect()
    gpu.peak = resting = gpu.allocated
    expected = [reply.tokens for reply in engine.generate(REQUESTS)]
    gpu.limit = (resting + gpu.peak) // 2
    assert [reply.tokens for reply in engine.generate(REQUESTS)] == expected and gpu.shortages
    gpu.limit = resting + 100
    with pytest.raises(torch.OutOfMemoryError):
        engine.generate(REQUESTS)


def test_an_engines_batches_follow_the_memory_that_is_free(gpu, specimen):
    engine = gpu_check._engine(specimen, "bfloat16")

    def at_once():
        for request in REQUESTS:
            engine.submit(request)
        engine.step()
        running = engine._decoder.running
        engine.cancel()
        return running

    assert at_once() == len(REQUESTS)
    gpu.held_by_others += gpu.free - 2**20
    rows = at_once()
    assert 1 < rows * engine_memory.SHORTEST_ROW <= engine_memory.batch_tokens(engine._layout, 2, 2**20)
    gpu.limit = gpu.allocated + 2**20
    engine.generate(REQUESTS)
    assert rows < len(REQUESTS) and not gpu.shortages


def test_passes_shrink_and_layers_are_recomputed_as_the_gpu_fills(gpu, specimen):
    learner = gpu_check._learner(specimen, "lora", Sft(dtype="bfloat16"))
    assert learner._passes_for(100) == (8192, 0)
    gpu.held_by_others += gpu.free - 2 * stand_in.GIB - 2**23
    assert learner._passes_for(100) == (1024, 2)
    assert learner._passes_for(4000) == (512, 2)


def test_a_run_whose_step_cannot_be_compiled_goes_on_without(gpu, base, tmp_path, monkeypatch):
    def broken(function, **_):
        def call(*_, **__):
            raise loop.fusion.compiler_errors()("no kernel")

        return call

    monkeypatch.setattr(loop.fusion, "LEAST_SECONDS", 0)
    monkeypatch.setattr(torch, "compile", broken)
    described = tiny.sweep(base, tmp_path, engine="transformers")
    (asked,) = tiny.runs(described, tmp_path / "store", "train.steps=1", "train.compile=true", profile=None)
    with pytest.raises(Exception, match="no kernel"):
        asked.train()
    (default,) = tiny.runs(described, tmp_path / "store", "train.steps=1", profile=None)
    default.train()
    assert default.is_done()
