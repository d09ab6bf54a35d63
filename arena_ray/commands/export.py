"""`arena-ray export`."""

import json
from collections.abc import Sequence
from pathlib import Path

from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.checkpoints.export import export
from arena_ray.config.grid import one_variant
from arena_ray.config.parsing import parse
from arena_ray.errors import ArenaError, printable
from arena_ray.planning.plan import Plan
from arena_ray.report.naming import full_name
from arena_ray.report.recommendation import recommend
from arena_ray.report.terminal import Terminal
from arena_ray.scoring.results import ArenaResults
from arena_ray.store.files import Store

NOTABLE_NOISE = 0.05


def export_recommended(
    store: Store, plan: Plan, results: ArenaResults, out: Path, data_dir: Path | None, terminal: Terminal
) -> None:
    verdict = recommend(store, plan, results)
    if (point := verdict.exported) is None:
        raise ArenaError(f"nothing was exported. {verdict.headline} {verdict.meaning}")
    base = next(trial.base for trial in results.arena.trials if trial.key == point.trial)
    variant = one_variant(point.variant, json.loads(point.variant_options))
    export(Checkpoint.open(str(point.checkpoint), base, data_dir), variant, out, plan.engine_dtype)
    Store(str(out)).write("report.html", store.read(f"sweeps/{plan.name}/report.html") or b"")
    terminal.say(f"wrote {full_name(point)} to {out}, in {plan.engine_dtype} as it was scored, with its report")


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
