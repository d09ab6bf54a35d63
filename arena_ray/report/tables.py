"""The report's tables."""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.resources import files

import numpy as np

from arena_ray.analysis.pareto import hypervolume
from arena_ray.planning.plan import ROLES, Arena
from arena_ray.report.formats import Table
from arena_ray.report.naming import count, interval, number, point_name, tasks, trial_name, verdict
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import PointRow, PooledRow
from arena_ray.scoring.scorer import RoleScore
from arena_ray.tasks.graders import OF_FREE_TEXT
from arena_ray.tasks.graders.verdict import FIELD

_OF_OBJECTS = {"parses": "(is JSON)", "all_fields": "(all fields)"}


def _with_change(score: RoleScore, partial: bool) -> str:
    return (
        number(score.value, ".2f")
        and f"{number(score.value, '.2f')} ({number(score.delta.value, '+.2f')}){'*' * partial}"
    )


def points(results: ArenaResults, full: bool = False) -> Table:
    header = ["trial", "point", "target", "change", "95%", "general", "change", "95%", "cut off %", "front", "verdict"]
    seeded = any(row.seeds > 1 for row in results.pooled)
    rounded = any(row.rounding_error for row in results.pooled)
    raced = any(row.partial for row in results.pooled)
    behaves, has_nats = bool(results.arena.of_role("behaviour")), bool(results.scorer.gains)
    lengths = {
        x.point: x.response_tokens for x in results.benchmarks if x.grader in OF_FREE_TEXT and x.role != "general"
    }
    header += (
        ["broken %"] * behaves
        + ["nats"] * has_nats
        + ["reply tokens"] * bool(lengths)
        + ["questions"] * raced
        + ["seeds", "sd"] * seeded
        + ["no answer %", "on front %", "KL", "kept %"] * full
        + ["rounding noise %"] * rounded
    )
    rows = []
    for row in results.pooled:
        cells, target, general = [trial_name(row), point_name(row)], row.target, row.general
        for score in (target, general):
            change = ["", ""] if row.is_base else [number(score.delta.value, "+.1f"), interval(score.delta)]
            cells += [number(score.value), *change]
        cells += [_pair(target.rates.truncated, general.rates.truncated), "yes" if row.pareto else ""]
        cells += [verdict(row), *[number(row.broken, ".0f")] * behaves, *[number(target.nats, "+.3f")] * has_nats]
        cells += [number(lengths.get(row.point), ".0f")] * bool(lengths)
        cells += [f"first {row.questions}" if row.partial else "all"] * raced
        if seeded:
            cells += [str(row.seeds), _pair(row.target_sd, row.general_sd, ".1f")]
        if full:
            cells += [_pair(target.rates.no_answer, general.rates.no_answer), number(100 * row.front_share, ".0f")]
            cells.append(_pair(row.target_probe.kl, row.general_probe.kl, ".3f"))
            cells.append(number(row.general_drift.kept_general, ".0f"))
        rows.append(cells + [number(100 * row.rounding_error)] * rounded)
    note = "These scores use all questions. The recommendation is picked on one half and measured on the other, so its"
    note += " numbers and order can differ. A pair of numbers is target / general. Each trial's best point is bold."
    note += " Broken % counts everyday replies such as a bare label or a loop." * behaves
    note += " Nats is the change in the target's log-probability per token." * has_nats
    note += " A contender cannot be ruled out as the best."
    note += " A point that a race stopped has scores on its first questions only." * raced
    note += " On front % is how often a point is on the front when questions are resampled." * full
    note += " Kept % is how often its likeliest next token is the base's, on general prompts." * full
    marked = {place for place, row in enumerate(results.pooled) if row.chosen}
    return Table("points", "Every point", header, rows, f"{tasks(results.arena)} {note}", marked)


def _pair(target: float, general: float, form: str = ".0f") -> str:
    return " / ".join(filter(None, (number(target, form), number(general, form))))


def _spelt_out(header: list[str]) -> dict[str, str]:
    """The paper's "math general" is the general score after tuning on mathematics. A lone domain goes unnamed."""
    if len({column.split()[-2] for column in header if column.endswith(" general")}) == 1:
        return {column: re.sub(r"\S+ (target|general)$", r"\1 score", column) for column in header}
    return {column: re.sub(r"(\S+) general$", r"general, after tuning on \1", column) for column in header}


def _wide(
    arenas: Sequence[ArenaResults], name: str, title: str, chosen: list[list[PooledRow]], with_point: bool
) -> Table | None:
    """A row for each configuration, and the paper's two columns for each model and domain."""

    def label(row: PointRow) -> tuple[str, str]:
        return trial_name(row), point_name(row) if with_point else row.algorithm.upper().replace("BASE", "")

    found = [{label(row): row for row in rows} for rows in chosen]
    labels = list(dict.fromkeys(key for rows in found for key in rows))
    if len(labels) < 2:
        return None
    header, rows, counted = ["method", "variant" if with_point else "training"], [list(key) for key in labels], set()
    several = len({results.arena.model for results in arenas}) > 1
    for results, by_label in zip(arenas, found, strict=True):
        model = f"{results.arena.model.rpartition('/')[2]} " if several else ""
        if not with_point and model not in counted:
            counted.add(model)
            header.append(f"{model}parameters")
            for cells, key in zip(rows, labels, strict=True):
                cells.append(count(by_label[key].trainable_params) if key in by_label else "")
        header += [f"{model}{results.arena.domain} {role}" for role in ROLES]
        for cells, key in zip(rows, labels, strict=True):
            cells += [
                _with_change(by_label[key].score(role), by_label[key].partial) if key in by_label else ""
                for role in ROLES
            ]
    note = f"Scores on all questions, with the change from the base, as in the paper's Table {name[-1]}. "
    note += "* On the first questions only, as a race stopped it. " * any(x.partial for rows in chosen for x in rows)
    note += " ".join(tasks(results.arena) for results in arenas)
    return Table(name, title, header, rows, note, words=_spelt_out(header))


def table2(arenas: Sequence[ArenaResults]) -> Table | None:
    chosen = [[x for x in results.pooled if x.is_base or (x.alpha == 1 and x.final)] for results in arenas]
    return _wide(arenas, "table2", "The tuned models as they were trained, at alpha 1", chosen, with_point=False)


def table3(arenas: Sequence[ArenaResults]) -> Table | None:
    chosen = [[x for x in results.pooled if not x.is_base and x.final] for results in arenas]
    if all(row.variant == "interpolate" for rows in chosen for row in rows):
        return None
    return _wide(arenas, "table3", "Ways of rewinding", chosen, with_point=True)


_PUBLISHED = {
    "table2": {"table2": "The paper's own Table 2", "table2_later": "The later version's Table 2, in part"},
    "table3": {"table3": "The paper's own Table 3"},
}


def published(table: str, algorithms: set[str]) -> Iterator[Table]:
    for name, title in _PUBLISHED[table].items():
        header, *rows = csv.reader((files("arena_ray.report") / f"published_{name}.csv").read_text().splitlines())
        rows = [row for row in rows if header[1] != "training" or row[1].lower() in ("", *algorithms)]
        source = "the project page of PEFT-Arena (arXiv 2605.28819)" if "later" in name else "Huang et al., PEFT-Arena"
        note = f"From {source}: one seed, on their models and the full benchmarks. Not measured here."
        yield Table(f"published_{name}", title, header, rows, note, words=_spelt_out(header))


def fronts(results: ArenaResults) -> Table:
    base, *tuned = results.pooled
    rows = []
    for kind in dict.fromkeys((row.method, row.algorithm, row.anchor) for row in tuned):
        own, (method, algorithm, anchor) = (
            [row for row in tuned if (row.method, row.algorithm, row.anchor) == kind],
            kind,
        )
        method += {"none": "", "repair": " repaired"}.get(anchor, f" anchor={anchor}")
        volume = hypervolume(*(np.array([results.level(row, role) for row in (base, *own)]) for role in ROLES))
        rows.append(
            [method, algorithm.upper(), str(len(own)), str(sum(row.pareto for row in own)), number(volume, ".2f")]
        )
    note = "Hypervolume is the percentage of the 100 x 100 square that lies below and to the left of a method's "
    note += "points or the base. More is better. It has no interval, so do not rank methods by a small difference."
    return Table(
        "fronts",
        "Each method's front",
        ["method", "training", "points", "on the front", "hypervolume"],
        rows,
        f"{note} {tasks(results.arena)}",
    )


def benchmarks(results: ArenaResults) -> Table:
    described = results.arena.benchmarks
    cells: dict[tuple[str, str, str], dict[str, str]] = defaultdict(dict)
    for row in results.benchmarks:
        rates = f"{number(row.rates.truncated, '.0f')}/{number(row.rates.no_answer, '.0f')}"
        errors = f", {number(row.rates.grader_errors)}% grader errors" if row.rates.grader_errors else ""
        change = "" if row.labels.algorithm == "base" else f"{number(row.delta.value, '+.1f')} {interval(row.delta)} "
        name = trial_name(row.labels) + (f" seed={row.labels.seed}" if row.labels.seed else "")
        cells[name, row.point_label, row.point][row.benchmark] = f"{number(row.score)} {change}({rates}{errors})"
    rows = [
        [name, "" if name == "base" else point, *(scores[x.name] for x in described)]
        for (name, point, _), scores in cells.items()
    ]
    note = "Each score has its change from the base with a 95% interval. "
    note += "In round brackets: the percentage of replies that were cut off / that held no answer. Graders: "
    note += ", ".join(f"{x.name} by {x.grader}" for x in described) + f". {tasks(results.arena)}"
    note += "".join(f" {name} has no part in the choice: {why}." for name, why in results.decision.unfit.items())
    return Table("benchmarks", "Each benchmark", ["trial", "point", *(x.name for x in described)], rows, note)


def pilots(arena: Arena) -> Table | None:
    rows = [
        [
            x.label,
            f"{x.rate:g}",
            str(x.steps),
            number(x.loss, ".3f") or "diverged",
            number(x.drift, ".3f"),
            "yes" * x.chosen,
        ]
        for x in arena.pilots
        if x.has_ended
    ]
    header = ["pilot run of", "rate", "steps", "held-out loss", "drift", "chosen"]
    note = "The best rate has the least sum of held-out loss and drift from the base. Both are in nats a token."
    return Table("pilots", "Pilot runs", header, rows, note, name_columns=1) if rows else None


def fields(results: ArenaResults) -> Table | None:
    """A column for the base and for each trial's best point."""
    shown = {row.point: row for row in results.rows if row.is_base or row.chosen}
    cells: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for row in (row for row in results.benchmarks if row.point in shown):
        for name in (name for name in row.extras if name.startswith(FIELD) or name in _OF_OBJECTS):
            cells[row.benchmark, _OF_OBJECTS.get(name, name.removeprefix(FIELD))][row.point] = number(row.extras[name])
    header = ["benchmark", "field", *(f"{trial_name(row)} {point_name(row)}".strip() for row in shown.values())]
    rows = [[*names, *(by_point.get(point, "") for point in shown)] for names, by_point in sorted(cells.items())]
    return Table("fields", "Fields", header, rows, "The percentage of replies that have each right.") if rows else None


def labels(results: ArenaResults) -> Table | None:
    """For the base and each trial's best point."""
    shown, rows = {row.point: row for row in results.rows if row.is_base or row.chosen}, []
    for row in results.benchmarks:
        if row.confusions is not None and (point := shown.get(row.point)):
            mistakes = [f"{x['gold']} as {x['given']} ({x['count']})" for x in json.loads(row.confusions)[:3]]
            name = f"{trial_name(point)}{f' seed={point.seed}' if point.seed else ''} {point_name(point)}".strip()
            rows.append(
                [
                    name,
                    row.benchmark,
                    number(row.score),
                    number(row.extras["macro_f1"]),
                    number(row.rates.no_answer),
                    number(row.probability.value),
                    ", ".join(mistakes),
                ]
            )
    header = [
        "point",
        "benchmark",
        "accuracy",
        "macro-F1",
        "no label %",
        "right label's probability",
        "most often mistaken",
    ]
    return Table("labels", "Labels", header, rows) if rows else None
