"""LoRA: dW = (lora_alpha / r) B A."""

import re
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from arena_ray.errors import InputError
from arena_ray.methods.adapter import Site
from arena_ray.methods.low_rank_method import LowRankMethod
from arena_ray.models.layout import Linear, ModelLayout
from arena_ray.updates import LowRank, Updates

# The other starts rewrite the base, which the adapter does not record.
STARTS_FROM_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


def _for_module(site: Site, patterns: str, default: str) -> float:
    overrides = (site.config.get(patterns) or {}).items()
    return next((v for k, v in overrides if re.fullmatch(rf"(.*\.)?({k})", site.module)), site.config[default])


def read_factors(site: Site) -> LowRank:
    if "lora_embedding_A" in site.parts:
        b, a = site.take("lora_embedding_A").T, site.take("lora_embedding_B").T
    else:
        b, a = site.take("lora_B.weight"), site.take("lora_A.weight")
    rank = _for_module(site, "rank_pattern", "r")
    if not len(a) == b.shape[1] == rank:
        raise InputError(f"adapter_config.json gives {site.module} rank {rank}, but its tensors have rank {len(a)}")
    divisor = rank**0.5 if site.config.get("use_rslora") else rank
    return LowRank(b, a, _for_module(site, "alpha_pattern", "lora_alpha") / divisor)


class Lora(LowRankMethod):
    rank: PositiveInt = 8
    lora_alpha: PositiveFloat | None = None
    """Twice the rank by default."""
    dropout: float = Field(0.05, ge=0, lt=1)
    rslora: bool = False
    """Divide `lora_alpha` by the square root of the rank, and not by the rank."""

    ADDED = ("rslora",)
    peft_type = "LORA"
    understood = frozenset(
        {"r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"}
        | {"init_lora_weights", "eva_config", "megatron_core", "qalora_group_size", "runtime_config"}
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
        return LoraConfig(r=self.rank, lora_alpha=self.numerator, **options)

    def count_in(self, linear: Linear, layout: ModelLayout) -> int:
        return self.rank * (linear.inputs + linear.outputs)

    def factors(self, layer: Any) -> tuple[Tensor, Tensor]:
        return layer.scaling["default"] * layer.lora_B["default"].weight, layer.lora_A["default"].weight

    @classmethod
    def matches(cls, start: object, dora: bool) -> bool:
        if start not in STARTS_FROM_THE_BASE and (start != "pissa" or dora):
            raise InputError(
                f"init_lora_weights={start} rewrote the base in a way that cannot be redone exactly: "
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
        return {site.weight: read_factors(site)}
