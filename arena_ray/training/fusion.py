"""Fusing a step's memory-bound work with `torch.compile`: norms, rotary, SwiGLU, the adapter's sums and the logits.

Each decoder layer is compiled around its attention, for any number of tokens. So all layers share one compilation, and
no new length causes another.
"""

from collections.abc import Sequence
from shutil import which
from typing import Any

import torch
from torch import nn

from arena_ray.hardware import this_machine
from arena_ray.models.decoder import is_packed
from arena_ray.models.layout import ModelLayout
from arena_ray.models.quantised import is_quantised
from arena_ray.training.head import logprobs_of, use_chunked_head

LEAST_SECONDS = 80
"""Compiling is taken to last a minute, and to save a quarter of a step. A run of so long at the peak rate repays it."""


def can_fuse(model: Any, zero: int) -> bool:
    """ZeRO's hooks, a 4-bit base, experts and hybrid layers have kernels of their own, and are left as they are."""
    return is_packed(model) and not (zero or is_quantised(model) or ModelLayout.of_model(model).experts)


def repays(flops: float, dtype: str, device: torch.device) -> bool:
    """Says whether one worker's share of a run is long enough. Triton needs a card from Ampere on, and a C compiler."""
    card = this_machine().card
    if device.type != "cuda" or card is None or not card.bf16_flops or not which("gcc"):
        return False
    return flops / card.flops(dtype) >= LEAST_SECONDS


def fuse(model: Any, layers: Sequence[nn.Module]) -> None:
    torch.compiler.reset()  # an earlier run's variants would count against the limit on recompiling
    for layer in layers:
        layer.forward = torch.compile(layer.forward, dynamic=True)
    use_chunked_head(model, torch.compile(logprobs_of, dynamic=True))


def compiler_errors() -> type[Exception]:
    """Returns the class of all that the compiler raises. Importing it takes a second."""
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException
