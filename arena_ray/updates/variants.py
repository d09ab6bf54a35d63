"""Ways of keeping part of a checkpoint's updates."""

import re
from abc import abstractmethod
from collections import defaultdict
from statistics import fmean
from typing import ClassVar, Literal, Self

import torch
from pydantic import Field, field_validator
from torch import Tensor

from arena_ray.errors import InputError
from arena_ray.models.weights import Weights
from arena_ray.settings import Settings
from arena_ray.store.keys import seed_of
from arena_ray.updates.rotation import Rotation
from arena_ray.updates.update import Updates


class Variant(Settings):
    """A way to make a weaker model of a checkpoint, with no training."""

    name: ClassVar[str]

    @abstractmethod
    def apply(self, updates: Updates, base: Weights) -> Updates:
        """A weight that is left out of the result stays the base's, bit for bit."""

    def suited(self, rotates: bool) -> Self | None:
        """This variant as it applies to a method that rotates or to one that adds; None if it does not."""
        return self

    def check(self, layers: int) -> None:
        """Refuse a model that it cannot apply to."""

    @property
    def label(self) -> str:
        return " ".join([self.name, *(f"{k}={v}" for k, v in self.model_dump(exclude_defaults=True).items())])

    @property
    def identity(self) -> object:
        """Equal for two variants that give the same weights."""
        return self.name, self.content()


class Interpolate(Variant):
    """Alpha 0 is the base and 1 the tuned model. A rotation has three paths between them.

    `generator` is R(alpha Q), the paper's equation 8; `strength` is R(sqrt(alpha) Q), which scales rho by alpha;
    `dense` is W + alpha dW, the only path of every other update.
    """

    name = "interpolate"
    alpha: float = Field(default=1.0, ge=0, le=2)
    """How much of the update to keep, from 0 to 2."""
    path: Literal["generator", "strength", "dense"] = "generator"
    """For OFT: scale the generator by alpha, scale it by the root of alpha, or take the straight line."""

    def apply(self, updates: Updates, base: Weights) -> Updates:
        if self.alpha in (0, 1):
            return updates if self.alpha else {}
        factor = self.alpha**0.5 if self.path == "strength" else self.alpha
        return {
            name: update.turn(factor)
            if isinstance(update, Rotation) and self.path != "dense"
            else update.scale(self.alpha)
            for name, update in updates.items()
        }

    def suited(self, rotates: bool) -> Self:
        return self if rotates else self.model_copy(update={"path": "dense"})

    @property
    def label(self) -> str:
        return f"alpha={self.alpha:g}"

    @property
    def identity(self) -> object:
        return float(self.alpha) if self.alpha in (0, 1) else super().identity


def layer_strengths(updates: Updates, base: Weights) -> dict[int, float]:
    """rho of each decoder layer: the mean over its updated matrices."""
    by_layer = defaultdict(list)
    for name, update in updates.items():
        if (layer := base.layout.layer_of(name)) is not None and (weight := base[name]).ndim == 2:
            by_layer[layer].append(update.strength(weight))
    return {layer: fmean(by_layer[layer]) for layer in sorted(by_layer)}


class _MatchStrength(Variant):
    """iOFT: layer l is turned by sqrt(rho_ref / rho_l). A layer that did not move is left alone."""

    only_shrink: bool = False
    """Never make a layer's update larger than it was."""

    @abstractmethod
    def reference(self, strengths: list[float]) -> float: ...

    def apply(self, updates: Updates, base: Weights) -> Updates:
        strengths = layer_strengths(updates, base)
        if any(rho < 0 for rho in strengths.values()):
            raise InputError(
                f"{self.name}: a layer's strength (rho) is negative, because its OFT matrix is far from a rotation; "
                "use `interpolate`"
            )
        if not any(strengths.values()):
            return updates
        reference = self.reference(list(strengths.values()))
        factors: dict[int | None, float] = {layer: (reference / rho) ** 0.5 for layer, rho in strengths.items() if rho}
        if self.only_shrink:
            factors = {layer: factor for layer, factor in factors.items() if factor < 1}
        layers = {name: base.layout.layer_of(name) for name in updates}
        return {n: u.turn(factors[layers[n]]) if layers[n] in factors else u for n, u in updates.items()}


class SafeRho(_MatchStrength):
    """Every layer gets the mean strength of the first five that were adapted."""

    name = "safe_rho"

    def reference(self, strengths: list[float]) -> float:
        return fmean(strengths[:5])


class MinRho(_MatchStrength):
    """Every layer gets the least strength of any that moved."""

    name = "min_rho"

    def reference(self, strengths: list[float]) -> float:
        return min(rho for rho in strengths if rho)


class BlockDrop(Variant):
    """Q is zeroed in a seeded random fraction p of each weight's blocks, with no rescaling."""

    name = "block_drop"
    p: float = Field(ge=0, le=1)
    """The share of the blocks to drop."""
    seed: int = 0
    """The seed that picks them."""

    def suited(self, rotates: bool) -> Self | None:
        return self if rotates else None

    def apply(self, updates: Updates, base: Weights) -> Updates:
        return {n: u.without_blocks(self._draw(n, u)) if isinstance(u, Rotation) else u for n, u in updates.items()}

    def _draw(self, name: str, rotation: Rotation) -> Tensor:
        generator = torch.Generator().manual_seed(seed_of(self.seed, name))
        blocks = len(rotation.generator)
        # Rounding at random keeps the fraction right over a model whose weights have few blocks each.
        count = int(self.p * blocks + torch.rand((), generator=generator, dtype=torch.float64))
        return torch.randperm(blocks, generator=generator) < count


class LayerDrop(Variant):
    """The update is removed from a range of layers such as `18-27`, counted from 0, both ends included."""

    name = "layer_drop"
    layers: str
    """The layers that get the base's weights, such as `18-27`. They count from 0, and both ends are included."""

    @field_validator("layers", mode="before")
    @classmethod
    def _is_range(cls, value: object) -> str:
        bounds = re.fullmatch(r"(\d+)(?:-(\d+))?", str(value))
        if not bounds or int(bounds[1]) > int(bounds[2] or bounds[1]):
            raise ValueError("give a layer or a range such as 18-27")
        return str(value)

    @property
    def dropped(self) -> range:
        ends = [int(end) for end in self.layers.split("-")]
        return range(ends[0], ends[-1] + 1)

    def check(self, layers: int) -> None:
        if self.dropped[-1] >= layers:
            raise InputError(f"layer_drop {self.layers}: the model's layers are 0-{layers - 1}")

    def apply(self, updates: Updates, base: Weights) -> Updates:
        return {name: update for name, update in updates.items() if base.layout.layer_of(name) not in self.dropped}


VARIANTS: dict[str, type[Variant]] = {v.name: v for v in (Interpolate, SafeRho, MinRho, BlockDrop, LayerDrop)}
