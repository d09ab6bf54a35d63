"""AdaLoRA: dW = (lora_alpha / init_rank) B diag(E) A, with the least important ranks pruned as it trains."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import torch
from pydantic import NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn

from arena_ray.methods.adapter import PREFIX, Adapter, Site, stored_name
from arena_ray.methods.lora import Lora
from arena_ray.models.layout import Linear, ModelLayout
from arena_ray.updates import LowRank, Updates

_RUNNING_MEANS = ("exp_avg_ipt", "exp_avg_unc", "ipt")


def _tuner(model: Any) -> Any:
    return model.peft_model.base_model


class AdaLora(Lora):
    """`rank` is the mean that is left. Pruning runs from 10% to 80% of the updates."""

    init_rank: PositiveInt | None = None
    """The rank before pruning. By default one and a half times `rank`."""
    orthogonality: NonNegativeFloat = 0.5
    """The weight of the penalty that keeps the factors orthogonal."""
    prune: bool = True
    """Prune to a mean of `rank`. The paper's code never does, and so keeps `init_rank`."""
    rslora: Literal[False] = False
    experts: Literal[False] = False

    needs_length = True
    peft_type = "ADALORA"
    understood = Lora.understood | {
        *("target_r", "init_r", "tinit", "tfinal", "deltaT", "beta1", "beta2", "orth_reg_weight", "total_step")
    }

    @property
    def first_rank(self) -> int:
        return self.init_rank or (3 * self.rank + 1) // 2

    @model_validator(mode="after")
    def _prunes(self) -> Self:
        if self.first_rank <= self.rank:
            raise ValueError("init_rank must be above rank")
        return self

    def peft_config(self, model: Any, modules: list[str]) -> Any:
        from peft import AdaLoraConfig

        return AdaLoraConfig(
            target_r=self.rank,
            init_r=self.first_rank,
            lora_alpha=self.numerator,
            lora_dropout=self.dropout,
            orth_reg_weight=self.orthogonality,
            total_step=model.planned_updates,
            tinit=model.planned_updates // 10,
            tfinal=model.planned_updates // 5,
            deltaT=1,  # so that a snapshot's ranks are the live ones at every step
            target_modules=modules,
        )

    def count_in(self, linear: Linear, layout: ModelLayout) -> int:
        return self.first_rank * (linear.inputs + linear.outputs + 1)

    def factors(self, layer: Any) -> tuple[Tensor, Tensor]:
        gain = layer.scaling["default"] / (self.first_rank + 1e-5)
        return gain * layer.lora_B["default"], layer.lora_E["default"] * layer.lora_A["default"]

    def penalty(self, model: nn.Module) -> Tensor:
        """The mean of ||A A^T - I||_F and ||B^T B - I||_F, weighted."""
        factors = [p if "lora_A" in n else p.T for n, p in model.named_parameters() if "lora_A" in n or "lora_B" in n]
        grams = torch.stack([factor @ factor.T for factor in factors])
        return self.orthogonality * (grams - torch.eye(self.first_rank, device=grams.device)).norm(dim=(1, 2)).mean()

    def after_update(self, model: nn.Module, number: int) -> None:
        if self.prune:
            _tuner(model).update_and_allocate(number)

    def state(self, model: nn.Module) -> dict[str, Tensor]:
        tuner = _tuner(model)
        means = {f"{kind}/{n}": x for kind in _RUNNING_MEANS for n, x in getattr(tuner.rankallocator, kind).items()}
        kept = tuner.peft_config["default"].rank_pattern or {}
        return means | {f"kept/{name}": torch.tensor(mask) for name, mask in kept.items()}

    def restore(self, model: nn.Module, state: Mapping[str, Tensor]) -> None:
        tuner = _tuner(model)
        kept = {}
        for key, tensor in state.items():
            kind, name = key.split("/")
            if kind == "kept":
                kept[name] = tensor.tolist()
            else:
                getattr(tuner.rankallocator, kind)[name] = tensor.to(model.get_parameter(name).device, copy=True)
        tuner.peft_config["default"].rank_pattern = kept or None

    def trained_tensor(self, adapter: Adapter, parameter: str) -> Tensor:
        """A pruned rank comes back as zeros."""
        stored = super().trained_tensor(adapter, parameter)
        module = stored_name(parameter).removeprefix(PREFIX).rpartition(".")[0]
        if (kept := (adapter.config.get("rank_pattern") or {}).get(f"{module}.lora_E")) is None:
            return stored
        expand = torch.eye(len(kept))[:, kept]
        return stored @ expand.T if "lora_B" in parameter else expand @ stored

    @classmethod
    def settings_in(cls, config: dict[str, Any]) -> dict[str, Any]:
        return {
            "rank": config["target_r"],
            "init_rank": config["init_r"],
            "lora_alpha": float(config["lora_alpha"]),
            "dropout": config.get("lora_dropout"),
            "orthogonality": config.get("orth_reg_weight"),
        }

    def updates(self, site: Site) -> Updates:
        rank = site.config["init_r"]
        gain = (site.config["lora_alpha"] or rank) / (rank + 1e-5)
        return {site.weight: LowRank(site.take("lora_B"), site.take("lora_A"), gain, ranks=site.take("lora_E")[:, 0])}
