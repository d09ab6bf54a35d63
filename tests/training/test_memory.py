"""Predicted memory against the peak of a real pass on fake tensors of Qwen2.5-7B's shape."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

import own_method
import tiny
from arena_ray.methods import METHODS
from arena_ray.models import packing
from arena_ray.models.chat import Transcript
from arena_ray.models.layout import ModelLayout
from arena_ray.training import head, memory
from arena_ray.training.learner import Learner, Pass
from arena_ray.training.settings import Sft
from arena_ray.updates import Dense, LowRank, Rescaled, Rotation
from arena_ray.updates.merge import Merge
from live_bytes import LiveBytes

GIB, H100, TOKENS = 2**30, 79 * 2**30, 8192
BATCH = [Transcript((1, 2, n, *range(n - 3)), ((n // 8, n),)) for n in (4100, 2500, 1100, 496)]
SETTINGS = Sft(dtype="bfloat16", micro_batch_tokens=TOKENS)


def measured_peak(method, config, recomputed):
    """Of the weights, one pass with its gradients, and the two moments that AdamW would hold."""
    with FakeTensorMode(allow_non_fake_inputs=True), LiveBytes() as live:
        AttentionInterface.register("arena_packed", packing.attention)
        dtype = getattr(torch, method.weights_dtype(SETTINGS.dtype))
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=dtype)
        model.set_attn_implementation("arena_packed")
        learner = Learner(model, method, SETTINGS, 10)
        for number, layer in enumerate(model.model.layers):
            layer.gradient_checkpointing = number < recomputed
        moments = [torch.zeros_like(x) for x in 2 * tiny.trainable(model)]
        method.before_passes(model)  # KeepLoRA's first step is its largest
        for parameter in tiny.trainable(model):  # as from an earlier pass of the same step
            parameter.grad = torch.zeros_like(parameter)
        live.peak = live.now
        learner._pass(Pass(BATCH, lambda logprobs, chunk: -logprobs))
    del moments
    return live.peak, learner.trainable_params


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", head.CHUNK_LOGITS["cuda"])
    monkeypatch.setattr(packing, "has_varlen_kernel", lambda value: True)
    monkeypatch.setattr("arena_ray.models.kernels.USES_ONEDNN", False)
    monkeypatch.setattr(torch.nn.Module, "to", lambda module, *_, **__: module)  # it cannot move fake tensors


# PiSSA and MiLoRA start from a decomposition, which needs values. Then they train as LoRA does.
CASES = {name: kind() for name, kind in METHODS.items() if name not in ("pissa", "milora")}
OTHERS = [METHODS["lora"](dropout=0), METHODS["oft"](block_size=128), METHODS["dora"](), own_method.RandomRow()]


@pytest.mark.cluster  # with the slow tests
@pytest.mark.parametrize("name", CASES)
def test_the_prediction_bounds_the_peak_closely_and_an_adapter_fits_an_h100(as_on_a_gpu, name):
    method, layout = CASES[name], ModelLayout.of_config(tiny.QWEN_7B)
    needs = memory.footprint(layout, method, SETTINGS, method.count(layout), TOKENS)
    recomputed = needs.layers_to_recompute(H100)
    peak, _ = measured_peak(method, tiny.QWEN_7B, recomputed)
    assert peak <= needs.peak(recomputed) <= 1.2 * peak
    assert (peak + memory.SLACK_BYTES < H100) == (name != "full")


@pytest.mark.parametrize("method", OTHERS, ids=type)
@pytest.mark.parametrize("recomputed", [0, 4])
def test_it_bounds_the_peak_with_none_or_all_recomputed_and_for_a_method_of_ones_own(as_on_a_gpu, method, recomputed):
    config = tiny.QWEN_7B | {"num_hidden_layers": 4}
    peak, trainable = measured_peak(method, config, recomputed)
    assert peak <= memory.footprint(ModelLayout.of_config(config), method, SETTINGS, trainable, TOKENS).peak(recomputed)


@pytest.mark.parametrize("form", ["low rank", "rescaled", "rotation", "dense"])
def test_merging_the_largest_tensor_takes_little_more_than_its_result(form):
    """The meta device stands for the GPU. Beside vLLM, a card of 24 GB has about 3 GiB left."""
    rows, columns = tiny.QWEN_7B["vocab_size"], tiny.QWEN_7B["hidden_size"]
    weight = torch.zeros((), dtype=torch.bfloat16).expand(rows, columns)
    low_rank = LowRank(torch.zeros(rows, 8), torch.zeros(8, columns))
    update = {
        "low rank": low_rank,
        "rescaled": Rescaled(low_rank, torch.ones(rows)),
        "rotation": Rotation(torch.zeros(columns // 32, 496), (2.0, 2.0, 2.0, 1.0)),
        "dense": Dense.ending_at(weight).scale(0.5),
    }[form]
    with LiveBytes(lambda tensor: tensor.is_meta) as live:
        dict(Merge({"head": weight}, {"head": update}, torch.bfloat16, torch.device("meta")))
    assert weight.nbytes <= live.peak < weight.nbytes + 0.6 * GIB
