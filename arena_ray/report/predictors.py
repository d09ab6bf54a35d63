"""Which of the cheap measures of an update go along with its loss of general score."""

from collections import defaultdict
from statistics import fmean

import numpy as np

from arena_ray.analysis.intervals import rank_correlation
from arena_ray.report.formats import Table
from arena_ray.report.naming import tasks
from arena_ray.scoring.results import ArenaResults

FEWEST_TO_CORRELATE = 5
_OF_THE_PROBE = {
    "kl": "KL from the base",
    "drift": "Change of activations",
    "relative_drift": "Change of activations for their size",
    "directional_drift": "Change of activations for the update's size",
    "procrustes": "Change that no rotation explains",
    "gram_distortion": "Change of angles between tokens",
    "cka": "Similarity of activations (CKA)",
}
_OF_THE_SPECTRA = {
    "rho": "Strength of the update",
    "stable_rank": "Stable rank of the update",
    "retention_fluctuation": "Fluctuation of retention",
    "energy_fluctuation": "Fluctuation of energy",
    "retention_relative_fluctuation": "Relative fluctuation of retention",
    "energy_relative_fluctuation": "Relative fluctuation of energy",
}

Measure = tuple[str, str]
"""Its name in words, and its column."""


def _measures(results: ArenaResults) -> dict[Measure, list[tuple[float, float]]]:
    """By measure, its value and the general change for each point. A spectrum stands for the point at alpha 1."""
    scored = list({row.point: row for row in results.rows if row.status == "ok" and row.alpha != 0}.values())
    whole = {row.checkpoint: row.general.delta.value for row in scored if row.alpha == 1}
    by_measure = {}
    spectra = defaultdict(list)
    for role in ("general", "target"):
        for name, words in _OF_THE_PROBE.items():
            pairs = ((getattr(getattr(row, f"{role}_probe"), name), row.general.delta.value) for row in scored)
            by_measure[f"{words} on {role} prompts", f"{name}_{role}"] = [
                pair for pair in pairs if not np.isnan(pair[0])
            ]
    for row in results.spectra:
        spectra[row.checkpoint].append(row.spectrum)
    for name, words in _OF_THE_SPECTRA.items():
        means = {checkpoint: fmean(getattr(spectrum, name) for spectrum in own) for checkpoint, own in spectra.items()}
        by_measure[words, name] = [
            (mean, whole[checkpoint]) for checkpoint, mean in means.items() if checkpoint in whole
        ]
    return by_measure


def predictors(results: ArenaResults) -> Table | None:
    correlations = []
    for measure, pairs in _measures(results).items():
        if len(pairs) >= FEWEST_TO_CORRELATE:
            values, changes = np.array(sorted(pairs)).T
            rho, low, high = rank_correlation(values, -changes)
            if not np.isnan(rho):
                correlations.append((measure, rho, low, high, len(pairs)))
    if not correlations:
        return None
    correlations.sort(key=lambda entry: -abs(entry[1]))
    rows = [
        [name, f"{rho:+z.2f}", f"[{lo:+z.2f}, {hi:+z.2f}]", str(points)]
        for (_, name), rho, lo, hi, points in correlations
    ]
    note = "Spearman's correlation with the loss of general score: +1 means that more of the measure always "
    note += "came with more forgetting. "
    note += f"Points of one trial are not independent, so the intervals are optimistic. {tasks(results.arena)}"
    header = ["measure", "correlation", "95%", "points"]
    named = {name: words for (words, name), *_ in correlations}
    return Table("predictors", "Correlations with forgetting", header, rows, note, name_columns=1, words=named)
