"""Figures and a table of the updates' spectra."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import pyarrow as pa

from arena_ray.evaluation.comparison import Row
from arena_ray.report import style
from arena_ray.report.formats import Table
from arena_ray.report.naming import number, trial_name
from arena_ray.report.style import Picture

MAX_PROFILES = 12
_PROFILES = ("retention", "energy", "sva")
_MEASURES = {
    "stable_rank": "stable rank",
    "retention_relative_fluctuation": "retention fluctuation / mean",
    "energy_relative_fluctuation": "energy fluctuation / mean",
}


def _by_trial(table: pa.Table, final: bool = True) -> dict[str, list[Row]]:
    """Scalars only, of each configuration's first seed. `place` is the row's place in the table."""
    found: dict[str, list[Row]] = defaultdict(list)
    first: dict[str, str] = {}
    for place, row in enumerate(table.drop_columns(list(_PROFILES)).to_pylist()):
        if first.setdefault(trial_name(row), row["trial"]) == row["trial"] and (row.get("final", True) or not final):
            found[row["trial"]].append(row | {"place": place})
    return found


def summary(table: pa.Table) -> Table:
    rows = []
    for own in _by_trial(table).values():
        modes = Counter(row["mode"] for row in own if row["mode"]).most_common()
        errors = [row["orthogonality_error"] for row in own if row["orthogonality_error"] is not None]
        means = [number(fmean(row[name] for row in own), ".3g") for name in (*_MEASURES, "rho")]
        shares = ", ".join(f"{mode} {weights / len(own):.0%}" for mode, weights in modes)
        rows.append([trial_name(own[0]), str(len(own)), *means, shares, number(max(errors, default=None), ".1e")])
    header = ["trial", "weights", *_MEASURES.values(), "rho", "modes", "worst orthogonality error"]
    note = "Means over the weights. Mode A: jagged retention; B: spiky energy; C: both smooth; D: both rough."
    return Table("spectra", "The updates' spectra", header, rows, note)


def figures(table: pa.Table, source: str = "") -> Iterator[Picture]:
    trials = _by_trial(table)
    pens = style.pens((key, rows[0]["method"], trial_name(rows[0])) for key, rows in trials.items())
    if trials:
        yield _profiles(table, trials, pens, source)
        yield _by_layer(trials, pens, source)
    if rotations := {key: rows for key, rows in trials.items() if rows[0]["orthogonality_error"] is not None}:
        yield _alignment(table, rotations, pens, source)
    if stepped := {
        k: rows for k, rows in _by_trial(table, final=False).items() if len({x.get("step") for x in rows}) > 1
    }:
        yield _over_steps(stepped, pens, source)


def _profiles(table: pa.Table, trials: dict[str, list[Row]], pens: dict[str, Any], source: str) -> Picture:
    common = Counter(row["module"] for rows in trials.values() for row in rows)
    modules = [module for module, count in common.items() if count == max(common.values())]
    module = modules[len(modules) // 2]
    shown = [(key, row) for key, rows in trials.items() for row in rows if row["module"] == module][:MAX_PROFILES]
    figure, panels = style.panels(2, size=(4.8, 3.2))
    for axes, name, label in zip(panels, _PROFILES, ("retention |u' dW v|", "energy ||dW v||"), strict=False):
        for key, row in shown:
            axes.plot(table[name][row["place"]].as_py(), **pens[key] | {"marker": "", "linewidth": 0.7, "alpha": 0.8})
        axes.set(xlabel="singular index", ylabel=label)
        if any(row["rho"] for _, row in shown):
            axes.set_yscale("log")
    caption = f"Of {module}, along the base's singular vectors, as the paper's Figures 2 and 8."
    return Picture("spectra", "Retention and energy", caption, style.finish(figure, source))


def _mean_by(rows: list[Row], axis: str, measure: str) -> tuple[list[int], list[float]]:
    places = sorted({row[axis] for row in rows})
    return places, [fmean(row[measure] for row in rows if row[axis] == place) for place in places]


def _measures(trials: dict[str, list[Row]], pens: dict[str, Any], axis: str, source: str) -> Any:
    measures = {"rho": "strength rho", **_MEASURES}
    figure, panels = style.panels(len(measures), columns=2, size=(4.8, 2.5))
    for axes, (measure, label) in zip(panels, measures.items(), strict=True):
        lines = {key: _mean_by(rows, axis, measure) for key, rows in trials.items()}
        for key, line in lines.items():
            axes.plot(*line, **pens[key])
        values = [value for _, line in lines.values() for value in line]
        axes.set(xlabel=axis, ylabel=label, yscale="log" if 0 < 20 * min(values) < max(values) else "linear")
        axes.xaxis.get_major_locator().set_params(integer=True)
    return style.finish(figure, source)


def _by_layer(trials: dict[str, list[Row]], pens: dict[str, Any], source: str) -> Picture:
    caption = "Means over each layer's modules. iOFT evens out the first panel."
    return Picture("layers", "Rho, rank and fluctuation by layer", caption, _measures(trials, pens, "layer", source))


def _over_steps(trials: dict[str, list[Row]], pens: dict[str, Any], source: str) -> Picture:
    figure = _measures({key: rows for key, rows in trials.items() if key in pens}, pens, "step", source)
    return Picture("spectra_over_steps", "Spectra during training", "Means over the weights.", figure)


def _alignment(table: pa.Table, trials: dict[str, list[Row]], pens: dict[str, Any], source: str) -> Picture:
    first = next(iter(trials.values()))
    same_kind = [row["module"] for row in first if row["module"].endswith(first[-1]["module"].rpartition(".")[2])]
    modules = list(dict.fromkeys(same_kind[place] for place in (0, len(same_kind) // 2, -1)))
    figure, panels = style.panels(len(modules))
    for axes, module in zip(panels, modules, strict=True):
        for key, row in [(key, row) for key, rows in trials.items() for row in rows if row["module"] == module][
            :MAX_PROFILES
        ]:
            axes.plot(table["sva"][row["place"]].as_py(), **pens[key] | {"marker": "", "linewidth": 0.7})
        axes.set(xlabel="singular index", ylabel="|cos|")
        axes.set_title(style.text(module), fontsize=9)
        axes.ticklabel_format(axis="y", useOffset=False)
    caption = "As the paper's Figure 3: a right singular vector that OFT did not turn is at 1."
    return Picture("sva", "Singular vector alignment", caption, style.finish(figure, source))
