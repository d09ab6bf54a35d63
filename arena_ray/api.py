"""The functions for notebooks and scripts. Each imports what it needs when it is called."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow as pa
    from torch import nn

    from arena_ray.config.loading import Config
    from arena_ray.scoring.comparison import Comparison
    from arena_ray.updates import Update

StrPath = str | PathLike[str]
Benchmarks = StrPath | Mapping[str, Any] | Sequence[StrPath | Mapping[str, Any]]


def run_sweep(
    sweep: Any,
    *,
    out: StrPath | None = None,
    profile: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    storage: StrPath | None = None,
    data_dir: StrPath | None = None,
    runner: str | None = None,
) -> pa.Table:
    """Run or resume a sweep and return its results. A point that failed is a row with status `failed`.

    `sweep` is a data file, a shipped name, a YAML file, or a mapping of what such a file holds. A DataFrame, a
    `datasets.Dataset` or a list of dicts serves wherever a data file does. `overrides` are as `--set`, and `runner` is
    `local` or `ray`. With `out`, the recommended point is exported there, and it raises if there is none.
    A sweep that lists `stages` returns the results of each method's last stage.
    """
    import pyarrow as pa

    from arena_ray.commands import sweep as command
    from arena_ray.commands.stages import last_sweeps
    from arena_ray.commands.storage import open_store

    with _config(sweep, profile, overrides, data_dir) as config:
        command.run(config, open_store(_text(storage)), runner, Path(out) if out else None)
    names = last_sweeps(config) if config.sweep.stages else [config.sweep.name]
    return pa.concat_tables([load_results(name, storage=storage) for name in names], promote_options="default")


def plan(
    sweep: Any,
    *,
    profile: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    storage: StrPath | None = None,
    data_dir: StrPath | None = None,
) -> dict[str, Any]:
    """What `run_sweep` would run with the same arguments, and its cost, as `arena-ray plan --json` prints it."""
    from arena_ray.commands.plan import estimated
    from arena_ray.commands.storage import open_store

    with _config(sweep, profile, overrides, data_dir) as config:
        _, estimate = estimated(config, open_store(_text(storage)))
        return json.loads(json.dumps(asdict(estimate)))


def rewind(
    checkpoint: StrPath,
    out: StrPath,
    *,
    target: Benchmarks = (),
    general: Benchmarks = (),
    max_drop: float = 5.0,
    dtype: str | None = None,
    base: StrPath | None = None,
    profile: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    storage: StrPath | None = None,
    data_dir: StrPath | None = None,
) -> pa.Table:
    """Race a checkpoint's rewound points and export the best to `out`. Returns them all, with that one `recommended`.

    A benchmark is a name, a file, or a mapping as in a sweep file. If none is recommended, it raises.
    """
    from arena_ray.commands import rewind as command
    from arena_ray.commands.storage import open_store

    with _with_files({"target": target, "general": general, "overrides": overrides}) as given:
        flags = _flags(given["target"]), _flags(given["general"]), max_drop, profile, _sets(given["overrides"])
        config = command.describe(fspath(checkpoint), _text(base), *flags, Path(data_dir) if data_dir else None)
        command.run(config, open_store(_text(storage)), Path(out), dtype)
    return load_results(config.sweep.name, storage=storage)


def check(
    checkpoint: StrPath,
    *,
    target: Benchmarks = (),
    general: Benchmarks = (),
    max_drop: float | None = None,
    base: StrPath | None = None,
    profile: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    storage: StrPath | None = None,
    data_dir: StrPath | None = None,
) -> dict[str, Any]:
    """Score a checkpoint as it is. Returns what `arena-ray check --json` prints, with the verdict under `passed`."""
    from arena_ray.commands import check as command
    from arena_ray.commands.rewind import describe
    from arena_ray.commands.storage import open_store

    with _with_files({"target": target, "general": general, "overrides": overrides}) as given:
        flags = _flags(given["target"]), _flags(given["general"]), None, profile, _sets(given["overrides"])
        config = describe(fspath(checkpoint), _text(base), *flags, Path(data_dir) if data_dir else None)
        return command.run(config, open_store(_text(storage)), max_drop, None, is_quiet=False)


def score(
    grader: str,
    file: Any,
    *,
    out: StrPath | None = None,
    protocol: str = "arena",
    judge: Mapping[str, Any] | None = None,
    rubric: str | None = None,
    storage: StrPath | None = None,
) -> dict[str, Any]:
    """Grade a file of saved responses, and return what `arena-ray score` prints. `judge` is as in a sweep file."""
    from arena_ray.commands import score as command
    from arena_ray.commands.storage import open_store

    settings = {**(judge or {}), "rubric": rubric}
    store = open_store(_text(storage))
    with _with_files({"rows": file}) as given:
        return command.run(grader, Path(given["rows"]), Path(out) if out else None, protocol, settings, store)


def load_results(name: str, *, storage: StrPath | None = None, table: str = "results") -> pa.Table:
    """One of a sweep's tables: `results`, `pooled`, `benchmarks`, `spectra`, `replies`, `history`, `rollouts`,
    `pilots` or `stages`.

    Of a sweep that is running or was stopped, it gives what there is so far.
    """
    from arena_ray.commands.results import load
    from arena_ray.commands.storage import open_store

    return load(open_store(_text(storage)), name, table)


def compare(a: str, b: str, *, storage: StrPath | None = None) -> Comparison:
    """`a` less `b` on their shared questions. Each is a sweep, or a trial or point in one: `"mine:lora alpha=0.5"`.

    The result's `differences` and `flipped` are pyarrow tables.
    """
    from arena_ray.commands.storage import open_store
    from arena_ray.scoring import comparison, lookup

    store = open_store(_text(storage))
    return comparison.compare(store, lookup.look_up(store, a), lookup.look_up(store, b))


def read_updates(checkpoint: StrPath, *, base: StrPath | None = None) -> dict[str, Update]:
    """What training did, by tensor name. `update.delta(weight)` is the change; `update.apply(weight)` the result."""
    from arena_ray.checkpoints.checkpoint import Checkpoint
    from arena_ray.updates.update import Transposed

    opened = Checkpoint.open(fspath(checkpoint), _text(base))
    opened.verify()
    base_weights = opened.base_weights()
    transposed = base_weights.layout.transposed
    return {name: Transposed(x) if name in transposed else x for name, x in opened.updates(base=base_weights).items()}


def apply_variant(
    model: nn.Module, checkpoint: StrPath, variant: str = "interpolate", *, base: StrPath | None = None, **options: Any
) -> None:
    """Set a loaded transformers model's weights to a variant of a checkpoint, such as `alpha=0.5`.

    They are merged from the base's files, so calls do not add up.
    """
    from arena_ray.checkpoints.checkpoint import Checkpoint
    from arena_ray.config.grid import one_variant

    opened = Checkpoint.open(fspath(checkpoint), _text(base))
    opened.load_into(model, opened.accept(one_variant(variant, options)))


def export(
    checkpoint: StrPath,
    out: StrPath,
    variant: str = "interpolate",
    *,
    base: StrPath | None = None,
    dtype: str | None = None,
    adapter: bool = False,
    format: str = "safetensors",
    quantize: str | None = None,
    register: str | None = None,
    storage: StrPath | None = None,
    **options: Any,
) -> Path:
    """Write a sweep's point by its name, or a variant of a checkpoint, as `arena-ray export` does."""
    from arena_ray.commands.export import Export
    from arena_ray.commands.storage import open_store

    how = _text(base), None, dtype, adapter, format, quantize, register
    Export(Path(out), open_store(_text(storage)), print, *how).named(fspath(checkpoint), variant, options)
    return Path(out)


def predict(
    model: StrPath, rows: Any, *, out: StrPath | None = None, column: str | None = None, base: StrPath | None = None
) -> list[dict[str, Any]]:
    """Apply an exported model to a file, a DataFrame or a list of dicts, as `arena-ray predict` does.

    Each row comes back with its `prediction`, and for a label with its `probability`.
    """
    from arena_ray.commands.predict import run

    with _with_files({"rows": rows}) as given:
        return run(Path(model), Path(given["rows"]), Path(out) if out else None, column, _text(base), print)


def _text(path: StrPath | None) -> str | None:
    return None if path is None else fspath(path)


def _sets(overrides: Mapping[str, Any] | None) -> list[str]:
    return [f"{key}={json.dumps(value, default=str)}" for key, value in (overrides or {}).items()]


def _flags(benchmarks: Benchmarks) -> list[str]:
    several = [benchmarks] if isinstance(benchmarks, str | PathLike | Mapping) else benchmarks
    return [json.dumps(dict(entry), default=str) if isinstance(entry, Mapping) else fspath(entry) for entry in several]


@contextmanager
def _with_files(settings: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    from arena_ray.tasks.in_memory import SCRATCH_PREFIX, saved_in

    with TemporaryDirectory(prefix=SCRATCH_PREFIX) as folder:
        yield saved_in(Path(folder), settings, "")


@contextmanager
def _config(
    sweep: Any,
    profile: str | None,
    overrides: Mapping[str, Any] | None,
    data_dir: StrPath | None,
) -> Iterator[Config]:
    from arena_ray.cluster.hardware import hardware_at_hand
    from arena_ray.config.loading import load_config
    from arena_ray.store.digests import file_digest

    with _with_files({"sweep": sweep, "overrides": overrides}) as given:
        sets = _sets(given["overrides"])
        if not isinstance(sweep, str | PathLike | Mapping):  # rows have no name, so their content gives them one
            sets.insert(0, f"name=sweep-{file_digest(Path(given['sweep']))[:8]}")
        yield load_config(given["sweep"], profile, sets, Path(data_dir) if data_dir else None, hardware_at_hand())
