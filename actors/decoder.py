"""A transformers decoder, driven in two halves: packed tokens to hidden states, and hidden states to logits."""

from typing import Any

import torch
from torch import Tensor

from actors.kernels import linear, use_fast_linear
from actors.packing import Layout, Pack, attention


class UnsupportedModelError(ValueError):
    pass


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def load_decoder(folder: str, dtype: torch.dtype, device: torch.device, **config: Any) -> Any:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, use_safetensors=True, **config)
    return use_packing(model.to(device))


@torch.no_grad()
def use_packing(model: Any) -> Any:
    """Switch a model to packed attention, and prove on a few tokens that it computes what it did before."""
    from transformers import AttentionInterface

    other, sequence = [1, 4, 4, 9, 2, 8], [1, 5, 3, 7, 6]
    model.set_attn_implementation("eager")
    expected = model.eval()(torch.tensor([sequence], device=model.device)).logits[0].float()
    AttentionInterface.register("arena_packed", attention)
    model.set_attn_implementation("arena_packed")
    use_fast_linear(model)
    pack, head = Pack([other, sequence], model.device), model.get_output_embeddings()
    found = logits(model.config, hidden_states(model, pack)[pack.paths[1]], head.weight, head.bias)
    if (found - expected).norm() > (1e-3 if model.dtype == torch.float32 else 0.1) * expected.norm():
        raise UnsupportedModelError(f"{type(model).__name__} gives other logits when its sequences are packed")
    return model


def run_layers(model: Any, tokens: Tensor, positions: Tensor, layout: Layout) -> Tensor:
    output = model.get_decoder()(input_ids=tokens, position_ids=positions, use_cache=False, layout=layout)
    return output.last_hidden_state


def hidden_states(model: Any, pack: Pack) -> Tensor:
    """[slots, hidden]"""
    return run_layers(model, pack.tokens, pack.positions, pack)[0]


def logits(config: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The head's output in fp32, with the scaling and capping that some families apply to it."""
    output = linear(hidden, weight, bias).float()
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    if scale != 1:
        output = output * scale
    if cap := getattr(config, "final_logit_softcapping", None):
        output = cap * torch.tanh(output / cap)
    return output
