"""Figures and a table of the updates' spectra."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from arena_ray.analysis.spectra import Spectrum
from arena_ray.report.chart import Axis, Chart, Panel, Pen, Series, pens
from arena_ray.report.formats import Table
from arena_ray.report.naming import number, trial_name
from arena_ray.scoring.rows import SpectrumRow

MAX_PANELS = 24
_MEASURES: dict[str, Callable[[Spectrum], float]] = {
    "strength rho": lambda x: x.rho,
    "stable rank": lambda x: x.stable_rank,
    "retention fluctuation / mean": lambda x: x.retention_relative_fluctuation,
    "energy fluctuation / mean": lambda x: x.energy_relative_fluctuation,
}

_INDEX = Axis("singular direction")

ByTrial = dict[str, list[SpectrumRow]]
Pens = dict[str, Pen]


def _by_trial(rows: Sequence[SpectrumRow]) -> ByTrial:
    """Returns the spectra of the final checkpoint of each configuration's first seed."""
    by_trial = defaultdict(list)
    first_seeds: dict[str, str] = {}
    for row in rows:
        first_seed = first_seeds.setdefault(trial_name(row.labels), row.labels.trial)
        if row.final and row.labels.trial == first_seed:
            by_trial[row.labels.trial].append(row)
    return by_trial


def _of_module(trials: ByTrial, module: str) -> list[tuple[str, Spectrum]]:
    return [(key, row.spectrum) for key, rows in trials.items() for row in rows if row.spectrum.module == module]


def summary(rows: Sequence[SpectrumRow]) -> Table:
    lines = []
    for own in _by_trial(rows).values():
        spectra = [row.spectrum for row in own]
        modes = Counter(x.mode for x in spectra if x.mode).most_common()
        worst = max((x.orthogonality_error for x in spectra if x.orthogonality_error is not None), default=None)
        means = [number(fmean(map(measure, spectra)), ".3g") for measure in _MEASURES.values()]
        shares = ", ".join(f"{mode} {weights / len(own):.0%}" for mode, weights in modes)
        lines.append([trial_name(own[0].labels), str(len(own)), *means[1:], means[0], shares, number(worst, ".1e")])
    header = ["trial", "weights", *list(_MEASURES)[1:], "rho", "modes", "worst orthogonality error"]
    note = "Means over the weights. Mode A: jagged retention; B: spiky energy; C: both smooth; D: both rough."
    return Table("spectra", "The updates' spectra", header, lines, note, name_columns=1)


def charts(rows: Sequence[SpectrumRow]) -> Iterator[Chart]:
    trials = _by_trial(rows)
    firsts = [own[0] for own in trials.values()]
    own_pens = pens((x.labels.trial, x.method, x.labels.algorithm or "sft", trial_name(x.labels)) for x in firsts)
    if trials:
        yield _overview(trials, own_pens)
        yield _profiles(trials, own_pens)
        yield from (_every_direction(trials, own_pens, profile) for profile in ("energy", "retention"))
        yield _by_layer(trials, own_pens)
    if rotations := {key: own for key, own in trials.items() if own[0].spectrum.orthogonality_error is not None}:
        yield _alignment(rotations, own_pens)


def _middle_module(trials: ByTrial) -> str:
    """Of those that most trials changed."""
    common = Counter(row.spectrum.module for rows in trials.values() for row in rows)
    most = max(common.values())
    modules = [module for module, count in common.items() if count == most]
    return modules[len(modules) // 2]


def _axis(label: str, values: Sequence[float]) -> Axis:
    """Logarithmic if the values span more than twentyfold."""
    return Axis(label, log=bool(values) and 0 < 20 * min(values) < max(values))


def _overview(trials: ByTrial, pens: Pens) -> Chart:
    spreads: dict[str, Callable[[Spectrum], Any]] = {
        "stable rank": lambda x: x.stable_rank,
        "retention": lambda x: x.retention,
        "energy": lambda x: x.energy,
        "retention fluctuation": lambda x: x.retention_fluctuation,
        "energy fluctuation": lambda x: x.energy_fluctuation,
    }
    panels = []
    names = Axis("", limits=(-0.6, len(trials) - 0.4), names=[pens[key].label for key in trials])
    for label, measure in spreads.items():
        series = []
        for place, (key, rows) in enumerate(trials.items()):
            values = np.hstack([measure(row.spectrum) for row in rows])
            low, first, middle, third, high = np.percentile(values, [5, 25, 50, 75, 95]).tolist()
            series.append(Series([low, high], [place] * 2, Pen(colour=pens[key].colour, marker=None)))
            series.append(Series([first, third], [place] * 2, Pen(colour=pens[key].colour, marker=None, width=7)))
            series.append(Series([middle], [place], Pen(marker="diamond", line=None)))
        panels.append(Panel(_axis(label, [value for line in series for value in line.x]), names, series))
    shows = "Over all analysed weights: the median, the quartiles, and 5% to 95%. "
    shows += "A low stable rank means that an update acts in few directions."
    inches = 4.4, 1.2 + 0.3 * len(trials)
    return Chart("spectra_overview", "Rank, size and smoothness of the updates", shows, panels, inches)


def _every_direction(trials: ByTrial, pens: Pens, profile: str) -> Chart:
    module = _middle_module(trials)
    shown = _of_module(trials, module)
    panels = []
    for key, spectrum in shown[:MAX_PANELS]:
        dots = _along(getattr(spectrum, profile), Pen(colour=pens[key].colour, line=None, size=1.5))
        panels.append(Panel(_INDEX, Axis(profile), [dots], pens[key].label))
    shows = f"One dot for each singular direction of {module}, strongest first. Each panel has its own scale."
    if len(shown) > MAX_PANELS:
        shows += f" The first {MAX_PANELS} trials are shown."
    title = f"The {profile} along every direction"
    return Chart(f"spectra_{profile}", title, shows, panels, (2.6, 1.9), columns=4, is_on_the_page=False)


def _along(values: Any, pen: Pen) -> Series:
    return Series(range(len(values)), values.tolist(), pen)


def _profiles(trials: ByTrial, pens: Pens) -> Chart:
    module = _middle_module(trials)
    shown = _of_module(trials, module)
    panels = []
    for profile in ("retention", "energy"):
        series = [_along(getattr(x, profile), replace(pens[key], marker=None, width=0.7)) for key, x in shown]
        panels.append(Panel(_INDEX, _axis(profile, [value for line in series for value in line.y if value]), series))
    shows = f"Along each singular direction of {module} in the base. Retention is how far the update changes "
    shows += "that direction's strength, and energy is how much it adds to that direction's output."
    return Chart("spectra", "Retention and energy", shows, panels, (4.8, 3.2))


def _by_layer(trials: ByTrial, pens: Pens) -> Chart:
    panels = []
    for label, measure in _MEASURES.items():
        series = []
        for key, rows in trials.items():
            by_layer = defaultdict(list)
            for row in rows:
                by_layer[row.spectrum.layer or 0].append(measure(row.spectrum))
            layers = sorted(by_layer)
            series.append(Series(layers, [fmean(by_layer[layer]) for layer in layers], pens[key]))
        values = [value for line in series for value in line.y]
        panels.append(Panel(Axis("layer", whole=True), _axis(label, values), series))
    shows = "Means over each layer's weights. Strength is how far a weight moved, relative to its size."
    return Chart("layers", "Strength, rank and fluctuation by layer", shows, panels, (4.8, 2.5), 2)


def _alignment(trials: ByTrial, pens: Pens) -> Chart:
    names = [row.spectrum.module for row in next(iter(trials.values()))]
    same_kind = [name for name in names if name.endswith(names[-1].rpartition(".")[2])]
    panels = []
    for module in dict.fromkeys(same_kind[place] for place in (0, len(same_kind) // 2, -1)):
        alignments = [(key, spectrum.sva) for key, spectrum in _of_module(trials, module) if spectrum.sva is not None]
        series = [_along(sva, replace(pens[key], marker=None, width=0.7)) for key, sva in alignments]
        panels.append(Panel(_INDEX, Axis("alignment"), series, module))
    shows = "The cosine between each of the base's right singular vectors and its image under OFT. 1 is no turn."
    return Chart("sva", "Singular vector alignment", shows, panels)
