"""A transformers decoder, driven in two halves: tokens to hidden states, and hidden states to logits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from arena_ray.errors import InputError
from arena_ray.models import quantised
from arena_ray.models.kernels import linear, use_fast_linear
from arena_ray.models.layout import (
    ModelLayout,
    finish_logits,
    is_transposed_linear,
    model_class,
    transformers_config,
    with_overrides,
)
from arena_ray.models.packing import AttentionRule, Pack, Padded, Visibility, attention
from arena_ray.models.source import read_json

PACKED = "arena_packed"
_OTHER, _SEQUENCE = [1, 4, 4, 9, 2, 8, 3], [1, 5, 3, 7, 6]
_may_use_gpu = True


class UnsupportedModelError(InputError):
    """The model cannot be driven in two halves."""


def default_device() -> torch.device:
    if _may_use_gpu and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


@contextmanager
def only_the_cpu() -> Iterator[None]:
    """Within the block, no thread of this process chooses a GPU."""
    global _may_use_gpu
    before, _may_use_gpu = _may_use_gpu, False
    try:
        yield
    finally:
        _may_use_gpu = before


def require_gpu() -> None:
    """For a process that was given one. Only torch's CPU build, which can use none, may go on without it."""
    if torch.version.cuda:
        torch.zeros(1, device="cuda")  # torch's own error names the cause, such as a driver that is too old


def load_decoder(
    folder: str, dtype: torch.dtype, device: torch.device, quantize: bool = False, **overrides: Any
) -> Any:
    """`overrides` are of its `config.json`. A tensor that they resize or untie is left for the caller to fill."""
    config = transformers_config(with_overrides(read_json(Path(folder, "config.json")), overrides))
    options = quantised.loading_in_nf4(device) if quantize else {}
    model = model_class(config).from_pretrained(
        folder, config=config, dtype=dtype, ignore_mismatched_sizes=bool(overrides), **options
    )
    return make_ready(model.to(device))


class _WellConditioned(TorchFunctionMode):
    """Each operation gets its weights in fp32 and clamped to [-1, 1], one at a time. The model keeps its own.

    Which tokens see which does not depend on the weights' values, but rounding does: Qwen2.5's query and key biases
    pass 100, and at that size two right ways of computing attention disagree, in fp32 as well as in bf16.
    """

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        def tamed(value: Any) -> Any:
            is_plain_weight = type(value) is nn.Parameter  # a quantised one holds no values to clamp
            return value.to(torch.float32, copy=True).clamp_(-1, 1) if is_plain_weight else value

        return function(*map(tamed, arguments), **{name: tamed(value) for name, value in (options or {}).items()})


@torch.no_grad()
def make_ready(model: Any) -> Any:
    """Switch a model to packed attention if, on a few tokens, that computes what the model did before."""
    from transformers import AttentionInterface

    AttentionInterface.register(PACKED, torch.compiler.disable(attention))  # a pack's lengths must not reach a compiler
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for every new length, and lengths seldom repeat
    _use_plain_linears(model)
    quantised.compute_in(model, torch.float32)
    own = _attention_of(model)
    decoder = model.eval().get_decoder()
    decoder.set_attn_implementation("eager")
    expected = _own_logits(model, torch.tensor([_SEQUENCE], device=model.device))
    if not ModelLayout.of_model(model).unpackable:
        decoder.set_attn_implementation(PACKED)
    if not (
        is_packed(model)
        and _gives(model, expected, pack := _Watched([_OTHER, _SEQUENCE], model.device))
        and pack.heeds(decoder.config)
    ):
        decoder.set_attn_implementation("eager")
        if not _gives(model, expected, Padded([_OTHER, _SEQUENCE], model.device)):
            raise UnsupportedModelError(
                f"{type(model).__name__} cannot be trained or scored: it is not causal, or its logits are not its "
                "head's output on its decoder's. Its checkpoints can still be exported"
            )
        decoder.set_attn_implementation(own)
    quantised.compute_in(model, model.dtype)
    use_fast_linear(model)
    return model


def _use_plain_linears(model: Any) -> None:
    for name, module in list(model.named_modules()):
        if is_transposed_linear(module):
            plain = nn.Linear(module.nx, module.nf, device="meta")
            plain.weight = nn.Parameter(module.weight.T.contiguous())
            plain.bias = module.bias
            model.set_submodule(name, plain)


class _Watched(Pack):
    """It notes whether any layer asks for a window. Some families put theirs only in a mask, which a pack lacks."""

    has_window = False

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        self.has_window |= rule.window is not None
        return super().attend(layer, query, key, value, rule)

    def heeds(self, config: Any) -> bool:
        slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
        return self.has_window or not (slides and getattr(config, "sliding_window", None))


def _own_logits(model: Any, tokens: Tensor, **inputs: Tensor) -> Tensor:
    with _WellConditioned():
        return model(tokens, use_cache=False, **inputs).logits[0].float()


def _agree(found: Tensor, expected: Tensor) -> bool:
    return bool(torch.dist(found, expected) <= 1e-3 * expected.norm())


def _gives(model: Any, expected: Tensor, pack: Pack | Padded) -> bool:
    head = model.get_output_embeddings()
    with _WellConditioned():
        try:
            hidden = hidden_states(model, pack)[pack.paths[1]]
        except TypeError:  # its layers do not pass a pack on to their attention
            return False
        weight = head.weight.data
        bias = None if head.bias is None else head.bias.data
    return _agree(logits(model.config, hidden, weight, bias), expected)


@torch.no_grad()
def ignores_left_padding(model: Any) -> bool:
    """Whether prompts of different lengths can be continued in one batch. Some recurrent layers see the padding."""
    tokens = torch.tensor([[0, 0, *_SEQUENCE], _OTHER], device=model.device)
    mask = (tokens != 0).long()
    padded = _own_logits(model, tokens, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    return _agree(padded[2:], _own_logits(model, tokens[:1, 2:]))


def remove_dropout(model: nn.Module) -> None:
    """That of the model itself, as GPT-2 has."""
    for module in model.modules():
        for name in ("p",) if isinstance(module, nn.Dropout) else ("attention_dropout", "hidden_dropout", "dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)


def _attention_of(model: Any) -> str:
    return model.get_decoder().config._attn_implementation


def is_packed(model: Any) -> bool:
    return _attention_of(model) == PACKED


def lay_out(model: Any, sequences: Sequence[Sequence[int]]) -> Pack | Padded:
    return (Pack if is_packed(model) else Padded)(sequences, model.device)


def run_layers(model: Any, tokens: Tensor, positions: Tensor, visibility: Visibility) -> Tensor:
    output = model.get_decoder()(input_ids=tokens, position_ids=positions, use_cache=False, visibility=visibility)
    return output.last_hidden_state


def hidden_states(model: Any, pack: Pack | Padded) -> Tensor:
    """[slots, hidden]"""
    if isinstance(pack, Padded):
        return model.get_decoder()(input_ids=pack.tokens, use_cache=False).last_hidden_state.flatten(0, 1)
    return run_layers(model, pack.tokens, pack.positions, pack).squeeze(0)


def logits(config: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The head's output, in fp32."""
    return finish_logits(config, linear(hidden, weight, bias).float())


def head_logits(model: Any, hidden: Tensor) -> Tensor:
    """The same by a call of the head, for a model that is not in training."""
    return finish_logits(model.config, model.get_output_embeddings()(hidden).float())
