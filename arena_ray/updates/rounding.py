"""Stochastic rounding to 16 bits, with random numbers that are the same on every device and in every release.

Rounding to nearest takes a weight back to its base value whenever its change is under half a step of the dtype,
which erases most of a small update. Rounding up with a chance equal to the share of a step covered keeps it on average.
"""

import hashlib

import numpy as np
import torch
from torch import Tensor

_EXPONENT_BITS = 0x7FF << 52  # of a float64


def _uniforms(name: str, axis: str, count: int) -> Tensor:
    """The first `count` of an endless list of numbers in (0, 1)."""
    words = np.frombuffer(hashlib.shake_128(f"{name}/{axis}".encode()).digest(4 * count), dtype="<u4")
    return torch.from_numpy((words + 0.25) / 2**32)


def dither(name: str, rows: range, columns: int, device: torch.device) -> Tensor:
    """[rows, columns], uniform on (0, 1), from a tensor's name and each value's index alone.

    A value is the fractional part of its row's number plus its column's. Any two are independent, which is all that
    the mean and variance of a product with the rounded weight depend on.
    """
    of_rows = _uniforms(name, "rows", rows.stop)[rows.start :].to(device)
    return (of_rows[:, None] + _uniforms(name, "columns", columns).to(device)).frac_()


def round_stochastically(values: Tensor, uniforms: Tensor, dtype: torch.dtype) -> Tensor:
    """Each float64 value becomes one of its two neighbours in `dtype`, and is their mean. One that it holds stays."""
    limits = torch.finfo(dtype)
    power_of_two = (values.view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
    step = power_of_two.clamp_(min=limits.smallest_normal).mul_(limits.eps)
    return (values / step).add_(uniforms).floor_().mul_(step).to(dtype)
