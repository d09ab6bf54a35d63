"""The fused adapters against stock peft's own layers."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tiny
from arena_ray.methods import METHODS

ADAPTERS = [(name, {}) for name in METHODS if name != "full"] + [("oft", {"exact": True})]
TOKENS = 37


def adapted(folder, name, options, fuse, dtype=torch.float32):
    model, method = tiny.stock(folder).to(dtype).to(tiny.DEVICE), tiny.method(name, **options)
    torch.manual_seed(0)
    method.prepare(model, 10)
    if fuse:
        method.fuse(model)
    return tiny.perturb(model).train()


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize(("name", "options"), ADAPTERS)
def test_logits_and_gradients_are_pefts_with_the_same_dropout_masks(families, name, options, dropout):
    options = options | ({"dropout": dropout} if "dropout" in METHODS[name].model_fields else {})
    found = []
    for fuse in (False, True):
        model = adapted(families["qwen2"], name, options, fuse)
        torch.manual_seed(3)
        logits = model(tiny.TOKENS.to(tiny.DEVICE)).logits
        found.append([logits, *torch.autograd.grad(logits.square().mean(), tiny.trainable(model))])
    for expected, fused in zip(*found, strict=True):
        assert torch.dist(fused, expected) < 1e-4 * expected.norm()


class Traffic(TorchDispatchMode):
    """Counts the bytes that operations read and write in tensors with a row for each token, and the casts of them."""

    bytes = casts = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        output = function(*arguments, **options or {})
        tensors = [x for x in tree_leaves((arguments, output)) if isinstance(x, torch.Tensor) and TOKENS in x.shape]
        if not (function.is_view or "view" in function.__name__):
            self.bytes += sum(x.nbytes for x in tensors)
            self.casts += bool(tensors) and function is torch.ops.aten._to_copy.default
        return output


@pytest.mark.parametrize(("name", "options"), ADAPTERS)
def test_in_bf16_no_activation_is_cast_and_far_fewer_bytes_move(base, name, options):
    counts = []
    for fuse in (False, True):
        layer = adapted(base, name, options, fuse, torch.bfloat16).model.layers[0].mlp.down_proj
        x = torch.randn(1, TOKENS, 96, dtype=torch.bfloat16, device=tiny.DEVICE, requires_grad=True)
        grad = torch.ones(1, TOKENS, 64, dtype=torch.bfloat16, device=tiny.DEVICE)
        with Traffic() as traffic:
            with torch.autocast(tiny.DEVICE.type, torch.bfloat16):
                output = layer(x)
            output.backward(grad)
        counts.append(traffic)
    peft, fused = counts
    assert fused.casts == 0 < peft.casts and fused.bytes < 0.6 * peft.bytes


def test_an_update_far_below_the_outputs_rounding_still_reaches_the_output(base):
    layer = adapted(base, "lora", {}, True, torch.bfloat16).model.layers[0].mlp.up_proj
    layer.lora_B["default"].weight.data *= 1e-3
    x = torch.randn(20_000, 64, generator=torch.Generator().manual_seed(0)).bfloat16().to(tiny.DEVICE)
    true = (x.float() @ layer.get_delta_weight("default").T).flatten()
    served = (layer(x).float() - layer.base_layer(x).float()).flatten()
    assert 0.9 < served @ true / (true @ true) < 1.1
