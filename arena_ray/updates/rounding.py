"""Stochastic rounding to 16 bits, with random numbers that are the same on every device and in every release.

Rounding to nearest takes a weight back to its base value whenever its change is under half a step of the dtype,
which erases most of a small update. Rounding up with a chance equal to the share of a step covered keeps it on average.
"""

import hashlib

import numpy as np
import torch
from torch import Tensor

_EXPONENT_BITS = {torch.float64: (torch.int64, 0x7FF << 52), torch.float32: (torch.int32, 0xFF << 23)}
_FP32_STEPS = 2**12


def _uniforms(name: str, axis: str, count: int) -> Tensor:
    """The first `count` of an endless list of numbers in (0, 1)."""
    words = np.frombuffer(hashlib.shake_128(f"{name}/{axis}".encode()).digest(4 * count), dtype="<u4")
    return torch.from_numpy((words + 0.25) / 2**32)


def dither(name: str, rows: range, columns: int, like: Tensor) -> Tensor:
    """[rows, columns], uniform on (0, 1), from a tensor's name and each value's index alone.

    A value is the fractional part of its row's number plus its column's. Any two are independent, which is all that
    the mean and variance of a product with the rounded weight depend on.
    """
    of_rows = _uniforms(name, "rows", rows.stop)[rows.start :]
    of_columns = _uniforms(name, "columns", columns)
    if like.dtype == torch.float32:  # with more digits, adding one to a value that 16 bits hold could round up
        of_rows, of_columns = ((x * _FP32_STEPS).floor() / _FP32_STEPS for x in (of_rows, of_columns))
    return (of_rows.to(like)[:, None] + of_columns.to(like)).frac_()


def round_stochastically(values: Tensor, uniforms: Tensor, dtype: torch.dtype) -> Tensor:
    """Each value becomes one of its two neighbours in `dtype`, and is their mean. One that `dtype` holds stays."""
    limits = torch.finfo(dtype)
    integers, exponent_bits = _EXPONENT_BITS[values.dtype]
    power_of_two = (values.view(integers) & exponent_bits).view(values.dtype)
    step = power_of_two.clamp_(min=limits.smallest_normal).mul_(limits.eps)
    return (values / step).add_(uniforms).floor_().mul_(step).to(dtype)
