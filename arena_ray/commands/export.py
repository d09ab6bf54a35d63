"""`arena-ray export`."""

from collections.abc import Sequence
from pathlib import Path

from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.checkpoints.export import export
from arena_ray.config.grid import one_variant
from arena_ray.config.parsing import parse
from arena_ray.errors import printable

NOTABLE_NOISE = 0.05


def run(
    checkpoint: str,
    base: str | None,
    data_dir: Path | None,
    variant: str,
    options: Sequence[str],
    out: Path,
    dtype: str | None,
    adapter: bool,
) -> None:
    pairs = (option.partition("=") for option in options)
    chosen = one_variant(variant, {key: parse(value, f"--set {key}") for key, _, value in pairs})
    noise = export(Checkpoint.open(checkpoint, base, data_dir), chosen, out, dtype, adapter)
    print(f"wrote {chosen.label} to {printable(out)}")
    if dtype is None and noise > NOTABLE_NOISE:
        print(
            f"Rounding to the base's dtype added noise of {noise:.0%} of the update. "
            "To get exactly the weights that a sweep scored, give its engine_dtype as --dtype."
        )
