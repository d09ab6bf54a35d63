"""The analysis that a sweep still lacks in the store."""

from collections.abc import Iterator

from arena_ray.analysis.stored_spectra import spectrum_name
from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.evaluation.probing import ProbeSet, probe_name
from arena_ray.evaluation.units import Point
from arena_ray.planning.planner import Planner
from arena_ray.planning.trial import Trial


def is_scored(planner: Planner, trial: Trial) -> bool:
    return all(planner.arenas[trial.arena].is_scored(planner.store, point) for point in trial.points)


def _trained(planner: Planner) -> list[Trial]:
    return [trial for trial in planner.trials.values() if trial.job is None or trial.job.is_done()]


def probes(planner: Planner) -> Iterator[tuple[Trial, ProbeSet, list[Point]]]:
    for trial in _trained(planner):
        if chosen := planner.arenas[trial.arena].probes:
            points = {x.key: x for x in trial.points if planner.store.read_json(probe_name(x.key, chosen.key)) is None}
            if points:
                yield trial, chosen, list(points.values())


def spectra(planner: Planner) -> Iterator[tuple[str, str, dict[str, Checkpoint]]]:
    """For each weight of each base: the base's digest, the module, and the checkpoints by key."""
    trials = _trained(planner)
    for digest, modules in {arena.model.digest: arena.modules for arena in planner.arenas.values()}.items():
        same_base = [trial for trial in trials if planner.arenas[trial.arena].model.digest == digest]
        checkpoints = {key: checkpoint for trial in same_base for key, checkpoint in trial.checkpoints.items()}
        for module in modules:
            lacking = {
                key: x for key, x in checkpoints.items() if not planner.store.has_table(spectrum_name(key, module))
            }
            if lacking:
                yield digest, module, lacking
