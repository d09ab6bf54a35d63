"""The outcome of one check."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass

from arena_ray.errors import cause


@dataclass(frozen=True)
class Measured:
    """What a check that passes has to say."""

    text: str
    flops: float | None = None
    """A second, counted as `plan` counts them."""


@dataclass(frozen=True)
class Finding:
    """Whether one check passed, and what it measured."""

    check: str
    passed: bool
    text: str
    """What was measured, or the cause and the fix."""
    flops: float | None = None


def failed(check: str, error: BaseException, fix: str = "") -> Finding:
    """`fix` is for an error whose own message gives none."""
    traceback.print_exception(error)
    return Finding(check, False, f"{cause(error)}. Fix: {fix}" if fix else cause(error))


def examine(check: str, work: Callable[[], Measured], fix: str = "") -> Finding:
    try:
        measured = work()
    except Exception as error:
        return failed(check, error, fix)
    return Finding(check, True, measured.text, measured.flops)
