"""`arena-ray export`."""

from collections.abc import Sequence
from pathlib import Path

from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.checkpoints.export import export
from arena_ray.config.grid import one_variant
from arena_ray.config.loading import parse

NOTABLE_LOSS = 0.05


def rounding_remark(lost: float) -> str:
    remark = f"; rounding to its dtype moved it by {lost:.0%} of the update, which `--dtype float32` avoids"
    return remark if lost > NOTABLE_LOSS else ""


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
    lost = export(Checkpoint.open(checkpoint, base, data_dir), chosen, out, dtype, adapter)
    print(f"wrote {chosen.label} to {out}{rounding_remark(lost)}")
