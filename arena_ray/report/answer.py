"""The answer in a sentence or two: the recommended point, what it gains and loses, and how to export it."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from math import isnan

from arena_ray.planning.plan import ROLES, Plan
from arena_ray.report.naming import interval, number, point_name, trial_name
from arena_ray.scoring.decision import Seeds
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import BenchmarkRow, PointRow
from arena_ray.scoring.scorer import Change
from arena_ray.store.files import Store
from arena_ray.updates.merge import rounding_in
from arena_ray.updates.variants import VARIANTS

MOST = 50
NAMED = 3


@dataclass(frozen=True)
class Answer:
    sentences: list[str]
    point: PointRow | None = None
    command: str | None = None

    def lines(self) -> list[str]:
        return [" ".join(self.sentences), *([f"export it: {self.command}"] if self.command else [])]


def answer(store: Store, plan: Plan, results: ArenaResults) -> Answer:
    decision, outcome = results.decision, results.decision.outcome
    if outcome.recommended is None:
        if any(not row.is_base for row in results.pooled) and outcome.survivors:
            return Answer(["The race is not finished, so there is nothing to recommend yet. Run the sweep again."])
        return Answer(["No point has been scored, so there is nothing to recommend."])
    seeds = decision.seeds_of(outcome.recommended)
    row, (trial, _) = results.pooled_row(seeds), seeds[0]
    if not outcome.keeps_limits:
        return Answer([f"No point stays within {_limits(plan, results)}. The nearest is {_name(row)}.", _estimate(row)])
    sentences = [f"Recommended: {_name(row)}.", _estimate(row), *_rivals(plan, results, row)]
    sentences += [*_falls(results, seeds), *_caveats(plan, results, row)]
    if (stored := trial.checkpoints[0].stored) and not store.has_folder(stored):
        return Answer([*sentences, "Its checkpoint is missing or damaged: run the sweep again to make it anew."], row)
    return Answer(sentences, row, export_command(row, trial.base, plan.engine_dtype))


def _name(row: PointRow) -> str:
    return f"{trial_name(row)} at {point_name(row)}"


def _limits(plan: Plan, results: ArenaResults) -> str:
    settings = plan.evaluation
    limits = [(settings.max_drop, "general"), *((x.max_drop, x.name) for x in results.arena.benchmarks)]
    named = [f"{limit:g} of the base's {name} score" for limit, name in limits if limit is not None]
    return " and ".join(named) + " at the lower end of its interval" * bool(named and settings.max_drop_of == "bound")


def _estimate(row: PointRow) -> str:
    if changes := _changes(row.target.rest_delta, row.general.rest_delta):
        half = "On the half of the questions that had no part in the choice"
        return f"{half}, it changes {changes} (points, with 95% intervals)."
    return f"On the few questions that chose it, it changes {_changes(row.target.delta, row.general.delta)}."


def _rivals(plan: Plan, results: ArenaResults, row: PointRow) -> Iterator[str]:
    decision, outcome = results.decision, results.decision.outcome
    names = {place: _name(results.pooled_row(decision.entrants[place])) for place in outcome.survivors[: NAMED + 2]}
    if outcome.best is not None and outcome.best != outcome.recommended:
        best = f"within {plan.evaluation.tolerance:g} of the best point, {names[outcome.best]}"
        yield f"It is shown to be {best}, and drifts less from the base."
    if others := [place for place in outcome.survivors if place not in (outcome.best, outcome.recommended)]:
        more = f" and {len(others) - NAMED} more" * (len(others) > NAMED)
        listed = ", ".join(names[place] for place in others[:NAMED]) + more
        if _limits(plan, results):
            yield f"It is not sure which points keep the limit, or gain more, so these may still be the best: {listed}."
        else:
            yield f"It cannot be told apart from {listed}."
        if outcome.times_more_questions > 1:
            now = sum(len(benchmark.weights) for benchmark in results.arena.benchmarks)
            needed = float(f"{max(outcome.times_more_questions, 1.5) * now:.2g}")
            yield f"Settling the closest call would take about {needed:,.0f} questions, where this sweep has {now:,}."
    elif len(outcome.survivors) == 1 < len(decision.entrants):
        yield "Every other point that has a result is ruled out as the best."
    if row.alpha == 1 and len({seeds[0][0].experiment for seeds in decision.entrants}) == 1 < len(decision.entrants):
        yield "That is the checkpoint as it is, with nothing rewound."


def _falls(results: ArenaResults, seeds: Seeds) -> Iterator[str]:
    """On all of a benchmark's questions: a loss is too important to wait for the other half alone to show it."""
    scorer, keys = results.scorer, [point.key for _, point in seeds]
    changes = {x.name: scorer.change(keys, scorer.answers(*keys), scorer.terms([x])) for x in results.arena.benchmarks}
    if fallen := [f"{name} by {number(x.value, '+.1f')} {interval(x)}" for name, x in changes.items() if x.hi < 0]:
        yield f"It clearly falls on {', and on '.join(fallen)}."


def _generated_by_base(results: ArenaResults) -> list[BenchmarkRow]:
    return [row for row in results.benchmarks if row.labels.algorithm == "base" and row.grader != "likelihood"]


def _changes(target: Change, general: Change) -> str:
    known = [(role, change) for role, change in zip(ROLES, (target, general), strict=True) if not isnan(change.value)]
    return " and ".join(f"{role} by {number(change.value, '+.1f')} {interval(change)}" for role, change in known)


def _caveats(plan: Plan, results: ArenaResults, best: PointRow) -> Iterator[str]:
    if results.arena.warning:
        yield results.arena.warning
    if best.target.rest_delta.lo <= 0:
        yield "Its gain over the base cannot be told from noise."
    if (max_drop := plan.evaluation.max_drop) is not None and best.general.rest_delta.value < -max_drop:
        yield f"On that half it loses more than the {max_drop:g} allowed."
    if wordy := [row.benchmark for row in _generated_by_base(results) if row.rates.truncated > MOST]:
        yield f"Most of the base's replies on {', '.join(wordy)} were cut off, which can pass for a gain."
    if ungraded := dict.fromkeys(row.benchmark for row in results.benchmarks if row.rates.grader_errors):
        yield f"Some replies on {', '.join(ungraded)} could not be graded. They count as wrong until a run grades them."
    if tuple(plan.rounding) != rounding_in(plan.engine_dtype):
        yield (
            "These points were rounded to nearest, which erases small updates, and an export no longer is. "
            "Run the sweep again to score what is exported."
        )


def export_command(row: PointRow, base: str | None, dtype: str) -> str:
    """It writes the very weights that an engine of this dtype scored."""
    options = VARIANTS[row.variant].model_validate(json.loads(row.variant_options)).model_dump(exclude_defaults=True)
    options = {
        key: value for key, value in options.items() if key != "alpha" and (key != "path" or row.method == "oft")
    }
    words = ["arena-ray", "export", str(row.checkpoint)]
    words += ["--alpha", repr(row.alpha)] if row.variant == "interpolate" else ["--variant", row.variant]
    words += [word for key, value in options.items() for word in ("--set", f"{key}={json.dumps(value).strip(chr(34))}")]
    return shlex.join([*words, *(["--base", base] if base else []), "--dtype", dtype, "--out", "best-model"])
