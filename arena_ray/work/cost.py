"""What a piece of work costs, and how fast one slot gets through it."""

from dataclasses import asdict, dataclass
from typing import Self

from arena_ray.config.schema import Sweep
from arena_ray.models.chat import CHARACTERS_A_TOKEN
from arena_ray.models.kernels import product_rate
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of

REPLY_SHARE = 0.5
"""Of its token limit, what a reply is assumed to take."""
CPU_SHARES = 0.45, 0.3
"""Of a processor's rate on one large product, what training and decoding reach."""


@dataclass(frozen=True)
class Cost:
    train_tokens: float = 0
    generated_tokens: float = 0
    disk_bytes: float = 0
    pass_flops: float = 0
    """Of passes over whole texts, as in training or reading prompts."""
    decoding_flops: float = 0
    judge_calls: float = 0
    judge_tokens: float = 0

    @classmethod
    def of_engine(cls, parameters: int, read: float, generated: float) -> Self:
        return cls(0, generated, generated * CHARACTERS_A_TOKEN, 2 * parameters * read, 2 * parameters * generated)

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __mul__(self, factor: float) -> "Cost":
        return Cost(*(factor * amount for amount in vars(self).values()))


@dataclass(frozen=True)
class Rates:
    """In FLOP a second."""

    training_flops: float = 400e12
    generation_flops: float = 60e12
    origin: str = "round figures for an H100, not measured; `arena-ray doctor` measures them"

    def save(self, store: Store, sweep: Sweep, train_dtype: str) -> None:
        store.write_json(_name(sweep, train_dtype), {"rates": asdict(self)})

    @classmethod
    def load(cls, store: Store, sweep: Sweep, train_dtype: str) -> Self:
        """Those that `arena-ray doctor` stored. Else a GPU's are assumed, and a processor's are timed here."""
        if stored := store.read_json(_name(sweep, train_dtype)):
            return cls(**stored["rates"])
        if sweep.resources.gpu:
            return cls()
        training, generation = (share * product_rate() for share in CPU_SHARES)
        return cls(training, generation, "from a matrix product that was timed on this machine")

    def seconds(self, cost: Cost) -> float:
        return cost.pass_flops / self.training_flops + cost.decoding_flops / self.generation_flops

    def __str__(self) -> str:
        training, generation = self.training_flops / 1e12, self.generation_flops / 1e12
        return f"a model trains at {training:.3g} TFLOP/s and generates at {generation:.3g} TFLOP/s: {self.origin}"


def _name(sweep: Sweep, train_dtype: str) -> str:
    return f"doctor/rates-{key_of(sweep.resources.gpu, train_dtype, sweep.engine, sweep.engine_dtype)}.json"
