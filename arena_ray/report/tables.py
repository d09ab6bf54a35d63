"""The report's tables."""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.resources import files

from arena_ray.planning.plan import ROLES, Arena, Role
from arena_ray.report.formats import Table
from arena_ray.report.naming import count, full_name, interval, number, point_name, score, tasks, trial_name, verdict
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import PointRow, PooledRow
from arena_ray.scoring.scorer import Change
from arena_ray.tasks.graders import kind_of
from arena_ray.tasks.graders.verdict import FIELD

ESTIMATE = "~ marks an estimate: a race stopped that point, so its change on fewer questions is added to the base."
NO_LABEL = "no label"
_OF_OBJECTS = {"parses": "(is JSON)", "all_fields": "(all fields)"}


def _with_change(row: PointRow, role: Role) -> str:
    own = row.score(role)
    return number(own.value) and f"{score(row, own.value, '.2f')} ({number(own.delta.value, '+.2f')})"


def _cells(results: ArenaResults, row: PooledRow, full: bool) -> Iterator[tuple[str, str]]:
    """Each with its heading."""
    target, general = row.target, row.general
    for role in ROLES:
        change = Change() if row.is_base else row.score(role).delta
        yield role, score(row, row.score(role).value)
        yield "change", number(change.value, "+.1f")
        yield "95%", interval(change) if full else ""
    yield "broken %", score(row, row.broken, ".0f")
    yield "nats", number(target.nats, "+.3f")
    free = (
        x for x in results.benchmarks if x.point == row.point and kind_of(x.grader).of_free_text and x.role != "general"
    )
    yield "reply tokens", number(next((x.response_tokens for x in free), None), ".0f")
    yield "seeds", str(row.seeds) if row.seeds > 1 else ""
    yield "verdict", verdict(row)
    if full:
        yield "front", "yes" if row.pareto else ""
        yield "on front %", number(100 * row.front_share, ".0f")
        yield "questions", str(row.questions)
        yield "sd", _pair(row.target_sd, row.general_sd, ".1f")
        yield "cut off %", _pair(target.rates.truncated, general.rates.truncated)
        yield "no answer %", _pair(target.rates.no_answer, general.rates.no_answer)
        yield "KL", _pair(row.target_probe.kl, row.general_probe.kl, ".3f")
        yield "rounding noise %", number(100 * row.rounding_error or None)


def points(results: ArenaResults, full: bool = False) -> Table:
    """A column that would be empty is left out."""
    columns = zip(*(_cells(results, row, full) for row in results.pooled), strict=True)
    filled = [column for column in columns if any(cell for _, cell in column)]
    header = ["trial", "point", *(column[0][0] for column in filled)]
    rows = [[trial_name(x), point_name(x), *(own[n][1] for own in filled)] for n, x in enumerate(results.pooled)]
    note = tasks(results.arena)
    if full:
        note += " A pair of numbers is target / general."
    if any(row.partial for row in results.pooled):
        note += f" {ESTIMATE}"
    return Table("points", "Every point", header, rows, note, {n for n, x in enumerate(results.pooled) if x.chosen})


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

    by_arena = [{label(row): row for row in rows} for rows in chosen]
    labels = list(dict.fromkeys(key for rows in by_arena for key in rows))
    if len(labels) < 2:
        return None
    header = ["method", "variant" if with_point else "training"]
    rows = [list(key) for key in labels]
    counted = set()
    several = len({results.arena.model for results in arenas}) > 1
    for results, by_label in zip(arenas, by_arena, strict=True):
        model = f"{results.arena.model.rpartition('/')[2]} " if several else ""
        if not with_point and model not in counted:
            counted.add(model)
            header.append(f"{model}parameters")
            for cells, key in zip(rows, labels, strict=True):
                cells.append(count(by_label[key].trainable_params) if key in by_label else "")
        header += [f"{model}{results.arena.domain} {role}" for role in ROLES]
        for cells, key in zip(rows, labels, strict=True):
            cells += [_with_change(by_label[key], role) if key in by_label else "" for role in ROLES]
    note = f"Scores on all questions, with the change from the base, as in the paper's Table {name[-1]}. "
    if any(x.partial for rows in chosen for x in rows):
        note += f"{ESTIMATE} "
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
        header, *rows = csv.reader(
            (files("arena_ray.report") / f"published_{name}.csv").read_text(encoding="utf-8").splitlines()
        )
        rows = [row for row in rows if header[1] != "training" or row[1].lower() in ("", *algorithms)]
        source = "the project page of PEFT-Arena (arXiv 2605.28819)" if "later" in name else "Huang et al., PEFT-Arena"
        note = f"From {source}: one seed, on their models and the full benchmarks. Not measured here."
        yield Table(f"published_{name}", title, header, rows, note, words=_spelt_out(header))


def benchmarks(results: ArenaResults) -> Table:
    described = results.arena.benchmarks
    sizes = {x.name: len(x.weights) for x in described}
    cells: dict[tuple[str, str, str], dict[str, str]] = defaultdict(dict)
    for row in results.benchmarks:
        mark = "~" if row.questions < sizes[row.benchmark] else ""
        rates = f"{number(row.rates.truncated, '.0f')}/{number(row.rates.no_answer, '.0f')}"
        errors = f", {number(row.rates.grader_errors)}% grader errors" if row.rates.grader_errors else ""
        change = "" if row.labels.algorithm == "base" else f"{number(row.delta.value, '+.1f')} {interval(row.delta)} "
        name = trial_name(row.labels) + (f" seed={row.labels.seed}" if row.labels.seed else "")
        cells[name, row.point_label, row.point][row.benchmark] = f"{mark}{number(row.score)} {change}({rates}{errors})"
    rows = [
        [name, "" if name == "base" else point, *(scores.get(x.name, "") for x in described)]
        for (name, point, _), scores in cells.items()
    ]
    note = "Each score has its change from the base with a 95% interval. "
    note += "In round brackets: the percentage of replies that were cut off / that held no answer. Graders: "
    note += ", ".join(f"{x.name} by {x.grader}" for x in described) + f". {tasks(results.arena)}"
    note += "".join(f" {name} has no part in the choice: {why}." for name, why in results.decision.unfit.items())
    return Table("benchmarks", "Each benchmark", ["trial", "point", *(x.name for x in described)], rows, note)


def pilots(arena: Arena) -> Table | None:
    """Every pilot, with the pilots of one run together."""
    rows = []
    for pilot in sorted(arena.pilots, key=lambda pilot: (pilot.label, pilot.rate, pilot.steps)):
        measured = number(pilot.loss if pilot.reward is None else pilot.reward, ".3f")
        rows.append(
            [pilot.label, pilot.outcome, f"{pilot.rate:g}", str(pilot.steps), measured, number(pilot.drift, ".3f")]
        )
    measures = [name for name in ("loss", "reward") if any(getattr(x, name) is not None for x in arena.pilots)]
    header = ["pilot run of", "outcome", "rate", "steps", f"held-out {' or '.join(measures or ['loss'])}", "drift"]
    note = (
        "Pilots are ranked by the sum of their held-out loss and their drift from the base, in nats a token. "
        "Of two rates that cannot be told apart, the more usual goes on, or of listed ones the lower."
    )
    if "reward" in measures:
        note += " For GRPO the loss is minus the reward, over the range of the base's rewards."
    return Table("pilots", "Pilot runs", header, rows, note, name_columns=2) if rows else None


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
    shown = {row.point: row for row in results.rows if row.is_base or row.chosen}
    rows = []
    for row in results.benchmarks:
        if row.confusions is not None and (point := shown.get(row.point)):
            mistakes = [
                f"{x['gold']} as {x['given'] or NO_LABEL} ({x['count']})" for x in json.loads(row.confusions)[:3]
            ]
            name = f"{trial_name(point)}{f' seed={point.seed}' if point.seed else ''} {point_name(point)}".strip()
            figures = row.extras["accuracy"], row.extras["macro_f1"], row.rates.no_answer, row.probability.value
            rows.append([name, row.benchmark, *(score(point, x) for x in figures), ", ".join(mistakes)])
    header = ["point", "benchmark", "accuracy", "macro-F1", "no label %", "right label's probability"]
    header.append("most often mistaken")
    return Table("labels", "Labels", header, rows) if rows else None


def confusions(results: ArenaResults, point: PointRow) -> Table | None:
    """The mistakes of one point, the commonest first."""
    rows = [
        [row.benchmark, mistake["gold"], mistake["given"] or NO_LABEL, str(mistake["count"])]
        for row in {x.benchmark: x for x in results.benchmarks if x.point == point.point}.values()
        for mistake in json.loads(row.confusions or "[]")
    ]
    header = ["benchmark", "right label", "label given", "rows"]
    return Table("confusions", f"Confusions of {full_name(point)}", header, rows, name_columns=3) if rows else None
