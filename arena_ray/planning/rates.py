"""How fast one slot trains and generates: as `arena-ray doctor` measured it, or else by assumption."""

from dataclasses import asdict, dataclass

from arena_ray.config.schema import Sweep
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of


@dataclass(frozen=True)
class Rates:
    training_flops: float = 400e12
    generation_flops: float = 60e12
    origin: str = "round figures for an H100, not measured; `arena-ray doctor` measures them"

    def save(self, store: Store, sweep: Sweep, train_dtype: str) -> None:
        store.write_json(_name(sweep, train_dtype), {"rates": asdict(self)})

    @classmethod
    def load(cls, store: Store, sweep: Sweep, train_dtype: str) -> "Rates":
        stored = store.read_json(_name(sweep, train_dtype))
        return cls(**stored["rates"]) if stored else cls()

    def hours_to_train(self, tokens: float, parameters: int, flops_per_weight: float) -> float:
        return tokens * flops_per_weight * parameters / self.training_flops / 3600

    def hours_to_generate(self, tokens: float, parameters: int) -> float:
        return tokens * 2 * parameters / self.generation_flops / 3600

    def __str__(self) -> str:
        training, generation = self.training_flops / 1e12, self.generation_flops / 1e12
        return f"a slot trains at {training:.3g} TFLOP/s and generates at {generation:.3g} TFLOP/s: {self.origin}"


def _name(sweep: Sweep, train_dtype: str) -> str:
    return f"doctor/rates-{key_of(sweep.resources.gpu, train_dtype, sweep.engine, sweep.engine_dtype)}.json"
