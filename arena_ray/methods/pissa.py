"""PiSSA and MiLoRA: LoRA whose factors start as singular triplets of W, so that dW = s (BA - B0 A0)."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from arena_ray.errors import InputError
from arena_ray.methods.adapter import Adapter, Site, stored_name
from arena_ray.methods.lora import Lora, read_factors
from arena_ray.models.layout import Linear, ModelLayout
from arena_ray.models.source import Source
from arena_ray.models.weights import Weights
from arena_ray.updates import LowRank, Updates
from arena_ray.updates.basis import Basis


class Pissa(Lora):
    """LoRA that starts from the largest singular triplets of each weight."""

    experts: Literal[False] = False

    quantizes = False  # it rewrites the base

    def triplets(self, rank: int) -> slice:
        return slice(0, rank)

    def first_factors(self, basis: Basis, rank: int, gain: float) -> tuple[Tensor, Tensor]:
        """B0 and A0, such that gain B0 A0 is the chosen part of W."""
        chosen = self.triplets(rank)
        root = (basis.s[chosen] / gain).sqrt()
        return basis.u[:, chosen] * root, (basis.v[:, chosen] * root).T.contiguous()

    def targets(self, layout: ModelLayout) -> list[Linear]:
        targets = super().targets(layout)
        if self.rank > (limit := min(min(linear.inputs, linear.outputs) for linear in targets)):
            raise InputError(f"rank {self.rank} is more than the {limit} singular values of the smallest weight")
        return targets

    @torch.no_grad()
    def attach(self, model: Any, modules: list[str]) -> None:
        super().attach(model, modules)
        for layer in map(model.get_submodule, modules):
            weight = layer.base_layer.weight
            b, a = self.first_factors(Basis.of(weight), self.rank, self.gain)
            layer.lora_B["default"].weight.data = b.clone()
            layer.lora_A["default"].weight.data = a.clone()
            self._keep_residual(layer, weight, b, a)

    def _keep_residual(self, layer: Any, weight: Tensor, b: Tensor, a: Tensor) -> None:
        """The frozen weight becomes what the first factors leave of W."""
        frozen = layer.base_layer.weight
        weight, b, a = (x.to(frozen.device, torch.float32) for x in (weight, b, a))
        layer.first_factors = {"first_B": b, "first_A": a}
        frozen.data = (weight - self.gain * b @ a).to(frozen.dtype)

    def start_from(self, model: Any, source: Source, base: Weights) -> None:
        """With the checkpoint's own first factors: another decomposition differs where singular values nearly tie."""
        for site in Adapter.load(source, base).sites(base, None, self.shared_tensors):
            if site.is_adapted:
                tuned = read_factors(site)
                stored = -tuned.b[:, self.rank :], tuned.a[self.rank :]
                first = stored if len(tuned.a) > self.rank else self._first_factors_in_peft(site, tuned)
                self._keep_residual(model.get_submodule(site.module), base[site.weight], *first)
        super().start_from(model, source, base)

    def _first_factors_in_peft(self, site: Site, tuned: LowRank) -> tuple[Tensor, Tensor]:
        """peft trained on what its fp32 SVD left of W, rounding included."""
        u, s, vt = torch.linalg.svd(site.base[site.weight].float(), full_matrices=False)
        return self.first_factors(Basis(u, s, vt.T), len(tuned.a), tuned.gain)

    def snapshot(self, model: nn.Module) -> Adapter:
        adapter = super().snapshot(model)
        first = {
            stored_name(f"{name}.{part}"): tensor
            for name, layer in model.named_modules()
            for part, tensor in vars(layer).get("first_factors", {}).items()
        }
        return Adapter(adapter.config, {**adapter.tensors, **first}, frozenset(first))

    def for_storage(self, adapter: Adapter) -> Adapter:
        """A plain LoRA of rank 2r on the original base, which no reader can get wrong."""
        tensors = {}
        for name, tensor in adapter.tensors.items():
            if name.endswith("lora_A.weight"):
                tensors[name] = torch.cat([tensor, adapter.tensors[name.replace("lora_A.weight", "first_A")]])
            elif name.endswith("lora_B.weight"):
                tensors[name] = torch.cat([tensor, -adapter.tensors[name.replace("lora_B.weight", "first_B")]], 1)
            elif not name.endswith(("first_A", "first_B")):
                tensors[name] = tensor
        numerator = self.numerator * (2**0.5 if self.rslora else 2)
        return Adapter(adapter.config | {"r": 2 * self.rank, "lora_alpha": numerator}, tensors)

    def trained_tensor(self, adapter: Adapter, parameter: str) -> Tensor:
        return super().trained_tensor(adapter, parameter).narrow(0 if "lora_A" in parameter else 1, 0, self.rank)

    @classmethod
    def matches(cls, start: object, dora: bool) -> bool:
        return start == "pissa"

    def updates(self, site: Site) -> Updates:
        if site.weight not in site.base:
            raise InputError(f"PiSSA on the experts {site.module} cannot be read exactly")
        tuned = read_factors(site)
        if "first_A" in site.parts:
            b = site.take("first_B")
            a = site.take("first_A")
        elif site.config.get("init_lora_weights") == "pissa" and tuned.fits(site.shape):
            b, a = self._first_factors_in_peft(site, tuned)
        else:
            return {site.weight: tuned}
        # BA - B0 A0 = (B - B0) A + B0 (A - A0): the large, nearly equal products are never formed.
        return {site.weight: LowRank(torch.cat([tuned.b - b, b], 1), torch.cat([tuned.a, tuned.a - a]), tuned.gain)}


class MiLora(Pissa):
    """LoRA that starts from the smallest singular triplets of each weight."""

    def triplets(self, rank: int) -> slice:
        return slice(-rank, None)

    @classmethod
    def matches(cls, start: object, dora: bool) -> bool:
        return False  # peft has no MiLoRA
