import itertools
import platform
import random
import subprocess
import sys
import timeit

import pytest
import torch

import tiny
from arena_ray.engines.engine import EngineSetup, Request
from arena_ray.engines.transformers_engine import TransformersEngine
from arena_ray.models import kernels, packing
from arena_ray.models.decoder import UnsupportedModelError, hidden_states, load_decoder, make_ready
from arena_ray.models.packing import Pack
from arena_ray.models.source import Source
from stand_in import flash_attention

CPU = torch.device("cpu")
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 4.0},
    "phi3": {},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_and_cached_passes_equal_separate_eager_ones(tmp_path, family):
    folder = tiny.save_model(tmp_path, family, **FAMILIES[family])
    reference = tiny.stock(folder)
    reference.set_attn_implementation("eager")
    engine = TransformersEngine(EngineSetup(str(folder)))
    engine.load(reference.state_dict().items(), "base")
    draw = random.Random(0)
    sequences = [tuple(draw.choices(range(3), k=draw.randint(2, 12))) for _ in range(12)] + [(1, 2), (1, 2), (1, 2, 0)]
    for sequence, scores in zip(sequences, [x.logprobs for x in engine.score(sequences)], strict=True):
        torch.testing.assert_close(torch.tensor(scores), tiny.stock_logprobs(reference, sequence), atol=1e-4, rtol=0)
    requests = [Request(sequence, draw.randint(1, 9), (), 1.0, seed) for seed, sequence in enumerate(sequences)]
    for request, reply in zip(requests, engine.generate(requests), strict=True):
        expected = tiny.stock_logprobs(reference, request.prompt + reply.tokens)[-len(reply.tokens) :]
        torch.testing.assert_close(torch.tensor(reply.logprobs), expected, atol=1e-4, rtol=0)


def test_editing_one_sequence_leaves_the_other_and_a_prefix_is_laid_once(base):
    model = load_decoder(str(base), torch.float32, tiny.DEVICE)
    packs = [Pack([first, (1, 2, 9, 9)], tiny.DEVICE) for first in ((1, 2, 3, 4, 5), (1, 2, 6, 7, 8))]
    assert packs[0].tokens.tolist() == [[1, 2, 3, 4, 5, 9, 9]]
    assert torch.equal(*(hidden_states(model, pack)[pack.paths[1]] for pack in packs))


def with_qwens_biases(folder, dtype):
    """In the first layer of Qwen2.5 they reach 69 on queries and 175 on keys."""
    model = tiny.stock(tiny.save_model(folder, "qwen2", head_dim=128))
    for module, largest in (
        (model.model.layers[0].self_attn.q_proj, 69),
        (model.model.layers[0].self_attn.k_proj, 175),
    ):
        module.bias.data *= largest / module.bias.abs().max()
    return model.to(tiny.DEVICE, dtype)


DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_model_that_only_rounds_badly_is_accepted_and_left_as_it_was(tmp_path, dtype):
    model = with_qwens_biases(tmp_path, dtype)
    before = {name: x.clone() for name, x in model.state_dict().items()}
    assert tiny.distance(make_ready(model).state_dict(), before) == 0 and model.dtype == dtype


def test_a_real_model_is_accepted_in_bf16():
    folder = Source.find("HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac").folder()
    assert load_decoder(str(folder), torch.bfloat16, tiny.DEVICE).config._attn_implementation == "arena_packed"


FAULTS = {
    "a head that is scaled by a hundredth": ("lm_head", lambda output: 1.01 * output),
    "a layer that mixes in the token before": ("model.layers.1.mlp", lambda output: output + 0.1 * output.roll(1, 1)),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_model_that_is_not_causal_or_changes_its_heads_output_is_refused(tmp_path, fault, dtype):
    model, (module, change) = with_qwens_biases(tmp_path, dtype), FAULTS[fault]
    model.get_submodule(module).register_forward_hook(lambda module, inputs, output: change(output))
    with pytest.raises(UnsupportedModelError):
        make_ready(model)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_model_that_counts_positions_along_the_row_is_not_packed(tmp_path, dtype):
    model = with_qwens_biases(tmp_path, dtype)
    model.model.embed_tokens.register_forward_hook(
        lambda module, inputs, output: output + 0.002 * torch.arange(output.shape[1]).to(output)[:, None]
    )
    assert make_ready(model).config._attn_implementation != "arena_packed"


SEQUENCES = [(1, 2, *range(n, 3 * n)) for n in (3, 9, 20, 4)] + [(1, 2), (1, 2, 3, 4, 7), (5,)]


@pytest.mark.parametrize("family", ["llama", "mistral", "granite"])
def test_what_is_asked_of_the_variable_length_kernel_gives_stock_transformers_states(tmp_path, family, monkeypatch):
    folder = tiny.save_model(tmp_path, family, **FAMILIES[family])
    model, reference = load_decoder(str(folder), torch.float32, CPU), tiny.stock(folder)
    monkeypatch.setattr(packing, "has_varlen_kernel", lambda value: True)
    monkeypatch.setattr(packing, "varlen_attn", flash_attention)
    hidden = hidden_states(model, pack := Pack(SEQUENCES, CPU))
    for sequence, path in zip(SEQUENCES, pack.paths, strict=True):
        expected = reference.model(torch.tensor([sequence])).last_hidden_state[0]
        torch.testing.assert_close(hidden[path], expected, atol=1e-4, rtol=0)


def test_uneven_sequences_take_one_call_of_torchs_kernel_a_layer_each_way(base, monkeypatch):
    """Without a GPU, on the meta device, where the kernel checks its arguments and computes nothing."""
    device = tiny.DEVICE if tiny.GPU else torch.device("meta")
    model = load_decoder(str(base), torch.bfloat16, CPU).to(device)
    if not tiny.GPU:
        monkeypatch.setattr(packing, "has_varlen_kernel", lambda value: True)
    with torch.profiler.profile() as profile:
        hidden_states(model, Pack(SEQUENCES, device)).sum().backward()
    calls = {event.key: event.count for event in profile.key_averages()}
    assert calls["torch_attn::_varlen_attn"] == calls["torch_attn::_varlen_attn_backward"] == 2
    assert "aten::scaled_dot_product_attention" not in calls and not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("family", ["llama", "gemma2", "mistral"])
@pytest.mark.parametrize(("block", "fewest_queries"), [(1, 128), (8, 128), (96, 128), (1, 1), (8, 4), (96, 16)])
def test_any_trie_in_blocks_of_any_size_has_stock_transformers_states_and_gradients(
    tmp_path, family, block, fewest_queries, monkeypatch, onednn
):
    monkeypatch.setattr(kernels, "_FEWEST_QUERIES", fewest_queries)
    monkeypatch.setattr(packing, "BLOCK_QUERIES", block)
    folder = tiny.save_model(tmp_path, family, **FAMILIES[family])
    model, reference = load_decoder(str(folder), torch.float32, CPU), tiny.stock(folder)
    reference.set_attn_implementation("eager")
    draw, sequences = random.Random(block), [()]
    for _ in range(16):
        stem = draw.choice(sequences)
        sequences.append((*stem[: draw.randint(0, len(stem))], *draw.choices(range(1, 9), k=draw.choice([1, 3, 20]))))
    pack = Pack(sequences := sequences[1:], CPU)
    found = hidden_states(model, pack)[torch.cat(pack.paths)]
    expected = torch.cat([reference.model(torch.tensor([x])).last_hidden_state[0] for x in sequences])
    gradients = [
        torch.autograd.grad(states.sin().mean(), owner.model.layers[0].self_attn.k_proj.weight)
        for states, owner in ((found, model), (expected, reference))
    ]
    torch.testing.assert_close([found, gradients[0]], [expected, gradients[1]], atol=1e-4, rtol=1e-3)


@pytest.fixture
def onednn(monkeypatch):
    """Also on a processor where it is the slower kernel."""
    monkeypatch.setattr(kernels, "USES_ONEDNN", torch.backends.mkldnn.is_available())


def test_the_fast_linear_has_the_value_and_gradients_of_torchs(onednn):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((1, 7, 300), (260, 300), (260,))]
    found, expected = (f(*inputs) for f in (kernels.linear, torch.nn.functional.linear))
    grads = [torch.autograd.grad(output.square().mean(), inputs) for output in (found, expected)]
    torch.testing.assert_close([found, grads[0]], [expected, grads[1]], atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_slice_of_the_hidden_states_costs_no_more_than_its_copy(onednn):
    last, head = torch.randn(32, 5, 256)[:, -1:], torch.randn(4096, 256)

    def seconds(x):
        return min(timeit.repeat(lambda: kernels.linear(x, head), number=1, repeat=5))

    assert seconds(last) < 10 * seconds(last.contiguous())
    torch.testing.assert_close(kernels.linear(last, head), last @ head.T, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("rows", [1, 5, 100])
@pytest.mark.parametrize("uses_onednn", {False, torch.backends.mkldnn.is_available()})
@torch.no_grad()
def test_the_kernel_for_decoding_gives_torchs_product(rows, uses_onednn, monkeypatch):
    monkeypatch.setattr(kernels, "USES_ONEDNN", uses_onednn)
    x, weight, bias = torch.randn(rows, 1, 256), torch.randn(300, 256), torch.randn(300)
    expected = torch.nn.functional.linear(x, weight, bias)
    for laid_out in (weight, weight.T.contiguous().T):
        torch.testing.assert_close(kernels.linear(x, laid_out, bias), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it measures glibc's heap")
def test_products_of_ever_new_shapes_do_not_fill_a_workers_memory():
    program = """
import psutil, torch
from arena_ray.models import allocator, kernels
allocator.keep_freed_memory()
weight, sizes = torch.ones(256, 576), []
for rows in range(1100, 0, -1):
    kernels._product(torch.ones(rows, 576), weight)
    sizes.append(psutil.Process().memory_info().rss / 2**20)
print(sizes[-1] - sizes[400])
"""
    assert float(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout) < 50


def test_an_adapters_products_are_torchs_whatever_their_strides(onednn):
    torch.manual_seed(0)

    def layouts(rows, columns):
        return torch.randn(rows, columns), torch.randn(columns, rows).T, torch.randn(rows, columns + 3)[:, :columns]

    for rows, inputs, outputs in itertools.permutations((1, 8, 37, 300), 3):
        for x, weight in itertools.product(layouts(rows, inputs), layouts(outputs, inputs)):
            torch.testing.assert_close(kernels.thin_linear(x, weight), x @ weight.T, atol=1e-4, rtol=1e-4)
