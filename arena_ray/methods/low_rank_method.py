"""What the methods that add a product BA to a weight have in common in training."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Any

from torch import Tensor

from arena_ray.methods import fused
from arena_ray.methods.peft_method import PeftMethod
from arena_ray.models.layout import Linear


class LowRankMethod(PeftMethod):
    """A method whose update is the product of two thin factors."""

    if TYPE_CHECKING:  # each method declares these fields, with its own defaults
        rank: int
        dropout: float

    @abstractmethod
    def factors(self, layer: Any) -> tuple[Tensor, Tensor]:
        """B [out, r] and A [r, in] of peft's live `layer`, with every scale folded in."""

    def forward(self, layer: Any, x: Tensor) -> Tensor:
        base = layer.base_layer
        dropped = fused.dropout(x, self.dropout if layer.training else 0)
        return fused.biased(fused.low_rank(x, base.weight, *self.factors(layer), dropped), base.bias)

    def saved_bytes(self, linear: Linear, tokens: int, width: int) -> int:
        mask = linear.inputs if self.dropout else 0
        factors = self.rank * (linear.inputs + linear.outputs)
        return tokens * ((linear.inputs + self.rank) * width + mask) + factors * (4 + width)
