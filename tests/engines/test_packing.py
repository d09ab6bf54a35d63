import random

import pytest
import torch

import tiny
from actors import kernels
from actors.decoder import UnsupportedModelError, hidden_states, load_decoder, use_packing
from actors.engine import EngineSetup, Request
from actors.packing import Pack
from actors.transformers_engine import TransformersEngine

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
    for sequence, scores in zip(sequences, engine.score(sequences), strict=True):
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


def test_a_model_that_packing_would_change_is_refused(base):
    model = tiny.stock(base)
    model.lm_head.register_forward_hook(lambda module, inputs, output: 2 * output)
    with pytest.raises(UnsupportedModelError):
        use_packing(model)


def test_the_fast_linear_has_the_value_and_gradients_of_torchs():
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((1, 7, 300), (260, 300), (260,))]
    found, expected = (f(*inputs) for f in (kernels.linear, torch.nn.functional.linear))
    grads = [torch.autograd.grad(output.square().mean(), inputs) for output in (found, expected)]
    torch.testing.assert_close([found, grads[0]], [expected, grads[1]], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rows", [1, 5, 100])
@torch.no_grad()
def test_the_kernel_for_decoding_gives_torchs_product(rows):
    x, weight, bias = torch.randn(rows, 1, 256), torch.randn(300, 256), torch.randn(300)
    expected = torch.nn.functional.linear(x, weight, bias)
    torch.testing.assert_close(kernels.linear(x, weight, bias), expected, atol=1e-4, rtol=1e-4)
