"""A model's layout: its language model's layers, adaptable weights, embedding and head.

What is odd about a family is said here. Every name is the one that a loaded transformers model uses.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from arena_ray.errors import InputError, cause, unknown

USUAL_STATE = 128


def layer_of(name: str) -> int | None:
    """The number of the layer that holds a module or tensor, counted from 0."""
    number = re.search(r"\.(\d+)(\.|$)", name)
    return int(number[1]) if number else None


@dataclass(frozen=True)
class Linear:
    """A linear module's name and shape."""

    name: str
    inputs: int
    outputs: int

    @property
    def kind(self) -> str:
        """Such as `down_proj`."""
        return self.name.rpartition(".")[2]


@dataclass(frozen=True)
class Experts:
    """One matrix of each of a layer's experts, stacked in one tensor."""

    name: str
    count: int
    inputs: int
    outputs: int
    transposed: bool
    """Whether it is [count, inputs, outputs], and not [count, outputs, inputs]."""


@dataclass(frozen=True, eq=False)
class ModelLayout:
    """The defaults are the usual names, which are all that is known of a family that transformers lacks."""

    config: dict[str, Any]
    layer_names: tuple[str, ...]
    linears: tuple[Linear, ...] = ()
    """Those of the decoder layers, in the model's order. Routers and experts are not among them."""
    parameters: int = 0
    """Of the language model."""
    decoder: str = "model"
    embedding: str = "model.embed_tokens"
    head: str = "lm_head"
    head_size: int = 0
    may_tie: bool = True
    """Whether a head that is not stored is the embedding."""
    experts: tuple[Experts, ...] = ()
    transposed: frozenset[str] = frozenset()
    """The weights that transformers holds as [in, out], as in GPT-2. Here every weight is [out, in]."""
    unpackable: str | None = None
    """Why its sequences cannot share a row of tokens, so that it runs padded."""
    skeleton: Any = None
    """The model on the meta device. Without one, tensors have the same names on disk."""
    refusal: str | None = None
    """Why it cannot be trained or scored. Its checkpoints can still be merged."""

    @property
    def layers(self) -> int:
        return len(self.layer_names)

    @property
    def context(self) -> int | None:
        config = self.skeleton.config.get_text_config() if self.skeleton else None
        return self.config.get("max_position_embeddings", getattr(config, "max_position_embeddings", None))

    @property
    def closing(self) -> Linear:
        """The last module that leads back to the model's width from one as wide or wider. In most, it ends the MLP."""
        width = self.linears[0].inputs
        return next((x for x in reversed(self.linears) if x.outputs == width <= x.inputs), self.linears[-1])

    @property
    def embeds_tokens_per_layer(self) -> bool:
        """As the small Gemma models do, in a second table with a row for each token."""
        return bool(self.skeleton and getattr(self.skeleton.config.get_text_config(), "hidden_size_per_layer_input", 0))

    @property
    def recurrent_state(self) -> int:
        """How many numbers its state-space and linear-attention layers keep for each sequence."""
        mixers = [x for x in self.skeleton.modules() if hasattr(x, "A_log")] if self.skeleton else []
        return sum(map(_state_size, mixers))

    @cached_property
    def cached_values(self) -> int:
        """How many keys and values its attention layers keep for each token, at most."""
        config = self.skeleton.config.get_text_config() if self.skeleton else SimpleNamespace(**self.config)
        heads = getattr(config, "num_attention_heads", None)
        if not heads:
            return 0
        width = getattr(config, "head_dim", None) or config.hidden_size // heads
        kinds = getattr(config, "layer_types", None) or ["full_attention"] * self.layers
        attending = sum(kind.endswith("attention") and kind != "linear_attention" for kind in kinds)
        return attending * 2 * (getattr(config, "num_key_value_heads", None) or heads) * width

    def is_language(self, name: str) -> bool:
        """Whether a module or tensor is the language model's, and not of a part for vision or audio."""
        return name.startswith((f"{self.decoder}.", f"{self.head}."))

    def layer_of(self, name: str) -> int | None:
        return layer_of(name) if self.skeleton is None or self.is_language(name) else None

    def require_supported(self) -> "ModelLayout":
        if self.refusal:
            raise InputError(self.refusal)
        return self

    def select(self, layers: Sequence[int] | None, kinds: Sequence[str] | None) -> list[str]:
        """The names of the linear modules of these kinds in these layers; by default of all."""
        known = {linear.kind for linear in self.linears}
        for kind in set(kinds or ()) - known:
            raise unknown("module", kind, known)
        for layer in set(layers or ()) - set(range(-self.layers, self.layers)):
            raise InputError(f"there is no layer {layer} to analyse: the model's layers are 0-{self.layers - 1}")
        chosen = [linear.name for linear in self.linears if linear.kind in (kinds or known)]
        return [name for name in chosen if not layers or layer_of(name) in [x % self.layers for x in layers]]

    @classmethod
    def of_model(cls, model: Any) -> "ModelLayout":
        names = {module: name for name, module in model.named_modules()}
        decoder = model.get_decoder()
        embedding = model.get_input_embeddings()
        head = model.get_output_embeddings()
        stacks = [x for x in decoder.modules() if isinstance(x, nn.ModuleList) and layer_of(names[x]) is None]
        layers = max(stacks, key=lambda stack: sum(x.numel() for x in stack.parameters()), default=nn.ModuleList())
        modules = {names[module]: module for layer in layers for module in layer.modules()}
        if not (linears := tuple(_adaptable(modules))) or head is None:
            raise InputError(
                f"{type(model).__name__} is not a stack of decoder layers with linear modules, "
                "followed by an output head"
            )
        return cls(
            model.config.to_dict(),
            tuple(names[layer] for layer in layers),
            linears,
            sum(parameter.numel() for parameter in {*decoder.parameters(), *head.parameters()}),
            names[decoder],
            names[embedding],
            names[head],
            head.weight.numel(),
            head.weight is embedding.weight or bool(getattr(model.config, "tie_word_embeddings", False)),
            tuple(_experts(modules)),
            frozenset(f"{name}.weight" for module, name in names.items() if is_transposed_linear(module)),
            _why_unpackable(decoder, modules),
        )

    @classmethod
    def of_config(cls, config: dict[str, Any]) -> "ModelLayout":
        return _of_config(json.dumps(config))


def is_transposed_linear(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D"


def _adaptable(modules: dict[str, Any]) -> list[Linear]:
    linears = []
    for name, module in modules.items():
        parent, _, kind = name.rpartition(".")
        owner = modules.get(parent)
        routes = hasattr(owner, "experts") or ".experts." in name or ".router." in name
        # A state-space mixer hands these weights to its kernel, past any adapter.
        bypassed = hasattr(owner, "A_log") and hasattr(owner, "D") and kind in ("out_proj", "dt_proj")
        if routes or bypassed:
            continue
        if isinstance(module, nn.Linear):
            linears.append(Linear(name, module.in_features, module.out_features))
        elif is_transposed_linear(module):
            linears.append(Linear(name, module.nx, module.nf))
    return linears


def _experts(modules: dict[str, Any]) -> list[Experts]:
    experts = []
    for owner, module in modules.items():
        transposed = bool(getattr(module, "is_transposed", False))
        for name, parameter in module.named_parameters(owner, recurse=False):
            if owner.endswith("experts") and parameter.ndim == 3:
                count, *shape = parameter.shape
                experts.append(Experts(name, count, *(shape if transposed else shape[::-1]), transposed))  # type: ignore[call-arg]
    return experts


def _state_size(mixer: Any) -> int:
    """A vector for each input of its output projection."""
    last = next(module for name, module in mixer.named_children() if name in ("out_proj", "o_proj"))
    return last.in_features * getattr(mixer, "ssm_state_size", getattr(mixer, "head_k_dim", USUAL_STATE))


def _why_unpackable(decoder: Any, modules: dict[str, Any]) -> str | None:
    """What its structure shows. A model that passes here is still tried when it is loaded."""
    kinds = set(getattr(decoder.config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds or any(isinstance(module, nn.Conv1d) for module in modules.values()):
        return "it has layers that are not plain attention"
    if any(hasattr(module, "sinks") for module in modules.values()):
        return "its attention has sinks"
    return None if decoder.is_backend_compatible() else "transformers cannot replace its attention"


@cache
def _of_config(text: str) -> ModelLayout:
    """The Llama family is counted directly, which spares a plan the seconds of importing transformers."""
    config = json.loads(text)
    stated = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
    stated += ["vocab_size", "head_dim"] if config.get("model_type") == "qwen3" else ["vocab_size"]
    if config.get("model_type") in ("llama", "qwen2", "qwen3") and all(config.get(key) for key in stated):
        return _llama_like(config)
    try:
        skeleton = empty_model(config)
        return replace(ModelLayout.of_model(skeleton), config=config, skeleton=skeleton)
    except InputError as error:
        return ModelLayout(config, _usual_layers(config.get("num_hidden_layers", 0)), refusal=str(error))


def _usual_layers(count: int) -> tuple[str, ...]:
    return tuple(f"model.layers.{number}" for number in range(count))


def finish_logits(config: Any, logits: Tensor) -> Tensor:
    """The scaling and capping that some families apply to their head's output."""
    config = getattr(config, "text_config", None) or config
    factor = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1
    scale = factor / (getattr(config, "logits_scaling", None) or 1)
    if scale != 1:
        logits = logits * scale
    if cap := getattr(config, "final_logit_softcapping", None) or getattr(config, "logits_soft_cap", None):
        logits = cap * torch.tanh(logits / cap)
    return logits


def function_of(config: dict[str, Any]) -> dict[str, Any]:
    """What decides the function that a set of weights computes, however a transformers release spells it."""
    if ModelLayout.of_config(config).skeleton is not None:
        config = transformers_config(config).get_text_config().to_dict()
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    keys = ("model_type", "hidden_act", "num_attention_heads", "num_key_value_heads", "rms_norm_eps")
    decisive = {key: config[key] for key in keys if key in config}
    by_layer_type = {f" in {kind}": own for kind, own in rope.items() if isinstance(own, dict)}
    for where, own in (by_layer_type or {"": rope}).items():
        decisive[f"rope_theta{where}"] = own.get("rope_theta") or config.get("rope_theta") or 10000
        decisive[f"rope scaling{where}"] = own.get("rope_type") or own.get("type") or "default", own.get("factor") or 1
    return decisive | {
        "sliding_window": config.get("sliding_window") if config.get("use_sliding_window", True) else None
    }


def require_same_function(of_checkpoint: dict[str, Any], of_base: dict[str, Any]) -> None:
    ours = function_of(of_checkpoint)
    theirs = function_of(of_base)
    for key in (key for key in sorted(ours.keys() & theirs.keys()) if ours[key] != theirs[key]):
        raise InputError(
            f"the base does not fit: its {key} is {theirs[key]}, and in the checkpoint's config.json {ours[key]}"
        )


def overridden(config: dict[str, Any], tied: bool, vocabulary: int | None = None) -> dict[str, Any]:
    """The settings that a point lays over its base's `config.json`."""
    tying = {"tie_word_embeddings": tied} | ({"tie_embedding": tied} if "tie_embedding" in config else {})  # LFM2's
    if text := config.get("text_config"):
        return tying | {"text_config": overridden(text, tied, vocabulary)}
    return tying | ({"vocab_size": vocabulary} if vocabulary else {})


def with_overrides(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    nested = {key: config[key] | value for key, value in overrides.items() if isinstance(value, dict)}
    return config | overrides | nested


def transformers_config(config: dict[str, Any]) -> Any:
    """From what a `config.json` holds, which spells infinity as `{"__float__": "Infinity"}`."""
    from transformers import AutoConfig

    plain = json.loads(json.dumps(config), object_hook=lambda x: float(x["__float__"]) if "__float__" in x else x)
    return AutoConfig.for_model(**plain)


def model_class(config: Any) -> Any:
    """The auto class that loads all of a model, with its parts for vision or audio."""
    from transformers import MODEL_FOR_MULTIMODAL_LM_MAPPING, AutoModelForCausalLM, AutoModelForMultimodalLM

    whole = type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING and config.get_text_config() is not config
    return AutoModelForMultimodalLM if whole else AutoModelForCausalLM


def empty_model(config: dict[str, Any]) -> Any:
    """The model on the meta device."""
    from huggingface_hub.errors import StrictDataclassError

    try:
        described = transformers_config(config)
        if described.is_encoder_decoder:
            raise ValueError("it is an encoder-decoder")
        with torch.device("meta"):
            return model_class(described).from_config(described)
    except (TypeError, ValueError, ImportError, StrictDataclassError) as error:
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
    head = config["vocab_size"] * hidden
    tied = bool(config.get("tie_word_embeddings"))
    names = _usual_layers(layers)
    linears = tuple(Linear(f"{layer}.{name}", *shape) for layer in names for name, shape in shapes.items())
    parameters = layers * per_layer + head * (1 if tied else 2) + hidden
    return ModelLayout(config, names, linears, parameters, head_size=head)
