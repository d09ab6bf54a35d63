"""Decomposition: the spectrum of one weight's update. The base's own decomposition is made once and stored."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from safetensors.torch import load_file
from torch import Tensor

from arena_ray.analysis.spectra import Spectrum, spectrum
from arena_ray.models.decoder import default_device
from arena_ray.models.weights import Weights, save_tensors
from arena_ray.store.columns import from_table, to_table
from arena_ray.store.files import Store
from arena_ray.updates.basis import Basis
from arena_ray.work.train import KeyedCheckpoint, Training
from arena_ray.work.work import Work

RECIPE = 1


def _name(checkpoint_key: str, module: str) -> str:
    return f"spectra/{checkpoint_key}-{RECIPE}/{module}.parquet"


def read_spectra(
    store: Store, checkpoint_key: str, modules: Sequence[str], digest: str | None = None
) -> list[Spectrum]:
    """Of the modules that the checkpoint changed, as far as they are stored."""
    tables = store.each(lambda module: store.read_table(_name(checkpoint_key, module), digest=digest), modules)
    return [spectrum for table in tables if table is not None for spectrum in from_table(Spectrum, table)]


@dataclass(frozen=True)
class BaseWeight:
    """A weight of the base, with its singular basis."""

    weights: Weights
    weight: Tensor
    basis: Basis


@dataclass(frozen=True)
class Decomposition(Work[BaseWeight]):
    """Takes the spectrum of one checkpoint's update to one module."""

    keyed: KeyedCheckpoint
    base_digest: str
    module: str

    runs_on = "task"

    @property
    def name(self) -> str:
        return _name(self.keyed.key, self.module)

    @property
    def needs(self) -> tuple[Training, ...]:
        return self.keyed.made_by

    @property
    def inputs(self) -> tuple[str]:
        return (self.base_digest,)

    @property
    def tools_key(self) -> Hashable:
        return self.base_digest, self.module

    def is_done(self, store: Store) -> bool:
        return store.has_table(self.name, self.keyed.digest(store))

    @contextmanager
    def tools(self, store: Store) -> Iterator[BaseWeight]:
        weights = self.keyed.checkpoint.base_weights()
        device = default_device()
        weight = weights[f"{self.module}.weight"].to(device).float()
        stored = f"bases/{self.base_digest}-{RECIPE}/{self.module}"
        if not store.has_folder(stored):
            with store.new_folder(stored) as folder:
                save_tensors(vars(Basis.of(weight)), folder / "basis.safetensors")
        yield BaseWeight(weights, weight, Basis(**load_file(store.folder(stored) / "basis.safetensors", str(device))))

    def run(self, store: Store, tools: BaseWeight) -> None:
        """A checkpoint that left the weight alone gets an empty table."""
        update = self.keyed.checkpoint.updates([self.module], tools.weights).get(f"{self.module}.weight")
        spectra = [spectrum(update, tools.weight, tools.basis, self.module)] if update else []
        store.write_table(self.name, to_table(Spectrum, spectra), digest=self.keyed.digest(store))
