"""LoRA: dW = (lora_alpha / r) B A."""

import re
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from arena_ray.errors import InputError
from arena_ray.methods.adapter import Site
from arena_ray.methods.low_rank_method import LowRankMethod
from arena_ray.models.layout import Linear, ModelLayout
from arena_ray.updates import LowRank, PerExpert, Update, Updates

# The other starts rewrite the base, which the adapter does not record.
STARTS_FROM_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


def _for_module(site: Site, patterns: str, default: str, stack: str = "") -> float:
    overrides = (site.config.get(patterns) or {}).items()
    return next((v for k, v in overrides if re.fullmatch(rf"(.*\.)?({k})", site.called + stack)), site.config[default])


def read_factors(site: Site) -> LowRank:
    if "lora_embedding_A" in site.parts:
        b = site.take("lora_embedding_A").T
        a = site.take("lora_embedding_B").T
    else:
        b = site.take("lora_B.weight")
        a = site.take("lora_A.weight")
    rank = _for_module(site, "rank_pattern", "r")
    if not len(a) == b.shape[1] == rank:
        raise InputError(f"adapter_config.json gives {site.module} rank {rank}, but its tensors have rank {len(a)}")
    return LowRank(b, a, _gain(site, rank))


def _gain(site: Site, rank: float, stack: str = "") -> float:
    return _for_module(site, "alpha_pattern", "lora_alpha", stack) / (
        rank**0.5 if site.config.get("use_rslora") else rank
    )


def _read_experts(site: Site) -> Updates:
    """peft wraps the module once for each stack that it adapts, the first stack innermost."""
    targets = site.config.get("target_parameters") or ()
    updates: dict[str, Update] = {}
    stacks = {
        x: x.name.removeprefix(site.module) for x in site.base.layout.experts if x.name.startswith(f"{site.module}.")
    }
    adapted = [x for x, stack in stacks.items() if any(f".{site.called}{stack}".endswith(f".{y}") for y in targets)]
    for depth, experts in enumerate(reversed(adapted)):
        a, b = (site.take("base_layer." * depth + f"lora_{factor}.weight") for factor in "AB")
        rank = int(_for_module(site, "rank_pattern", "r", stacks[experts]))
        if not len(a) == b.shape[1] == rank * experts.count:
            raise InputError(f"the base does not fit: the adapter is not for {experts.count} experts of rank {rank}")
        a = a.unflatten(0, (experts.count, rank))
        b = b.unflatten(1, (rank, experts.count)).permute(2, 0, 1)
        left, right = (a.mT, b.mT) if experts.transposed else (b, a)
        updates[experts.name] = PerExpert(left, right, _gain(site, rank, stacks[experts]))
    return updates


class Lora(LowRankMethod):
    """Low-rank adaptation."""

    rank: PositiveInt = 8
    """The rank of the update."""
    lora_alpha: PositiveFloat | None = None
    """The update is scaled by `lora_alpha / rank`. By default twice the rank."""
    dropout: float = Field(0.05, ge=0, lt=1)
    """Dropout on the adapter's input."""
    rslora: bool = False
    """Divide `lora_alpha` by the square root of the rank, and not by the rank. AdaLoRA cannot."""
    experts: bool = False
    """Adapt each expert of a mixture as well. They get no dropout. Only `lora` can."""
    lr_ratio: PositiveFloat = 1.0
    """LoRA+: B trains at so many times the learning rate."""

    compiles = True
    peft_type = "LORA"
    understood = frozenset(
        {"r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"}
        | {
            "init_lora_weights",
            "eva_config",
            "megatron_core",
            "qalora_group_size",
            "runtime_config",
            "target_parameters",
        }
    )

    @property
    def numerator(self) -> float:
        return self.lora_alpha or 2 * self.rank

    @property
    def gain(self) -> float:
        return self.numerator / (self.rank**0.5 if self.rslora else self.rank)

    def content(self) -> dict[str, Any]:
        return super().content() | {"lora_alpha": float(self.numerator)}

    def peft_config(self, model: Any, modules: list[str]) -> Any:
        from peft import LoraConfig

        options = {"lora_dropout": self.dropout, "use_rslora": self.rslora, "target_modules": modules}
        if self.experts:  # peft then takes no dropout, so `attach` gives it to the linear modules
            stacks = [experts.name for experts in ModelLayout.of_model(model).experts]
            options |= {"lora_dropout": 0.0, "target_parameters": stacks}
        return LoraConfig(r=self.rank, lora_alpha=self.numerator, **options)

    def attach(self, model: Any, modules: list[str]) -> None:
        super().attach(model, modules)
        if self.experts:
            for layer in map(model.get_submodule, modules):
                layer.lora_dropout["default"] = nn.Dropout(self.dropout)

    def rate_factor(self, parameter: str) -> float:
        return self.lr_ratio if "lora_B" in parameter else 1.0

    def count(self, layout: ModelLayout) -> int:
        if self.experts and not layout.experts:
            raise InputError("lora has `experts: true`, and the model has no experts")
        stacks = layout.experts if self.experts else ()
        return super().count(layout) + sum(x.count * self.rank * (x.inputs + x.outputs) for x in stacks)

    def count_in(self, linear: Linear, layout: ModelLayout) -> int:
        return self.rank * (linear.inputs + linear.outputs)

    def factors(self, layer: Any) -> tuple[Tensor, Tensor]:
        return layer.scaling["default"] * layer.lora_B["default"].weight, layer.lora_A["default"].weight

    @classmethod
    def matches(cls, start: object, dora: bool) -> bool:
        if start not in STARTS_FROM_THE_BASE and (start != "pissa" or dora):
            raise InputError(
                f"init_lora_weights={start} changed the base model's weights, "
                "and that change cannot be reproduced exactly: "
                "save the adapter again with peft's path_initial_model_for_weight_conversion"
            )
        return start != "pissa" and not dora

    @classmethod
    def settings_in(cls, config: dict[str, Any]) -> dict[str, Any] | None:
        if not cls.matches(config.get("init_lora_weights", True), bool(config.get("use_dora"))):
            return None
        scale = {
            "rank": config["r"],
            "lora_alpha": float(config["lora_alpha"]),
            "rslora": config.get("use_rslora") or None,
        }
        return scale | {"dropout": config.get("lora_dropout")}

    def updates(self, site: Site) -> Updates:
        return {site.weight: read_factors(site)} if site.weight in site.base else _read_experts(site)
