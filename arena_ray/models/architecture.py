"""A decoder's shape, known from its configuration alone."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from arena_ray.errors import InputError, cause
from arena_ray.models.weights import layer_of


@dataclass(frozen=True)
class Linear:
    name: str
    inputs: int
    outputs: int

    @property
    def kind(self) -> str:
        """Such as `down_proj`."""
        return self.name.rpartition(".")[2]


@dataclass(frozen=True)
class Architecture:
    config: dict[str, Any]
    linears: tuple[Linear, ...]
    """The linear modules of the decoder layers, in the model's order."""
    parameters: int

    @property
    def layers(self) -> int:
        return len({layer_of(linear.name) for linear in self.linears})

    @classmethod
    def of_model(cls, model: Any) -> "Architecture":
        linears = tuple(
            Linear(name, module.in_features, module.out_features)
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear) and layer_of(name) is not None
        )
        if not linears or any(".experts" in name for name, _ in model.named_modules()):
            raise InputError(f"{type(model).__name__} is not a dense decoder built of linear modules")
        return cls(model.config.to_dict(), linears, sum(parameter.numel() for parameter in model.parameters()))

    @classmethod
    def of_config(cls, config: dict[str, Any]) -> "Architecture":
        """The Llama family is counted directly, which spares a plan the seconds of importing transformers."""
        stated = {"hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size"}
        stated |= (
            {"num_key_value_heads", "head_dim"} if config.get("model_type") == "qwen3" else {"num_key_value_heads"}
        )
        if config.get("model_type") in ("llama", "qwen2", "qwen3") and all(config.get(key) for key in stated):
            return _llama_like(config)
        return cls.of_model(empty_model(config))


def empty_model(config: dict[str, Any]) -> Any:
    """The model on the meta device."""
    from transformers import AutoConfig, AutoModelForCausalLM

    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    except (TypeError, ValueError) as error:
        raise InputError(f"config.json describes no causal language model: {cause(error)[:200]}") from error


def _llama_like(config: dict[str, Any]) -> Architecture:
    hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    width = config.get("head_dim") or hidden // heads
    queries, keys = heads * width, config["num_key_value_heads"] * width
    shapes = {
        "self_attn.q_proj": (hidden, queries),
        "self_attn.k_proj": (hidden, keys),
        "self_attn.v_proj": (hidden, keys),
        "self_attn.o_proj": (queries, hidden),
        "mlp.gate_proj": (hidden, inner),
        "mlp.up_proj": (hidden, inner),
        "mlp.down_proj": (inner, hidden),
    }
    family, layers = config["model_type"], config["num_hidden_layers"]
    per_layer = sum(inputs * outputs for inputs, outputs in shapes.values()) + 2 * hidden
    if family == "qwen2":
        per_layer += queries + 2 * keys
    elif config.get("attention_bias"):
        per_layer += queries + 2 * keys + hidden
    if family == "qwen3":
        per_layer += 2 * width
    if family == "llama" and config.get("mlp_bias"):
        per_layer += 2 * inner + hidden
    embeddings = config["vocab_size"] * hidden * (1 if config.get("tie_word_embeddings") else 2)
    linears = [Linear(f"model.layers.{i}.{name}", *shape) for i in range(layers) for name, shape in shapes.items()]
    return Architecture(config, tuple(linears), layers * per_layer + embeddings + hidden)
