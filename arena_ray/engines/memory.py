"""How much of a GPU an engine takes, from the card, the model and the trainer beside it."""

from typing import Any

from arena_ray.errors import InputError
from arena_ray.hardware import GIB
from arena_ray.models.layout import ModelLayout

MOST_SHARE = 0.85
"""The rest is for merging the next point's weights."""
SPARE_BYTES = 2 * GIB
"""Beside a trainer: its CUDA context, and the weights that are on their way to the engine."""
WORKSPACE_BYTES = 2 * GIB
"""For one batch's activations and the CUDA graphs."""
MOST_SEQUENCES = 256
SHORTEST_ROW = 128
"""On a GPU, the transformers engine counts a shorter sequence as so many tokens, for the sake of its logits."""
LOGIT_COPIES = 5
"""Drawing a token holds so many fp32 values for each word of the vocabulary."""


def least_card(layout: ModelLayout, width: int, context: int, trainer_bytes: int = 0, gpus: int = 1) -> int:
    """Returns the smallest card for an engine with `width` bytes a value. It must cache one sequence of `context`."""
    engine = (layout.parameters + layout.cached_values * context) * width // gpus + WORKSPACE_BYTES
    beside_a_trainer = engine + trainer_bytes + SPARE_BYTES if trainer_bytes else 0
    return max(int(engine / MOST_SHARE), beside_a_trainer)


def vllm_sizes(
    layout: ModelLayout, width: int, card: int, free: int, trainer_bytes: int = 0, gpus: int = 1
) -> dict[str, Any]:
    """Returns vLLM's options for a card of which `free` bytes are unused, before the trainer is on it.

    vLLM refuses to start a hybrid whose cache cannot hold the recurrent state of `max_num_seqs` sequences.
    """
    reserved = trainer_bytes + SPARE_BYTES if trainer_bytes else SPARE_BYTES // 2
    taken = min(MOST_SHARE * card, free - reserved)
    weights = layout.parameters * width // gpus
    if taken < weights:
        beside = " beside its trainer" if trainer_bytes else ""
        raise InputError(
            f"the GPU has {free / GIB:.1f} GiB free, which cannot hold the engine{beside}: "
            "stop whatever else uses it, or take a smaller model"
        )
    sizes: dict[str, Any] = {"gpu_memory_utilization": taken / card}
    if state := 4 * layout.recurrent_state // gpus:
        cache = taken - weights - WORKSPACE_BYTES
        sizes["max_num_seqs"] = int(min(MOST_SEQUENCES, max(1, cache // state)))
    return sizes


def batch_tokens(layout: ModelLayout, width: int, free: int) -> int:
    """Returns how many tokens the transformers engine can hold at once, with `free` bytes beside its weights.

    A batch's prompts are read in one pass, so each token needs a layer's activations as well as its cache.
    """
    hidden, inner = layout.closing.outputs, layout.closing.inputs
    activations = 3 * inner * width + 4 * hidden * 4
    logits = LOGIT_COPIES * 4 * (layout.head_size // hidden) // SHORTEST_ROW
    states = 4 * layout.recurrent_state // SHORTEST_ROW
    return max(1, int(MOST_SHARE * free) // (layout.cached_values * width + activations + logits + states))
