"""The defaults of the `gpu` profile that follow from the GPUs at hand."""

from dataclasses import replace
from typing import Any

from arena_ray.hardware import GIB, H100, Card, Hardware

MODELS = {"Qwen/Qwen3-4B-Instruct-2507": 4.0e9, "Qwen/Qwen3-1.7B": 1.7e9, "Qwen/Qwen3-0.6B": 0.6e9}
"""The default models for a user's data, with their parameters. They are ungated, multilingual and under Apache 2.0."""
ROOM_FACTOR, ROOM_BYTES = 1.25, 5 * GIB
"""A default model must leave so much room for activations, logits and an engine's cache."""


def known_card(hardware: Hardware, gpu_memory: float | None) -> Card | None:
    """Returns the card to plan for. `gpu_memory` is the setting, in GiB, with which a user describes another."""
    if gpu_memory is None:
        return hardware.card
    return replace(hardware.card or H100, memory=int(gpu_memory * GIB))


def gpu_defaults(card: Card, gpus: int, is_on_own_data: bool) -> dict[str, Any]:
    """Returns a layer of settings. Every GPU gets a trial, and later an engine."""
    slots = max(1, gpus)
    layer = {
        "train": {"dtype": card.dtype},
        "engine_dtype": card.dtype,
        "resources": {"trials": slots, "engines": slots},
    }
    if is_on_own_data:
        return layer | {"model": _largest_model(card)}
    return layer


def _largest_model(card: Card) -> str:
    width = 2 if card.dtype == "bfloat16" else 4
    for name, parameters in MODELS.items():
        if ROOM_FACTOR * width * parameters + ROOM_BYTES <= card.memory:
            return name
    return min(MODELS, key=MODELS.__getitem__)
