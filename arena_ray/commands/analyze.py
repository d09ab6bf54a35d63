"""`arena-ray analyze`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from arena_ray.analysis.stored_spectra import analyse_weight, read_spectra, select_modules, spectrum_name
from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.cluster.connection import connect
from arena_ray.config.schema import Resources
from arena_ray.errors import ArenaError, InputError
from arena_ray.models.architecture import Architecture
from arena_ray.report import spectra, style
from arena_ray.report.terminal import Terminal
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of

Work = dict[tuple[str, str], dict[str, Checkpoint]]
"""By base digest and module: the checkpoints, by key."""


def run(
    names: Sequence[str],
    base: str | None,
    data_dir: Path | None,
    layers: str | None,
    kinds: str | None,
    gpu: bool,
    store: Store,
    out: Path,
) -> None:
    if layers and not re.fullmatch(r"\d+(, *\d+)*", layers):
        raise InputError(f"--layers {layers}: give numbers with commas between them, such as 0,14,27")
    selection = [int(x) for x in layers.split(",")] if layers else None, re.findall(r"[^,\s]+", kinds or "")
    work: Work = defaultdict(dict)
    opened = {}
    for name in names:
        checkpoint = Checkpoint.open(name, base, data_dir)
        checkpoint.verify()
        digest = checkpoint.base.digest()
        modules = select_modules(Architecture.of_config(checkpoint.base.config()), *selection)
        key = key_of(digest, checkpoint.digest())
        opened[name] = checkpoint, key, modules
        for module in (module for module in modules if not store.has_table(spectrum_name(key, module))):
            work[digest, module][key] = checkpoint
    store.create()
    with Terminal() as terminal:
        terminal.divert(store.local_folder() / "analyze.log")
        if work:
            terminal.say(f"taking the spectra of {len(work)} weights")
            _compute(store, work, gpu)
        table = pa.concat_tables(_labelled(store, name, *rest) for name, rest in opened.items())
        if not len(table):
            raise InputError("the checkpoints changed none of the chosen modules")
        folder = Store(str(out))
        folder.write_table("spectra.parquet", table, replace=True)
        for figure in spectra.figures(table):
            for suffix, content in style.render(figure).items():
                folder.write(f"figures/{figure.name}.{suffix}", content)
        terminal.table(spectra.summary(table))
        terminal.say(f"wrote {out / 'spectra.parquet'} and {out / 'figures'}")


def _compute(store: Store, work: Work, gpu: bool) -> None:
    with connect():
        from arena_ray.cluster.analysis import run_tasks
        from arena_ray.cluster.capacity import find_slot

        slot, _ = find_slot(Resources(gpu=gpu), 1)
        calls = [(module, (analyse_weight, digest, module, x)) for (digest, module), x in work.items()]
        for module, failure in run_tasks(store, slot, calls):
            if failure:
                raise ArenaError(f"{module}: {failure}")


def _labelled(store: Store, name: str, checkpoint: Checkpoint, key: str, modules: list[str]) -> pa.Table:
    table, label = read_spectra(store, key, modules), f"{checkpoint.method_name} {name[-32:]}"
    for column, value in {
        "checkpoint": name,
        "method": checkpoint.method_name,
        "trial": key,
        "trial_label": label,
    }.items():
        table = table.append_column(column, pa.repeat(value, len(table)))
    return table
