"""`arena-ray analyze`."""

import re
from collections.abc import Sequence
from pathlib import Path

from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.commands.outputs import require_replaceable
from arena_ray.config.schema import Resources
from arena_ray.errors import ArenaError, InputError
from arena_ray.hardware import this_machine
from arena_ray.models.layout import ModelLayout
from arena_ray.report import spectra
from arena_ray.report.drawing import chart_files
from arena_ray.report.terminal import Terminal
from arena_ray.runners import choose_runner, started
from arena_ray.scoring.rows import Labels, SpectrumRow
from arena_ray.store.columns import to_table
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.work.decompose import Decomposition, read_spectra
from arena_ray.work.graph import Graph
from arena_ray.work.train import KeyedCheckpoint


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
    for name in ("spectra.parquet", "figures"):
        require_replaceable(out / name, lambda _: Store(str(out)).has_table("spectra.parquet"))
    selection = [int(x) for x in layers.split(",")] if layers else None, re.findall(r"[^,\s]+", kinds or "")
    work = {name: _decompositions(Checkpoint.open(name, base, data_dir), *selection) for name in names}
    store.create()
    with Terminal() as terminal:
        terminal.divert(store.local_folder() / "analyze.log")
        if graph := Graph(store, (piece for pieces in work.values() for piece in pieces)):
            terminal.say(f"taking {len(graph.pending)} spectra")
            resources = Resources(gpu=gpu)
            with started(choose_runner(None, resources, this_machine()), store, resources) as runner:
                runner.run(graph)
        for name, failure in graph.outcomes.items():
            if failure:
                raise ArenaError(f"{Path(name).stem}: {failure}")
        rows = [row for name, pieces in work.items() for piece in pieces for row in _rows(store, name, piece)]
        if not rows:
            raise InputError("the checkpoints changed none of the chosen modules")
        folder = Store(str(out))
        folder.write_table("spectra.parquet", to_table(SpectrumRow, rows), replace=True)
        for chart in spectra.charts(rows):
            for suffix, content in chart_files(chart).items():
                folder.write(f"figures/{chart.name}.{suffix}", content)
        terminal.table(spectra.summary(rows))
        terminal.say(f"wrote {out / 'spectra.parquet'} and {out / 'figures'}")


def _decompositions(checkpoint: Checkpoint, layers: list[int] | None, kinds: list[str]) -> list[Decomposition]:
    checkpoint.verify()
    digest = checkpoint.base.digest()
    layout = ModelLayout.of_config(checkpoint.base.config()).require_supported()
    keyed = KeyedCheckpoint(key_of(digest, checkpoint.digest()), checkpoint)
    return [Decomposition(keyed, digest, module) for module in layout.select(layers, kinds)]


def _rows(store: Store, name: str, work: Decomposition) -> list[SpectrumRow]:
    method = work.keyed.checkpoint.method_name
    labels = Labels(trial=work.keyed.key, trial_label=f"{method} {name[-32:]}")
    stored = read_spectra(store, work.keyed.key, [work.module])
    return [SpectrumRow(spectrum=spectrum, checkpoint=name, labels=labels, method=method) for spectrum in stored]
