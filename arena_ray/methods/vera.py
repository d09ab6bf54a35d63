"""VeRA: dW = diag(b) B diag(d) A, with B and A random, frozen and shared by every module."""

from typing import Any

from pydantic import Field, PositiveInt
from torch import Tensor

from arena_ray.errors import InputError
from arena_ray.methods.adapter import Site
from arena_ray.methods.low_rank_method import LowRankMethod
from arena_ray.models.layout import Linear, ModelLayout
from arena_ray.updates import LowRank, Updates


class Vera(LowRankMethod):
    """Vector-based random matrix adaptation, which trains only the two diagonals."""

    rank: PositiveInt = 256
    """The rank of the frozen random projections."""
    d_initial: float = 0.1
    """The initial value of the vector d."""
    dropout: float = Field(0.05, ge=0, lt=1)
    """Dropout on the adapter's input."""

    usual_rate = 2e-2
    peft_type = "VERA"
    understood = frozenset({"r", "projection_prng_key", "save_projection", "vera_dropout", "d_initial", "init_weights"})
    shared_tensors = ("base_model.vera_B", "base_model.vera_A")

    def peft_config(self, model: Any, modules: list[str]) -> Any:
        from peft import VeraConfig

        return VeraConfig(r=self.rank, d_initial=self.d_initial, vera_dropout=self.dropout, target_modules=modules)

    def count_in(self, linear: Linear, layout: ModelLayout) -> int:
        return linear.outputs + self.rank

    def factors(self, layer: Any) -> tuple[Tensor, Tensor]:
        b, a = layer.vera_B["default"][: layer.out_features], layer.vera_A["default"][:, : layer.in_features]
        return layer.vera_lambda_b["default"][:, None] * b, layer.vera_lambda_d["default"][:, None] * a

    @classmethod
    def settings_in(cls, config: dict[str, Any]) -> dict[str, Any]:
        return {"rank": config["r"], "d_initial": config.get("d_initial"), "dropout": config.get("vera_dropout")}

    def updates(self, site: Site) -> Updates:
        if len(site.shared) < 2:
            raise InputError("this VeRA adapter was saved without its projections (save_projection=False)")
        (b, a) = (site.shared[name] for name in self.shared_tensors)
        (outputs, inputs) = site.shape
        rows = site.take("vera_lambda_b")
        ranks = site.take("vera_lambda_d")
        return {site.weight: LowRank(b[:outputs], a[:, :inputs], rows=rows, ranks=ranks)}
