"""How much of a GPU a vLLM engine takes, from the card, the model and the trainer beside it."""

from typing import Any

from arena_ray.errors import InputError
from arena_ray.models.layout import ModelLayout

MOST_SHARE = 0.85
"""The rest is for merging the next point's weights."""
SPARE_BYTES = 2 * 2**30
"""Beside a trainer: its CUDA context, and the weights that are on their way to the engine."""
WORKSPACE_BYTES = 2 * 2**30
"""For one batch's activations, the CUDA graphs and the least cache."""
MOST_SEQUENCES = 256


def least_card(layout: ModelLayout, width: int, trainer_bytes: int = 0) -> int:
    """The smallest that holds an engine whose weights are `width` bytes each."""
    engine = layout.parameters * width + WORKSPACE_BYTES
    return max(int(engine / MOST_SHARE), engine + trainer_bytes + SPARE_BYTES if trainer_bytes else 0)


def vllm_sizes(layout: ModelLayout, width: int, card: int, trainer_bytes: int = 0) -> dict[str, Any]:
    """vLLM refuses to start a hybrid whose cache cannot hold the recurrent state of `max_num_seqs` sequences."""
    share = min(MOST_SHARE, 1 - (trainer_bytes + SPARE_BYTES) / card) if trainer_bytes else MOST_SHARE
    if trainer_bytes and share * card < layout.parameters * width:
        raise InputError("the GPU cannot hold both the trainer and its engine: take a smaller model, or an adapter")
    sizes: dict[str, Any] = {"gpu_memory_utilization": share}
    if state := 4 * layout.recurrent_state:
        cache = share * card - layout.parameters * width - WORKSPACE_BYTES
        sizes["max_num_seqs"] = int(min(MOST_SEQUENCES, max(1, cache // state)))
    return sizes
