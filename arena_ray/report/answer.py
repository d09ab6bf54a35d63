"""The answer in a few sentences: what to ship, how sure that is, what it costs, and how to export it."""

import json
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf, isnan

from arena_ray.planning.plan import Plan
from arena_ray.report.naming import count, counted, full_name, interval, listed, number
from arena_ray.report.tally import duration
from arena_ray.scoring.decision import Seeds
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import BenchmarkRow, PointRow, PooledRow
from arena_ray.scoring.scorer import Change
from arena_ray.store.files import Store
from arena_ray.updates.merge import rounding_in
from arena_ray.updates.variants import VARIANTS

MOST = 50
NAMED = 2
MOST_TIMES_MORE = 100


@dataclass(frozen=True)
class Answer:
    headline: str
    meaning: str = ""
    """What the recommended point is."""
    estimate: str = ""
    ties: str = ""
    losses: str = ""
    caveats: Sequence[str] = ()
    cost: str = ""
    point: PooledRow | None = None
    command: str | None = None

    @property
    def text(self) -> str:
        parts = self.headline, self.meaning, self.estimate, self.ties, self.losses, *self.caveats
        return " ".join(filter(None, parts))

    def lines(self) -> list[str]:
        return [self.text, *([f"export it: {self.command}"] if self.command else [])]


def answer(store: Store, plan: Plan, results: ArenaResults) -> Answer:
    decision, outcome = results.decision, results.decision.outcome
    if outcome.recommended is None:
        if any(not row.is_base for row in results.pooled) and outcome.survivors:
            return Answer("The race is not finished, so there is nothing to recommend yet.")
        return Answer("No point has been scored, so there is nothing to recommend.")
    seeds = decision.seeds_of(outcome.recommended)
    row, (trial, _) = results.pooled_row(seeds), seeds[0]
    if not outcome.keeps_limits:
        headline = f"No point stays within {_limits(plan, results)}. The nearest is {full_name(row)}."
        return Answer(headline, _meaning(row), _estimate(row), caveats=list(_caveats(plan, results, row)))
    found = Answer(
        headline=f"Recommended: {full_name(row)}.",
        meaning=_meaning(row),
        estimate=_estimate(row),
        ties=" ".join(_rivals(plan, results, row)),
        losses=_losses(results, seeds),
        caveats=list(_caveats(plan, results, row)),
        cost=_cost(results, row),
        point=row,
    )
    if (stored := trial.checkpoints[0].stored) and not store.has_folder(stored):
        missing = "Its checkpoint is missing or damaged: run the sweep again to rebuild it."
        return replace(found, caveats=[*found.caveats, missing])
    return replace(found, command=export_command(row, trial.base, plan.engine_dtype))


def _meaning(row: PointRow) -> str:
    if row.alpha is None:
        return f"{row.variant} takes back a part of what training changed."
    if row.alpha == 1:
        return "Alpha 1 is the model as it was trained."
    return f"Alpha {row.alpha:g} applies {100 * row.alpha:g}% of what training changed."


def _cost(results: ArenaResults, row: PointRow) -> str:
    history = results.histories[row.trial]
    if not (history and row.trainable_params):
        return ""
    seconds = sum(step["seconds"] for step in history)
    steps = counted(len(history), "step")
    return f"It trained {count(row.trainable_params)} parameters for {steps}, in {duration(seconds)}."


def _limits(plan: Plan, results: ArenaResults) -> str:
    settings = plan.evaluation
    limits = [(settings.max_drop, "general"), *((x.max_drop, x.name) for x in results.arena.benchmarks)]
    named = [f"{limit:g} of the base's {name} score" for limit, name in limits if limit is not None]
    return " and ".join(named) + " at the lower end of its interval" * bool(named and settings.max_drop_of == "bound")


def _estimate(row: PointRow) -> str:
    if changes := _changes(row.target.rest_delta, row.general.rest_delta):
        noise = " Its gain over the base cannot be told from noise." * (row.target.rest_delta.lo <= 0)
        how = "Those are percentage points with 95% intervals, on the half of the questions that did not pick it."
        return f"It changes {changes}. {how}{noise}"
    return (
        f"On the few questions that were used to choose it, it changes {_changes(row.target.delta, row.general.delta)}."
    )


def _rivals(plan: Plan, results: ArenaResults, row: PointRow) -> Iterator[str]:
    decision, outcome = results.decision, results.decision.outcome
    names = {place: full_name(results.pooled_row(decision.entrants[place])) for place in outcome.survivors}
    if outcome.best is not None and outcome.best != outcome.recommended:
        best = f"within {plan.evaluation.tolerance:g} of the best point, {names[outcome.best]}"
        yield f"It is shown to be {best}, and drifts less from the base."
    if others := [names[place] for place in outcome.survivors if place not in (outcome.best, outcome.recommended)]:
        if _limits(plan, results):
            yield f"With these questions, {listed(others, NAMED)} could also be the best within the allowed loss."
        else:
            yield f"It cannot be told apart from {listed(others, NAMED)}."
        if outcome.times_more_questions > MOST_TIMES_MORE:
            yield f"Separating the best two would take over {MOST_TIMES_MORE} times as many questions."
        elif outcome.times_more_questions > 1:
            now = sum(len(benchmark.weights) for benchmark in results.arena.benchmarks)
            needed = float(f"{max(outcome.times_more_questions, 1.5) * now:.2g}")
            yield f"Separating the best two would take about {needed:,.0f} questions; this sweep has {now:,}."
    elif len(decision.entrants) == 1:
        yield "It is the only point that has a result."
    elif len(outcome.survivors) == 1:
        yield "Every other point that has a result is ruled out as the best."


def _losses(results: ArenaResults, seeds: Seeds) -> str:
    """On all of a benchmark's questions: a loss is too important to wait for the other half alone to show it."""
    scorer, keys = results.scorer, [point.key for _, point in seeds]
    changes = {x.name: scorer.change(keys, scorer.answers(*keys), scorer.terms([x])) for x in results.arena.benchmarks}
    if fallen := [f"{name}: {number(x.value, '+.1f')} {interval(x)}" for name, x in changes.items() if x.hi < 0]:
        return f"Over both halves, it clearly scores below the base on {', and on '.join(fallen)}."
    to_lose = {row.benchmark: row.score for row in _generated_by_base(results)}
    possible = {name: min(-x.lo, to_lose.get(name, inf)) for name, x in changes.items()}
    name, worst = max(possible.items(), key=lambda item: item[1])
    unsure = f", though a loss of up to {worst:.1f} points on {name} cannot be ruled out" * (worst > 0.05)
    return f"No benchmark shows a clear loss{unsure}."


def _generated_by_base(results: ArenaResults) -> list[BenchmarkRow]:
    return [row for row in results.benchmarks if row.labels.algorithm == "base" and row.grader != "likelihood"]


def _changes(target: Change, general: Change) -> str:
    changes = {"the target score": target, "the general score": general}
    known = {name: change for name, change in changes.items() if not isnan(change.value)}
    return " and ".join(f"{name} by {number(x.value, '+.1f')} {interval(x)}" for name, x in known.items())


def _caveats(plan: Plan, results: ArenaResults, best: PointRow) -> Iterator[str]:
    if results.arena.warning:
        yield results.arena.warning
    if waiting := sum(row.status == "pending" for row in results.rows):
        yield f"The sweep has {counted(waiting, 'point')} still to score, so this may change."
    if (max_drop := plan.evaluation.max_drop) is not None and best.general.rest_delta.value < -max_drop:
        yield f"On the questions that had no part in the choice, it loses more than the {max_drop:g} allowed."
    if wordy := [row.benchmark for row in _generated_by_base(results) if row.rates.truncated > MOST]:
        yield (
            f"On {listed(wordy, len(wordy))}, most of the base's replies were cut off at max_tokens, "
            "so a shorter reply can look like a gain."
        )
    if ungraded := dict.fromkeys(row.benchmark for row in results.benchmarks if row.rates.grader_errors):
        yield f"Some replies on {', '.join(ungraded)} could not be graded. They count as wrong until a run grades them."
    if tuple(plan.rounding) != rounding_in(plan.engine_dtype):
        yield (
            "An earlier release scored these points with a rounding that erases small updates. "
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
