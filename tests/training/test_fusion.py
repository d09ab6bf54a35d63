"""The compiled step against the eager one, with the real compiler on this machine's device."""

from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters

import tiny
from arena_ray.doctor.specimen import random_rows
from arena_ray.training import fusion, sft
from arena_ray.training.settings import Sft
from stand_in import Gpu


def gradients(learner, rows):
    """Of one step, which moves nothing."""
    kept = []
    hook = learner.optimizer.adamw.register_step_pre_hook(
        lambda *_: kept.extend(x.grad.flatten().clone() for x in tiny.trainable(learner.model))
    )
    loss = sft.update(learner, [sft.Batch.of(rows)], 0.0)["loss"]
    hook.remove()
    return loss, torch.cat(kept)


def require_the_eager_step(folder, name, **options):
    eager, fused = (
        tiny.learner(folder, name, Sft(dtype="bfloat16", compile=compiles, **options)) for compiles in (False, True)
    )
    assert fused.is_fused and not eager.is_fused
    graphs = []
    for learner in (eager, fused):
        tiny.perturb(learner.model)
    for seed, tokens in enumerate((200, 333, 97, 512)):
        rows = random_rows(tokens, 256, seed)
        (expected_loss, expected), (loss, gradient) = gradients(eager, rows), gradients(fused, rows)
        assert loss == pytest.approx(expected_loss, rel=5e-3)
        assert torch.dist(gradient, expected) < 0.05 * expected.norm()
        graphs.append(counters["stats"]["unique_graphs"])
    assert graphs[0] > 0 and len(set(graphs)) == 1


@pytest.mark.cluster  # with the slow tests
def test_it_has_the_eager_steps_gradient_and_uneven_lengths_compile_nothing_more(base):
    require_the_eager_step(base, "lora")


@pytest.mark.parametrize("name", ["lora", "oft"])
def test_more_layers_compile_nothing_more(name, tmp_path, monkeypatch):
    """The layers are traced as ever. Only the making of kernels is left out, which takes minutes."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    graphs = []
    for layers in (2, 4):
        folder = tiny.save_model(tmp_path / str(layers), layers=layers)
        learner = tiny.learner(folder, name, Sft(dtype="bfloat16", compile=True))
        counters.clear()
        gradients(learner, random_rows(100, 256, 0))
        graphs.append(counters["stats"]["unique_graphs"])
    assert graphs[0] == graphs[1] > 0


def test_only_a_long_run_on_a_recent_gpu_repays_the_compiler(monkeypatch):
    def repays(tokens, device="cuda"):
        return fusion.repays(4 * 7.6e9 * tokens, "bfloat16", torch.device(device))

    Gpu(monkeypatch, "H100")
    assert repays(10**7) and not repays(10**6) and not repays(10**9, "cpu")
    Gpu(monkeypatch, "A10G")
    assert repays(10**6)
    Gpu(monkeypatch, "T4")
    assert not repays(10**9)
