"""A model's layout: its layers, adaptable weights, embedding and head. What is odd about a family is said here."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from arena_ray.errors import InputError, cause, unknown


def layer_of(name: str) -> int | None:
    """The decoder layer of a module or tensor, counted from 0."""
    found = re.search(r"\.(\d+)(\.|$)", name)
    return int(found[1]) if found else None


@dataclass(frozen=True)
class Linear:
    name: str
    inputs: int
    outputs: int

    @property
    def kind(self) -> str:
        """Such as `down_proj`."""
        return self.name.rpartition(".")[2]


@dataclass(frozen=True, eq=False)
class ModelLayout:
    """The defaults are the usual names, which are all that is known of a family that transformers lacks."""

    config: dict[str, Any]
    layer_names: tuple[str, ...]
    linears: tuple[Linear, ...] = ()
    """The linear modules of the decoder layers, in the model's order."""
    parameters: int = 0
    embedding: str = "embed_tokens"
    """The last part of its name, which is the same on disk."""
    head: str = "lm_head"
    head_size: int = 0
    may_tie: bool = True
    """Whether a head that is not stored is the embedding."""
    refusal: str | None = None
    """Why it cannot be trained or scored. Its checkpoints can still be merged."""

    @property
    def layers(self) -> int:
        return len(self.layer_names)

    @property
    def context(self) -> int | None:
        return self.config.get("max_position_embeddings")

    def require_dense(self) -> "ModelLayout":
        if self.refusal:
            raise InputError(self.refusal)
        return self

    def select(self, layers: Sequence[int] | None, kinds: Sequence[str] | None) -> list[str]:
        """The names of the linear modules of these kinds in these layers; by default of all."""
        known = {linear.kind for linear in self.linears}
        for kind in set(kinds or ()) - known:
            raise unknown("module", kind, known)
        for layer in set(layers or ()) - set(range(self.layers)):
            raise InputError(f"there is no layer {layer} to analyse: the model's are 0-{self.layers - 1}")
        chosen = [linear.name for linear in self.linears if linear.kind in (kinds or known)]
        return [name for name in chosen if not layers or layer_of(name) in layers]

    @classmethod
    def of_model(cls, model: Any) -> "ModelLayout":
        names = {module: name for name, module in model.named_modules()}
        linears = tuple(
            Linear(name, module.in_features, module.out_features)
            for module, name in names.items()
            if isinstance(module, nn.Linear) and layer_of(name) is not None
        )
        dense = linears and not any(".experts" in name for name in names.values())
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        return cls(
            model.config.to_dict(),
            tuple(name for name in names.values() if re.fullmatch(r"\D+\.\d+", name)),
            linears,
            sum(parameter.numel() for parameter in model.parameters()),
            names[embedding].rpartition(".")[2],
            names[head],
            head.weight.numel(),
            head.weight is embedding.weight or bool(getattr(model.config, "tie_word_embeddings", False)),
            None if dense else f"{type(model).__name__} is not a dense decoder built of linear modules",
        )

    @classmethod
    def of_config(cls, config: dict[str, Any]) -> "ModelLayout":
        return _of_config(json.dumps(config))


@cache
def _of_config(text: str) -> ModelLayout:
    """The Llama family is counted directly, which spares a plan the seconds of importing transformers."""
    config = json.loads(text)
    stated = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
    stated += ["vocab_size", "head_dim"] if config.get("model_type") == "qwen3" else ["vocab_size"]
    if config.get("model_type") in ("llama", "qwen2", "qwen3") and all(config.get(key) for key in stated):
        return _llama_like(config)
    try:
        return replace(ModelLayout.of_model(empty_model(config)), config=config)
    except InputError as error:
        return ModelLayout(config, _usual_layers(config.get("num_hidden_layers", 0)), refusal=str(error))


def _usual_layers(count: int) -> tuple[str, ...]:
    return tuple(f"model.layers.{number}" for number in range(count))


def finish_logits(config: Any, logits: Tensor) -> Tensor:
    """The scaling and capping that some families apply to their head's output."""
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    if scale != 1:
        logits = logits * scale
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = cap * torch.tanh(logits / cap)
    return logits


def function_of(config: dict[str, Any]) -> dict[str, Any]:
    """What decides the function that a set of weights computes, however a transformers release spells it."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    keys = ("model_type", "hidden_act", "num_attention_heads", "num_key_value_heads", "rms_norm_eps")
    return {key: config[key] for key in keys if key in config} | {
        "rope_theta": rope.get("rope_theta") or config.get("rope_theta") or 10000,
        "rope scaling": (rope.get("rope_type") or rope.get("type") or "default", rope.get("factor") or 1),
        "sliding_window": config.get("sliding_window") if config.get("use_sliding_window", True) else None,
    }


def empty_model(config: dict[str, Any]) -> Any:
    """The model on the meta device."""
    from transformers import AutoConfig, AutoModelForCausalLM

    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    except (TypeError, ValueError) as error:
        raise InputError(f"config.json describes no causal language model: {cause(error)[:200]}") from error


def _llama_like(config: dict[str, Any]) -> ModelLayout:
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
    head, tied, names = config["vocab_size"] * hidden, bool(config.get("tie_word_embeddings")), _usual_layers(layers)
    linears = tuple(Linear(f"{layer}.{name}", *shape) for layer in names for name, shape in shapes.items())
    parameters = layers * per_layer + head * (1 if tied else 2) + hidden
    return ModelLayout(config, names, linears, parameters, head_size=head)
