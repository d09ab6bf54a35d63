"""A transformers decoder, driven in two halves: packed tokens to hidden states, and hidden states to logits."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from arena_ray.models.kernels import linear, use_fast_linear
from arena_ray.models.layout import finish_logits
from arena_ray.models.packing import Pack, Visibility, attention


class UnsupportedModelError(ValueError):
    pass


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def require_gpu() -> None:
    """For a process that was given one. Only torch's CPU build, which can use none, may go on without it."""
    if torch.version.cuda:
        torch.zeros(1, device="cuda")  # torch's own error names the cause, such as a driver that is too old


def load_decoder(folder: str, dtype: torch.dtype, device: torch.device, **config: Any) -> Any:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, use_safetensors=True, **config)
    return use_packing(model.to(device))


class _WellConditioned(TorchFunctionMode):
    """Each operation gets its weights in fp32 and clamped to [-1, 1], one at a time. The model keeps its own.

    Which tokens see which does not depend on the weights' values, but rounding does: Qwen2.5's query and key biases
    pass 100, and at that size two right ways of computing attention disagree, in fp32 as well as in bf16.
    """

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        def tamed(value: Any) -> Any:
            return value.to(torch.float32, copy=True).clamp_(-1, 1) if isinstance(value, nn.Parameter) else value

        return function(*map(tamed, arguments), **{name: tamed(value) for name, value in (options or {}).items()})


@torch.no_grad()
def use_packing(model: Any) -> Any:
    """Switch a model to packed attention, and prove on a few tokens that it computes what it did before."""
    from transformers import AttentionInterface

    AttentionInterface.register("arena_packed", attention)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for every new length, and lengths seldom repeat
    other, sequence = [1, 4, 4, 9, 2, 8], [1, 5, 3, 7, 6]
    alone, pack = torch.tensor([sequence], device=model.device), Pack([other, sequence], model.device)
    head = model.eval().get_output_embeddings()
    with _WellConditioned():
        model.set_attn_implementation("eager")
        expected = model(alone).logits[0]
        model.set_attn_implementation("arena_packed")
        hidden = hidden_states(model, pack)[pack.paths[1]]
        weight, bias = head.weight.data, None if head.bias is None else head.bias.data
    if not torch.dist(logits(model.config, hidden, weight, bias), expected) <= 1e-3 * expected.norm():
        raise UnsupportedModelError(f"{type(model).__name__} gives other logits when its sequences are packed")
    use_fast_linear(model)
    return model


def run_layers(model: Any, tokens: Tensor, positions: Tensor, visibility: Visibility) -> Tensor:
    output = model.get_decoder()(input_ids=tokens, position_ids=positions, use_cache=False, visibility=visibility)
    return output.last_hidden_state


def hidden_states(model: Any, pack: Pack) -> Tensor:
    """[slots, hidden]"""
    return run_layers(model, pack.tokens, pack.positions, pack)[0]


def logits(config: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The head's output, in fp32."""
    return finish_logits(config, linear(hidden, weight, bias).float())
