"""An update known only by the weight that it ends at."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from arena_ray.updates.update import Update


@dataclass(frozen=True, eq=False)
class Dense(Update):
    """An update with no structure, such as that of full fine-tuning."""

    tuned: Callable[[Tensor], Tensor]
    """Gives W' from W when it is needed, so that a whole model is never held."""

    @classmethod
    def stored(cls, tensors: Mapping[str, Tensor], name: str) -> "Dense":
        return cls(lambda _: tensors[name])

    @classmethod
    def ending_at(cls, tuned: Tensor) -> "Dense":
        return cls(lambda _: tuned)

    def split(self, weight: Tensor, rows: int) -> Iterator["Dense"]:
        """W' may depend on all of W, so it is made whole, where `weight` lies."""
        return map(Dense.ending_at, self.tuned(weight).split(rows))

    def apply(self, weight: Tensor) -> Tensor:
        return self.tuned(weight).to(weight)

    def delta(self, weight: Tensor) -> Tensor:
        return self.apply(weight) - weight
