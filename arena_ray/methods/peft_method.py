"""What the methods that train through peft have in common."""

import json
from abc import abstractmethod
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from arena_ray.errors import InputError
from arena_ray.methods.adapter import Adapter
from arena_ray.methods.method import Method
from arena_ray.models.kernels import replace_forward
from arena_ray.models.layout import Linear, ModelLayout
from arena_ray.models.quantised import is_quantised

# Options that only choose modules or describe the file: the tensors show their effect.
_BOOKKEEPING = frozenset(
    {"auto_mapping", "base_model_name_or_path", "bias", "exclude_modules", "inference_mode", "layers_pattern"}
    | {"layers_to_transform", "modules_to_save", "peft_type", "peft_version", "revision", "target_modules", "task_type"}
    | {"ensure_weight_tying", "fan_in_fan_out", "modules_to_tie", "target_modules_to_tie", "trainable_token_indices"}
)


def as_json(config: Any) -> dict[str, Any]:
    """A peft configuration as it is stored."""
    return json.loads(json.dumps(config.to_dict(), default=sorted))


class PeftMethod(Method):
    """A method whose layers and checkpoints are peft's."""

    peft_type: ClassVar[str]
    quantizes = True
    understood: ClassVar[frozenset[str]]
    """The options of `adapter_config.json` that `updates` heeds, or that only affect training."""

    @abstractmethod
    def peft_config(self, model: Any, modules: list[str]) -> Any: ...

    @abstractmethod
    def count_in(self, linear: Linear, layout: ModelLayout) -> int:
        """The trainable parameters of one module."""

    @abstractmethod
    def forward(self, layer: Any, x: Tensor) -> Tensor:
        """What peft's `layer` computes, by the operations of `fused`. `x` is [tokens, in]."""

    @classmethod
    @abstractmethod
    def settings_in(cls, config: dict[str, Any]) -> dict[str, Any] | None:
        """The fields that a peft configuration of this type shows; None if it is another method's."""

    @classmethod
    def from_peft(cls, config: dict[str, Any]) -> Self | None:
        if config.get("peft_type") != cls.peft_type:
            return None
        try:
            settings = cls.settings_in(config)
        except KeyError as error:
            raise InputError(f"adapter_config.json lacks {error}") from error
        if settings is None:
            return None
        for option in sorted(set(config) - _BOOKKEEPING - cls.understood):
            if config[option]:
                raise InputError(f"the adapter uses {option}={config[option]}, which cannot be read exactly")
        return cls.model_construct(**{name: value for name, value in settings.items() if value is not None})

    def count(self, layout: ModelLayout) -> int:
        return sum(self.count_in(linear, layout) for linear in self.targets(layout))

    def attach(self, model: Any, modules: list[str]) -> None:
        from peft import get_peft_model

        config = self.peft_config(model, modules)
        config.task_type = "CAUSAL_LM"
        # peft changes the model in place. Its wrapper is kept aside: as a submodule it would contain itself.
        model.__dict__["peft_model"] = get_peft_model(model, config)

    def fuse(self, model: nn.Module) -> None:
        """A quantised module and a stack of experts keep peft's own."""
        if is_quantised(model):
            return

        def fused_forward(layer: Any, x: Tensor) -> Tensor:
            with torch.autocast(x.device.type, enabled=False):
                output = self.forward(layer, x.to(layer.base_layer.weight.dtype).flatten(0, -2))
            return output.unflatten(0, x.shape[:-1])

        for layer in model.modules():
            if isinstance(getattr(layer, "base_layer", None), nn.Linear):
                replace_forward(layer, fused_forward)

    def snapshot(self, model: nn.Module) -> Adapter:
        from peft import get_peft_model_state_dict

        wrapper: Any = model.peft_model
        tensors = get_peft_model_state_dict(wrapper, save_embedding_layers=False)
        whole = getattr(model, "kept_whole", Adapter({}, {}))
        config = as_json(wrapper.peft_config["default"]) | whole.config
        return Adapter(config, {**tensors, **whole.tensors}, frozenset({*self.shared_tensors, *whole.tensors}))
