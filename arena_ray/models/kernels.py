"""Faster matrix products on a CPU.

With AVX-512, those in fp32 go through oneDNN, which on AMD's processors is twice as fast as torch's default.
Those in bf16 go there anyway.
"""

import timeit
from collections.abc import Callable
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

USES_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_MIN_WEIGHT_SIZE = 2**16  # below this the call costs more than it saves
_FEW_ROWS = 64
_FEWEST_QUERIES, _MOST_KEYS = 128, 512  # with fewer the calls cost more, and with more the weights fill the memory


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _as_operand(x: Tensor) -> Tensor:
    """A matrix with no gaps between its rows. With a slice as its second operand, oneDNN is a thousand times slower."""
    return x.reshape(-1, x.shape[-1]).contiguous()


class _OneDnnLinear(torch.autograd.Function):
    """A linear layer's forward and backward products, by oneDNN."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _product(x, weight, bias).detach()  # else it is a view, to which an adapter may not add in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = grad.flatten(0, -2)
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            _product(grad, weight.T) if needs_x else None,
            _product(rows.T, _as_operand(x).T) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )


def _is_plain_fp32(x: Tensor, weight: Tensor) -> bool:
    return x.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def _is_large_fp32(x: Tensor, weight: Tensor) -> bool:
    fewest_rows = 2 if weight.is_contiguous() else 1  # for one row, torch's default reads a plain weight well
    return _is_plain_fp32(x, weight) and x.shape[:-1].numel() >= fewest_rows and weight.numel() >= _MIN_WEIGHT_SIZE


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, by the faster kernel."""
    if not _is_large_fp32(x, weight):
        return nn.functional.linear(x, weight, bias)
    if torch.is_grad_enabled() or x.shape[:-1].numel() > _FEW_ROWS:
        return (_OneDnnLinear.apply if USES_ONEDNN else nn.functional.linear)(x, weight, bias)
    product = _product if USES_ONEDNN else nn.functional.linear
    if not weight.is_contiguous():
        return product(x, weight, bias)
    # Both kernels repack their second operand, which in decoding had better be the few rows than the weight.
    output = product(weight, _as_operand(x))
    output = output.T.contiguous().view(*x.shape[:-1], -1)
    return output if bias is None else output + bias


def thin_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x W^T of matrices, with no gradient, where one of the three sizes is an adapter's rank."""
    if not (USES_ONEDNN and _is_plain_fp32(x, weight) and min(x.shape + weight.shape) > 1):
        return x @ weight.T
    return _product(x, weight if weight.T.is_contiguous() else weight.contiguous())


def add_linear_(output: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """output += x W^T, with the sum rounded once. All are matrices."""
    return output.add_(linear(x, weight)) if USES_ONEDNN and _is_large_fp32(x, weight) else output.addmm_(x, weight.T)


def suits_plain_attention(query: Tensor, key: Tensor) -> bool:
    """torch's fused attention multiplies by its default kernel. That loses most in the backward pass."""
    fits = len(query) == 1 and query.shape[2] >= _FEWEST_QUERIES and key.shape[2] <= _MOST_KEYS
    return USES_ONEDNN and fits and query.requires_grad and _is_plain_fp32(query, key)


def plain_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
    """softmax(Q K^T) V over [1, heads, tokens, width]. The heads that share a key are the rows of one product."""
    groups = query.reshape(key.shape[1], -1, query.shape[3])
    bias = torch.where(visible, 0.0, -torch.inf)
    bias = bias.repeat(query.shape[1] // key.shape[1], 1)
    outputs = []
    for queries, keys, values in zip(groups, key[0].contiguous(), value[0].contiguous(), strict=True):
        weights = _OneDnnLinear.apply(queries, keys, None).add_(bias).softmax(-1)
        outputs.append(_OneDnnLinear.apply(weights, values.T, None))
    return torch.cat(outputs).view(*query.shape[:3], -1)


@cache
def product_rate(dtype: str) -> float:
    """This processor's FLOP a second on a product of square matrices, with all of torch's threads."""
    size = 1024
    matrix = torch.ones(size, size, dtype=getattr(torch, dtype))
    return 2 * size**3 / min(timeit.repeat(lambda: linear(matrix, matrix), number=1, repeat=8))


def replace_forward(module: nn.Module, forward: Callable[..., Tensor]) -> None:
    """`forward` takes the module first. Bound as a method, it lets `torch.compile` use one compilation for all layers.

    The compiler tells any other callable by its identity, and would compile each layer anew until it gave up.
    """
    module.forward = MethodType(forward, module)


def _forward(module: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, module.weight, module.bias)


def use_fast_linear(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.is_cpu:
            replace_forward(module, _forward)


def lay_out_for_inference(model: nn.Module) -> None:
    """oneDNN reads a weight fastest column by column. Training cannot have that, as its backward pass reads rows."""
    for module in model.modules():
        if USES_ONEDNN and type(module) is nn.Linear and _is_plain_fp32(module.weight, module.weight):
            module.weight.data = module.weight.T.contiguous().T


def block_weights(model: nn.Module) -> None:
    """Has each bf16 linear module use a copy of its weight in oneDNN's own blocked layout, until `use_fast_linear`.

    Otherwise oneDNN makes that copy in every product, which for the few rows of decoding is a third of the time.
    """
    for module in model.modules():
        if USES_ONEDNN and type(module) is nn.Linear and module.weight.is_cpu and module.weight.dtype == torch.bfloat16:
            blocked = torch.ops.mkldnn._reorder_linear_weight(module.weight, _FEW_ROWS)
            module.forward = partial(_product, weight=blocked, bias=module.bias)  # type: ignore[method-assign]
