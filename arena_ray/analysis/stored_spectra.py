"""The spectra of one weight across many checkpoints, with the base's decomposition made once and stored."""

from collections.abc import Mapping, Sequence
from dataclasses import fields

import pyarrow as pa
from safetensors.torch import load_file

from actors.decoder import default_device
from arena_ray.analysis.spectra import Spectrum, spectrum
from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.errors import InputError, unknown
from arena_ray.models.architecture import Architecture
from arena_ray.models.weights import layer_of, save_tensors
from arena_ray.store.files import Store
from arena_ray.updates.basis import Basis

RECIPE = 1

_TYPES = dict.fromkeys(("retention", "energy", "sva"), pa.list_(pa.float32())) | {"mode": pa.string()}
SCHEMA = pa.schema(
    [("module", pa.string()), ("layer", pa.int32())]
    + [(field.name, _TYPES.get(field.name, pa.float64())) for field in fields(Spectrum)]
)


def spectrum_name(checkpoint_key: str, module: str) -> str:
    return f"spectra/{checkpoint_key}-{RECIPE}/{module}.parquet"


def select_modules(architecture: Architecture, layers: Sequence[int] | None, kinds: Sequence[str] | None) -> list[str]:
    known = {linear.kind for linear in architecture.linears}
    for kind in set(kinds or ()) - known:
        raise unknown("module", kind, known)
    for layer in set(layers or ()) - set(range(architecture.layers)):
        raise InputError(f"there is no layer {layer} to analyse: the model's are 0-{architecture.layers - 1}")
    chosen = [linear.name for linear in architecture.linears if linear.kind in (kinds or known)]
    return [name for name in chosen if not layers or layer_of(name) in layers]


def analyse_weight(store: Store, base_digest: str, module: str, checkpoints: Mapping[str, Checkpoint]) -> None:
    """Store a spectrum for each checkpoint, by its key. One that left the weight alone gets an empty table."""
    name, device = f"{module}.weight", default_device()
    base = next(iter(checkpoints.values())).base_weights()
    weight = base[name].to(device).float()
    stored = f"bases/{base_digest}-{RECIPE}/{module}"
    if not store.has_folder(stored):
        with store.new_folder(stored) as folder:
            save_tensors(vars(Basis.of(weight)), folder / "basis.safetensors")
    basis = Basis(**load_file(store.folder(stored) / "basis.safetensors", str(device)))
    place = {"module": module, "layer": layer_of(module)}
    for key, checkpoint in checkpoints.items():
        update = checkpoint.updates([module], base).get(name)
        rows = [place | vars(spectrum(update, weight, basis))] if update else []
        store.write_table(spectrum_name(key, module), pa.Table.from_pylist(rows, SCHEMA))


def read_spectra(store: Store, checkpoint_key: str, modules: Sequence[str]) -> pa.Table:
    tables = [store.read_table(spectrum_name(checkpoint_key, module)) for module in modules]
    return pa.concat_tables([SCHEMA.empty_table(), *(table.cast(SCHEMA) for table in tables if table is not None)])
