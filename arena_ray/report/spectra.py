"""Figures and a table of the updates' spectra."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from arena_ray.analysis.spectra import Spectrum
from arena_ray.report import style
from arena_ray.report.formats import Table
from arena_ray.report.naming import number, trial_name
from arena_ray.report.style import Picture
from arena_ray.scoring.rows import SpectrumRow

MAX_PANELS = 24
_MEASURES: dict[str, Callable[[Spectrum], float]] = {
    "strength rho": lambda x: x.rho,
    "stable rank": lambda x: x.stable_rank,
    "retention fluctuation / mean": lambda x: x.retention_relative_fluctuation,
    "energy fluctuation / mean": lambda x: x.energy_relative_fluctuation,
}

ByTrial = dict[str, list[SpectrumRow]]


def _by_trial(rows: Sequence[SpectrumRow], final: bool = True) -> ByTrial:
    """Of each configuration's first seed."""
    found, first = defaultdict(list), dict[str, str]()
    for row in rows:
        if first.setdefault(trial_name(row.labels), row.labels.trial) == row.labels.trial and (row.final or not final):
            found[row.labels.trial].append(row)
    return found


def _of_module(trials: ByTrial, module: str) -> list[tuple[str, Spectrum]]:
    found = [(key, row.spectrum) for key, rows in trials.items() for row in rows if row.spectrum.module == module]
    return found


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
    return Table("spectra", "The updates' spectra", header, lines, note)


def figures(rows: Sequence[SpectrumRow], source: str = "") -> Iterator[Picture]:
    trials = _by_trial(rows)
    pens = style.pens((key, own[0].method, trial_name(own[0].labels)) for key, own in trials.items())
    if trials:
        yield _overview(trials, pens, source)
        yield _profiles(trials, pens, source)
        yield from (_every_direction(trials, pens, profile, source) for profile in ("energy", "retention"))
        figure = style.finish(_measures(trials, pens, "layer", lambda row: row.spectrum.layer or 0), source)
        caption = "Means over each layer's modules. iOFT evens out the first panel."
        yield Picture("layers", "Rho, rank and fluctuation by layer", caption, figure)
    if rotations := {key: own for key, own in trials.items() if own[0].spectrum.orthogonality_error is not None}:
        yield _alignment(rotations, pens, source)
    every_step = {key: own for key, own in _by_trial(rows, final=False).items() if key in pens}
    if stepped := {key: own for key, own in every_step.items() if len({row.step for row in own}) > 1}:
        figure = style.finish(_measures(stepped, pens, "step", lambda row: row.step or 0), source)
        yield Picture("spectra_over_steps", "Spectra during training", "Means over the weights.", figure)


def _middle_module(trials: ByTrial) -> str:
    """Of those that most trials changed."""
    common = Counter(row.spectrum.module for rows in trials.values() for row in rows)
    modules = [module for module, count in common.items() if count == max(common.values())]
    return modules[len(modules) // 2]


def _overview(trials: ByTrial, pens: dict[str, Any], source: str) -> Picture:
    spreads: dict[str, Callable[[Spectrum], Any]] = {
        "stable rank of a weight's update": lambda x: x.stable_rank,
        "retention |u' dW v|": lambda x: x.retention,
        "energy ||dW v||": lambda x: x.energy,
        "retention fluctuation": lambda x: x.retention_fluctuation,
        "energy fluctuation": lambda x: x.energy_fluctuation,
    }
    figure, panels = style.panels(len(spreads), size=(4, 1.2 + 0.22 * len(trials)))
    for place, (axes, (label, measure)) in enumerate(zip(panels, spreads.items(), strict=True)):
        values = [np.hstack([measure(row.spectrum) for row in rows]) for rows in trials.values()]
        drawn = axes.boxplot(values, orientation="horizontal", whis=(5, 95), showfliers=False, patch_artist=True)
        for box, key in zip(drawn["boxes"], trials, strict=True):
            box.set_facecolor(pens[key]["color"])
        axes.set_yticklabels([pens[key]["label"] * (place % 3 == 0) for key in trials])
        axes.set(xlabel=label, xscale="log" if all(np.percentile(x, 5) > 0 for x in values) else "linear")
    caption = "Over all analysed weights: the median, the quartiles, and 5% to 95%. This is the paper's Figure 2."
    return Picture(
        "spectra_overview", "Rank, size and smoothness of the updates", caption, style.finish(figure, source)
    )


def _every_direction(trials: ByTrial, pens: dict[str, Any], profile: str, source: str) -> Picture:
    shown = _of_module(trials, module := _middle_module(trials))
    figure, panels = style.panels(min(len(shown), MAX_PANELS), columns=4, size=(2.6, 1.9))
    for axes, (key, spectrum) in zip(panels, shown, strict=False):
        values = getattr(spectrum, profile)
        axes.scatter(range(len(values)), values, s=3, color=pens[key]["color"], linewidths=0, rasterized=True)
        axes.set_title(pens[key]["label"], fontsize=8)
        axes.set(xlabel="singular index", ylabel=profile)
    caption = (
        f"One dot for each singular direction of {module}, as in the paper's Figure 8. Each panel has its own scale."
    )
    caption += f" The first {MAX_PANELS} trials are shown." * (len(shown) > MAX_PANELS)
    return Picture(f"spectra_{profile}", f"The {profile} along every direction", caption, style.finish(figure, source))


def _profiles(trials: ByTrial, pens: dict[str, Any], source: str) -> Picture:
    shown = _of_module(trials, module := _middle_module(trials))
    figure, (retention, energy) = style.panels(2, size=(4.8, 3.2))
    for key, spectrum in shown:
        pen = pens[key] | {"marker": "", "linewidth": 0.7, "alpha": 0.8}
        retention.plot(spectrum.retention, **pen)
        energy.plot(spectrum.energy, **pen)
    scale = "log" if any(spectrum.rho for _, spectrum in shown) else "linear"
    retention.set(xlabel="singular index", ylabel="retention |u' dW v|", yscale=scale)
    energy.set(xlabel="singular index", ylabel="energy ||dW v||", yscale=scale)
    caption = f"Of {module}, along the base's singular vectors. The paper links a jagged line to forgetting."
    return Picture("spectra", "Retention and energy", caption, style.finish(figure, source))


def _measures(trials: ByTrial, pens: dict[str, Any], axis: str, place_of: Callable[[SpectrumRow], int]) -> Any:
    """A panel for each measure, with a trial's mean at each place along the axis."""
    figure, panels = style.panels(len(_MEASURES), columns=2, size=(4.8, 2.5))
    for axes, (label, measure) in zip(panels, _MEASURES.items(), strict=True):
        values = []
        for key, rows in trials.items():
            places = sorted(set(map(place_of, rows)))
            means = [fmean(measure(row.spectrum) for row in rows if place_of(row) == place) for place in places]
            axes.plot(places, means, **pens[key])
            values += means
        axes.set(xlabel=axis, ylabel=label, yscale="log" if 0 < 20 * min(values) < max(values) else "linear")
        axes.xaxis.get_major_locator().set_params(integer=True)
    return figure


def _alignment(trials: ByTrial, pens: dict[str, Any], source: str) -> Picture:
    names = [row.spectrum.module for row in next(iter(trials.values()))]
    same_kind = [name for name in names if name.endswith(names[-1].rpartition(".")[2])]
    modules = list(dict.fromkeys(same_kind[place] for place in (0, len(same_kind) // 2, -1)))
    figure, panels = style.panels(len(modules))
    for axes, module in zip(panels, modules, strict=True):
        for key, spectrum in _of_module(trials, module):
            axes.plot(spectrum.sva, **pens[key] | {"marker": "", "linewidth": 0.7})
        axes.set(xlabel="singular index", ylabel="|cos|")
        axes.set_title(style.text(module), fontsize=9)
        axes.ticklabel_format(axis="y", useOffset=False)
    caption = "As the paper's Figure 3: a right singular vector that OFT did not turn is at 1."
    return Picture("sva", "Singular vector alignment", caption, style.finish(figure, source))
