"""A random model, and random rows whose lengths are as uneven as real ones. Equal seeds give equal ones."""

import random
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from arena_ray.models.chat import Transcript
from arena_ray.models.decoder import default_device

SHAPES = {
    # Wide enough for a device's products to run near their full rate, and small enough to start at once.
    "cuda": {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_hidden_layers": 4},
    "cpu": {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_hidden_layers": 2},
}
LENGTH_SPREAD = 0.73  # the deviation of a row's log length, in MATH's problems with their solutions
SHARED_TOKENS = 8  # a system prompt


def random_model(shape: Mapping[str, int] | None = None, dtype: str = "float32") -> Any:
    """A Qwen2 whose weights bf16 can hold, as a released model's are. They are the same in either dtype."""
    from transformers import AutoConfig, AutoModelForCausalLM

    device = default_device()
    sizes = {"vocab_size": 2048, "num_key_value_heads": 2, **(shape or SHAPES[device.type])}
    config = AutoConfig.for_model("qwen2", initializer_range=sizes["hidden_size"] ** -0.5, **sizes)
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.parameters():  # the rotary frequencies stay in fp32, as when a model is loaded
        parameter.data = parameter.data.to(getattr(torch, dtype))
    return model


def random_rows(tokens: int, vocabulary: int, seed: int) -> list[Transcript]:
    """About eight rows of at most `tokens` together. They begin alike, and a quarter of each is its prompt."""
    draw = random.Random(seed)
    shares = [draw.lognormvariate(0, LENGTH_SPREAD) for _ in range(8)]
    rows = []
    for share in shares:
        length = SHARED_TOKENS + 2 + int(share / sum(shares) * max(0, tokens - len(shares) * (SHARED_TOKENS + 2)))
        row = (*range(SHARED_TOKENS), *draw.choices(range(vocabulary), k=length - SHARED_TOKENS))
        rows.append(Transcript(row, ((max(SHARED_TOKENS, length // 4), length),)))
    return rows


def seconds_of(work: Callable[[], object]) -> float:
    """With the wait for what it left a GPU to do."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    synchronize()
    started = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - started
