"""What training holds on a GPU, for the plan and for choosing how many layers to recompute."""

from collections.abc import Callable
from dataclasses import dataclass

from arena_ray.methods import Method
from arena_ray.models.layout import ModelLayout
from arena_ray.training.settings import Train

LOGITS_BYTES = 4 * 2**30  # a chunk of logits, its log-softmax and their gradients
SLACK_BYTES = 2 * 2**30  # what the allocator cannot hand out, and the libraries' own workspaces
PASS_TOKENS = 8192, 4096, 2048, 1024, 512
FULL_RATE_TOKENS = 2048
"""In a smaller pass, a GPU waits for its kernels to be launched."""


@dataclass(frozen=True)
class Footprint:
    """The bytes that one worker holds in one pass."""

    state: int
    """Weights, gradients and both moments, with what the head's gradient is summed in."""
    layer: int
    """What a decoder layer keeps for the backward pass."""
    layer_input: int
    """All that a recomputed layer keeps."""
    layers: int
    logits: int

    def peak(self, recomputed: int) -> int:
        """With so many layers recomputed, one of which is alive again at a time."""
        alive = min(self.layers, self.layers - recomputed + 1)
        return self.state + alive * self.layer + recomputed * self.layer_input + self.logits

    @property
    def least(self) -> int:
        return self.peak(self.layers)

    def layers_to_recompute(self, available: int) -> int:
        """The fewest with which the pass fits, or all of them if it never does."""
        fitting = (count for count in range(self.layers) if self.peak(count) + SLACK_BYTES <= available)
        return next(fitting, self.layers)


def pass_tokens(footprint_of: Callable[[int], Footprint], available: int) -> int:
    """Returns the largest pass that needs no layer recomputed, or else the largest up to the full rate that fits."""
    for tokens in PASS_TOKENS:
        needs = footprint_of(tokens)
        peak = needs.peak(0) if tokens > FULL_RATE_TOKENS else needs.least
        if peak + SLACK_BYTES <= available:
            return tokens
    return min(PASS_TOKENS)


def footprint(
    layout: ModelLayout,
    method: Method,
    settings: Train,
    trainable: int,
    tokens: int,
    zero: int = 0,
    workers: int = 1,
) -> Footprint:
    width = 2 if settings.dtype == "bfloat16" else 4
    last = layout.closing
    hidden, inner, layers = last.outputs, last.inputs, layout.layers

    # A frozen layer keeps each module's output or one as wide, the MLP's activation, and both norms' inputs in fp32.
    outputs = sum(linear.outputs for linear in layout.linears) // layers
    frozen = tokens * ((outputs + inner) * width + 2 * hidden * 4)
    adapted = sum(method.saved_bytes(linear, tokens, width) for linear in method.targets(layout)) // layers

    weights = layout.parameters * width
    if settings.is_quantised:  # four bits a weight, and a little for the scales
        weights -= int(sum(linear.inputs * linear.outputs for linear in layout.linears) * (width - 0.52))
    state = 16 * trainable // (workers if zero else 1) + weights // (workers if zero == 3 else 1)
    state += method.extra_gradient_bytes(layout)
    if getattr(settings, "kl", 0):  # the reference policy
        state += weights if zero else 4 * trainable
    logits = min(LOGITS_BYTES, 16 * tokens * layout.head_size // hidden)
    return Footprint(state, frozen + adapted, tokens * hidden * 4, layers, logits)
