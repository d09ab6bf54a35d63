"""Estimates of what training holds on a GPU, for the plan and for choosing how many layers to recompute."""

import math

from arena_ray.models.architecture import Architecture
from arena_ray.training.settings import Train

WORKSPACE_BYTES = 6 * 2**30  # a chunk of logits with its gradient, and the allocator's slack


def _width(settings: Train) -> int:
    return 2 if settings.dtype == "bfloat16" else 4


def state_bytes(architecture: Architecture, settings: Train, trainable: int, zero: int = 0, workers: int = 1) -> int:
    """Weights, gradients and both moments."""
    weights = architecture.parameters * _width(settings)
    return 16 * trainable // (workers if zero else 1) + weights // (workers if zero == 3 else 1)


def layer_bytes(architecture: Architecture, settings: Train, tokens: int) -> int:
    """What one decoder layer saves for the backward pass: each module's output, and two copies of its input."""
    values = sum(2 * linear.inputs + 2 * linear.outputs for linear in architecture.linears) // architecture.layers
    return tokens * values * _width(settings)


def layers_to_recompute(architecture: Architecture, settings: Train, tokens: int, free_bytes: int) -> int:
    """The fewest that let the others' activations fit, with room to recompute one."""
    kept = math.floor((free_bytes - WORKSPACE_BYTES) / layer_bytes(architecture, settings, tokens))
    return 0 if kept >= architecture.layers else architecture.layers - max(0, kept - 1)
