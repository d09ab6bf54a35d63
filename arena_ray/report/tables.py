"""The report's tables."""

import csv
from collections.abc import Sequence
from importlib.resources import files

import numpy as np

from arena_ray.analysis.intervals import rank_correlation
from arena_ray.analysis.pareto import hypervolume
from arena_ray.evaluation.comparison import Row
from arena_ray.evaluation.record import ROLES
from arena_ray.evaluation.results import PROBE_COLUMNS, ArenaResults
from arena_ray.report.formats import Table
from arena_ray.report.naming import count, interval, number, point_name, tasks, trial_name

FEWEST_TO_CORRELATE = 5
_FLUCTUATIONS = [f"{x}{y}_fluctuation" for y in ("", "_relative") for x in ("retention", "energy")]
_WEIGHT_MEASURES = [*_FLUCTUATIONS, "stable_rank", "rho"]


def _with_change(row: Row, role: str) -> str:
    return number(row[role], ".2f") and f"{number(row[role], '.2f')} ({number(row[f'{role}_delta'], '+.2f')})"


def points(arena: ArenaResults, full: bool = False) -> Table:
    header = ["trial", "point", "target", "change", "95%", "general", "change", "95%", "cut off %", "front"]
    seeded = any(row["seeds"] > 1 for row in arena.pooled)
    rounded = any(row["rounding_error"] for row in arena.pooled)
    header += ["seeds", "sd"] * seeded + ["no answer %", "on front %", "KL"] * full + ["rounding noise %"] * rounded
    rows = []
    for row in arena.pooled:
        cells = [trial_name(row), point_name(row)]
        for role in ROLES:
            change = [number(row[f"{role}_delta"], "+.1f"), interval(row, f"{role}_delta")]
            cells += [number(row[role]), *(["", ""] if row["algorithm"] == "base" else change)]
        cells += [_pair(row, "{}_truncated"), "yes" if row["pareto"] else ""]
        cells += [str(row["seeds"]), _pair(row, "{}_sd", ".1f")] * seeded
        cells += [
            _pair(row, "{}_no_answer"),
            number(100 * row["front_share"], ".0f"),
            _pair(row, "kl_{}", ".3f"),
        ] * full
        rows.append(cells + [number(100 * row["rounding_error"])] * rounded)
    note = "Pairs are target / general. Bold is each trial's best point on the selection half."
    note += " On front % is how often a point is on the front when questions are resampled." * full
    marked = {place for place, row in enumerate(arena.pooled) if row["chosen"]}
    return Table("points", "Every point", header, rows, f"{tasks(arena.record)} {note}", marked)


def _pair(row: Row, column: str, form: str = ".0f") -> str:
    return " / ".join(filter(None, (number(row[column.format(role)], form) for role in ROLES)))


def _wide(
    arenas: Sequence[ArenaResults], name: str, title: str, chosen: list[list[Row]], with_point: bool
) -> Table | None:
    """A row for each configuration, and the paper's two columns for each model and domain."""

    def label(row: Row) -> tuple[str, str]:
        return trial_name(row), point_name(row) if with_point else row["algorithm"].upper().replace("BASE", "")

    found = [{label(row): row for row in rows} for rows in chosen]
    labels = list(dict.fromkeys(key for rows in found for key in rows))
    if len(labels) < 2:
        return None
    header, rows, counted = ["method", "variant" if with_point else "training"], [list(key) for key in labels], set()
    several = len({arena.record.model for arena in arenas}) > 1
    for arena, by_label in zip(arenas, found, strict=True):
        model = f"{arena.record.model.rpartition('/')[2]} " if several else ""
        if not with_point and model not in counted:
            counted.add(model)
            header.append(f"{model}parameters")
            for cells, key in zip(rows, labels, strict=True):
                cells.append(count(by_label[key]["trainable_params"]) if key in by_label else "")
        header += [f"{model}{arena.record.domain} {role}" for role in ROLES]
        for cells, key in zip(rows, labels, strict=True):
            cells += [_with_change(by_label[key], role) if key in by_label else "" for role in ROLES]
    note = "Percent on every question, with the change from the base. " + " ".join(tasks(x.record) for x in arenas)
    return Table(name, title, header, rows, note)


def table2(arenas: Sequence[ArenaResults]) -> Table | None:
    chosen = [
        [x for x in arena.pooled if x["algorithm"] == "base" or (x["alpha"] == 1 and x["final"])] for arena in arenas
    ]
    return _wide(arenas, "table2", "The tuned models (in the form of the paper's Table 2)", chosen, with_point=False)


def table3(arenas: Sequence[ArenaResults]) -> Table | None:
    chosen = [[x for x in arena.pooled if x["algorithm"] != "base" and x["final"]] for arena in arenas]
    if all(row["variant"] == "interpolate" for rows in chosen for row in rows):
        return None
    return _wide(arenas, "table3", "Ways of rewinding (in the form of the paper's Table 3)", chosen, with_point=True)


def published(name: str, algorithms: set[str]) -> Table:
    header, *rows = csv.reader((files("arena_ray.report") / f"published_{name}.csv").read_text().splitlines())
    rows = [row for row in rows if header[1] != "training" or row[1].lower() in ("", *algorithms)]
    note = "From Huang et al., PEFT-Arena: one seed, on their models and the full benchmarks. Not measured here."
    return Table(f"published_{name}", f"The paper's own Table {name[-1]}", header, rows, note)


def fronts(arena: ArenaResults) -> Table:
    base, *tuned = arena.pooled
    rows = []
    for method, algorithm in dict.fromkeys((row["method"], row["algorithm"]) for row in tuned):
        own = [row for row in tuned if (row["method"], row["algorithm"]) == (method, algorithm)]
        volume = hypervolume(*(np.array([row[role] for row in (base, *own)]) for role in ROLES))
        rows.append(
            [method, algorithm.upper(), str(len(own)), str(sum(row["pareto"] for row in own)), number(volume, ".2f")]
        )
    note = "Hypervolume is the percentage of the 100 x 100 square that a method's points and the base dominate."
    return Table(
        "fronts",
        "Each method's front",
        ["method", "training", "points", "on the front", "hypervolume"],
        rows,
        f"{note} {tasks(arena.record)}",
    )


def benchmarks(arena: ArenaResults) -> Table:
    described = arena.record.benchmarks
    cells: dict[tuple[str, str, str], dict[str, str]] = {}
    for row in arena.benchmarks:
        rates = "/".join(number(row[rate], ".0f") for rate in ("truncated", "no_answer"))
        errors = f", {number(row['grader_errors'])}% grader errors" if row["grader_errors"] else ""
        name = trial_name(row) + (f" seed={row['seed']}" if row["seed"] else "")
        cells.setdefault((name, row["point_label"], row["point"]), {})[row["benchmark"]] = (
            f"{number(row['score'])} ({rates}{errors})"
        )
    rows = [
        [name, "" if name == "base" else point, *(scores[x.name] for x in described)]
        for (name, point, _), scores in cells.items()
    ]
    note = "In brackets: the percentage of replies that were cut off / that held no answer. Graders: "
    note += ", ".join(f"{x.name} by {x.grader}" for x in described) + f". {tasks(arena.record)}"
    return Table("benchmarks", "Each benchmark", ["trial", "point", *(x.name for x in described)], rows, note)


def predictors(arena: ArenaResults) -> Table | None:
    """Probes exist for every point; spectra for each checkpoint, which is its point at alpha 1."""
    scored = list({x["point"]: x for x in arena.rows if x["status"] == "ok" and x["alpha"] != 0}.values())
    measures = {name: [(x[name], x["general_delta"]) for x in scored if x[name] is not None] for name in PROBE_COLUMNS}
    if arena.spectra is not None:
        means = (
            arena.spectra.group_by("checkpoint").aggregate([(name, "mean") for name in _WEIGHT_MEASURES]).to_pylist()
        )
        whole = {x["checkpoint"]: x["general_delta"] for x in scored if x["alpha"] == 1}
        for name in _WEIGHT_MEASURES:
            measures[name] = [(x[f"{name}_mean"], whole[x["checkpoint"]]) for x in means if x["checkpoint"] in whole]
    found = []
    for name, pairs in measures.items():
        if len(pairs) >= FEWEST_TO_CORRELATE:
            values, changes = np.array(sorted(pairs)).T
            rho, low, high = rank_correlation(values, -changes)
            if not np.isnan(rho):
                found.append((-abs(rho), name, f"{rho:+z.2f}", f"[{low:+z.2f}, {high:+z.2f}]", str(len(pairs))))
    if not found:
        return None
    note = "Spearman's correlation with the loss of general score. Points of one trial are not independent, so the "
    note += f"intervals are optimistic. {tasks(arena.record)}"
    rows = [list(row[1:]) for row in sorted(found)]
    return Table("predictors", "What predicts forgetting", ["measure", "correlation", "95%", "points"], rows, note)
