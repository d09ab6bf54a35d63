"""An adapted module's output for training, in the base's dtype. `x` is [tokens, in].

peft casts each activation to fp32 and back, and scales and adds in passes of their own. Here the small tensors are
scaled and cast instead, and what the adapter adds is accumulated inside a matrix product.
"""

from typing import Any

import torch
from torch import Tensor

from arena_ray.models.kernels import add_linear_, linear, thin_linear


def add_products(inner: Tensor, b: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """inner B^T + x W^T. The small term comes first: added to a product in bf16, it would be rounded away."""
    return add_linear_(thin_linear(inner, b), x, weight)


# A compiler would not add in place, and so would copy the small term. This operator hides the sum from it.
_whole_sum = torch.library.custom_op("arena_ray::add_products", add_products, mutates_args=())
_whole_sum.register_fake(lambda inner, b, x, weight: x.new_empty(x.shape[0], weight.shape[0]))


def _sum(inner: Tensor, b: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return (_whole_sum if torch.compiler.is_compiling() else add_products)(inner, b, x, weight)


class _LowRank(torch.autograd.Function):
    """x W^T + (d A^T) B^T, where d is `dropped`, or x if that is None."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dropped: Tensor | None, weight: Tensor, b: Tensor, a: Tensor) -> Tensor:
        source = x if dropped is None else dropped
        inner = thin_linear(source, a)
        ctx.save_for_backward(source if ctx.needs_input_grad[4] else None, inner, weight, b, a)
        return _sum(inner, b, x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        source, inner, weight, b, a = ctx.saved_tensors
        needs_x, needs_dropped, _, _, needs_a = ctx.needs_input_grad
        inner_grad = thin_linear(grad, b.T)
        x_grad = dropped_grad = None
        if needs_dropped:
            x_grad = linear(grad, weight.T)
            dropped_grad = thin_linear(inner_grad, a.T)
        elif needs_x:
            x_grad = _sum(inner_grad, a.T, grad, weight.T)
        a_grad = thin_linear(inner_grad.T, source.T) if needs_a else None
        return x_grad, dropped_grad, None, thin_linear(inner.T, grad.T).T, a_grad


def low_rank(x: Tensor, weight: Tensor, b: Tensor, a: Tensor, dropped: Tensor | None = None) -> Tensor:
    """x (W + BA)^T, with B [out, r] and A [r, in]. Where there is dropout, BA sees `dropped` in place of x."""
    return _LowRank.apply(x, dropped, weight, b.to(x.dtype), a.to(x.dtype))


def dropout(x: Tensor, share: float) -> Tensor | None:
    """None when nothing is dropped. The mask that is kept for the backward pass takes one byte a value."""
    return torch.native_dropout(x, share, True)[0] if share else None


def rotate(x: Tensor, offset: Tensor) -> Tensor:
    """x R for a block-diagonal R, from R - I as [blocks, size, size]."""
    blocks = x.unflatten(1, (-1, offset.shape[1]))
    moved = blocks.transpose(0, 1) @ offset.to(x.dtype)  # a batched product reads the blocks where they lie
    return (blocks + moved.transpose(0, 1)).flatten(1)


def grow(x: Tensor, growth: Tensor) -> Tensor:
    """x (1 + growth), column by column. bf16 could not hold a scale that is close to 1."""
    return torch.addcmul(x, x, growth.to(x.dtype))


def biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias
