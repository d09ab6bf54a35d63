"""What each anchor and repair cost and saved, against the same training without it."""

from math import nan
from statistics import fmean

from arena_ray.analysis.intervals import difference
from arena_ray.planning.plan import ROLES
from arena_ray.report.formats import Table
from arena_ray.report.naming import interval, number, trial_name
from arena_ray.scoring.decision import Seeds
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.scorer import Change

_HEADER = ["trial", "against", "target", "95%", "general", "95%", "KL with", "KL without", "extra training"]
_NOTE = (
    "Each row compares a model that was anchored or repaired with the same model without that, both at alpha 1. "
    "A positive target or general value means that the first scored higher. KL measures drift from the base model on "
    "general prompts. The extra training time is in seconds if the other model's is unknown. It leaves out generating "
    "the general text, and is fair only if both ran under the same load."
)


def anchor_costs(results: ArenaResults) -> Table | None:
    scored = {row.point for row in results.rows if row.status == "ok"}
    whole: dict[str, Seeds] = {}
    for group in results.arena.pooled_points():
        if seeds := [(trial, x) for trial, x in group if x.alpha == 1 and x.step is None and x.key in scored]:
            whole[seeds[0][0].experiment] = seeds
    rows = [
        _row(results, seeds, whole[plain]) for seeds in whole.values() if (plain := seeds[0][0].unanchored) in whole
    ]
    return Table("anchors", "What each anchor cost and saved", _HEADER, rows, _NOTE, name_columns=1) if rows else None


def _row(results: ArenaResults, anchored: Seeds, plain: Seeds) -> list[str]:
    scorer, pair = results.scorer, [results.pooled_row(seeds) for seeds in (anchored, plain)]
    ours, theirs = (scorer.by_question(*(point.key for _, point in seeds)) for seeds in (anchored, plain))
    cells = list(map(trial_name, pair))
    for role in ROLES:
        terms = scorer.terms(results.arena.of_role(role))
        change = Change.of(difference(ours, theirs, terms)) if terms else Change()
        cells += [number(change.value, "+.1f"), interval(change)]
    cells += [number(row.general_probe.kl, ".3f") for row in pair]
    seconds, without = _seconds(results, anchored), _seconds(results, plain)
    added = seconds / without - (not anchored[0][0].is_repair) if without else nan
    if anchored[0][0].algorithm == "grpo" and not anchored[0][0].is_repair:  # the anchor is in its SFT start
        return [*cells, ""]
    return [*cells, number(added, "+.0%") or f"{seconds:.0f} s"]


def _seconds(results: ArenaResults, seeds: Seeds) -> float:
    """0 for a checkpoint from elsewhere."""
    return fmean(sum(step["seconds"] for step in results.histories[trial.key]) for trial, _ in seeds)
