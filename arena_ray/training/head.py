"""The loss over supervised positions, with only one chunk of logits alive at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from arena_ray.models.decoder import logits

CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**28}

TokenLoss = Callable[[Tensor, slice], Tensor]
"""Gives the loss at each position from its `target_logprobs`. The slice places the chunk among a pass's positions."""


def target_logprobs(scores: Tensor, targets: Tensor) -> Tensor:
    """Of one target at each position, [n]. Of k distinct ones, [n, k + 1]: the last is of all other tokens together."""
    if targets.ndim == 1:
        return -torch.nn.functional.cross_entropy(scores, targets, reduction="none")
    others = scores.scatter(1, targets, torch.finfo(scores.dtype).min).logsumexp(1, keepdim=True)
    return torch.cat([scores.gather(1, targets), others], 1).log_softmax(1)


class _ChunkedLoss(torch.autograd.Function):
    """Each chunk's gradient is taken at once, so its logits are neither kept nor computed again."""

    @staticmethod
    def forward(ctx: Any, chunk_loss: Any, rows: int, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        head = [x if x is None else x.detach().requires_grad_(x.requires_grad) for x in (weight, bias)]
        trained = {i: x for i, x in enumerate(head) if x is not None and x.requires_grad}
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_grad = torch.empty_like(hidden)
        head_grads = {i: torch.zeros_like(x, dtype=torch.float32) for i, x in trained.items()}
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            with torch.enable_grad():
                states = hidden[chunk].detach().requires_grad_()
                loss = chunk_loss(states, *head, chunk)
            hidden_grad[chunk], *grads = torch.autograd.grad(loss, [states, *trained.values()])
            for summed, grad in zip(head_grads.values(), grads, strict=True):
                summed += grad
            total += loss.detach()
        ctx.grads = [hidden_grad, *(head_grads[i].to(weight.dtype) if i in trained else None for i in range(2))]
        return total

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(None if grad is None else grad.mul_(outer) for grad in ctx.grads)


def logprobs_of(
    config: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, temperature: float
) -> Tensor:
    """The `target_logprobs` of one chunk of hidden states."""
    scores = logits(config, hidden, weight, bias)
    return target_logprobs(scores if temperature == 1 else scores / temperature, targets)


def _forward(
    head: Any,
    of_a_chunk: Callable[..., Tensor],
    hidden: Tensor,
    targets: Tensor,
    temperature: float,
    token_loss: TokenLoss | None,
) -> Tensor:
    def logprobs(states: Tensor, weight: Tensor, bias: Tensor | None, chunk: slice) -> Tensor:
        return of_a_chunk(states, weight, bias, targets[chunk], temperature)

    rows = max(1, CHUNK_LOGITS[hidden.device.type] // len(head.weight))
    if token_loss is None:
        chunks = [slice(start, start + rows) for start in range(0, len(hidden), rows)]
        return torch.cat([logprobs(hidden[chunk], head.weight, head.bias, chunk) for chunk in chunks])

    def chunk_loss(states: Tensor, weight: Tensor, bias: Tensor | None, chunk: slice) -> Tensor:
        return token_loss(logprobs(states, weight, bias, chunk), chunk).sum()

    return _ChunkedLoss.apply(chunk_loss, rows, hidden, head.weight, head.bias)


def use_chunked_head(model: Any, of_a_chunk: Callable[..., Tensor] = logprobs_of) -> None:
    """Make `head(hidden, targets, temperature, token_loss)` give the summed loss, or without one the log-probabilities.

    It stays a call of the head's own module, since that is when ZeRO-3 gathers the weight.
    """
    head = model.get_output_embeddings()
    head.forward = partial(_forward, head, partial(of_a_chunk, model.config))
