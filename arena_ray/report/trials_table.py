"""Tune's table of trials: their status, the settings in which they differ, and their latest metrics."""

from collections import Counter

from arena_ray.events import TrialsTable
from arena_ray.report.formats import Table

_NOT_SETTINGS = ("name", "checkpoint")
_METRICS = {"step": "step", "time_total_s": "total time (s)", "loss": "loss", "reward": "reward"}


def trials_table(event: TrialsTable) -> Table:
    trials = event.trials
    names = dict.fromkeys(name for trial in trials for name in trial.config if name not in _NOT_SETTINGS)
    values = {name: {str(trial.config[name]) for trial in trials if name in trial.config} for name in names}
    settings = [name for name in names if name == "lr" or len(values[name]) > 1]
    metrics = [name for name in _METRICS if any(name in trial.result for trial in trials)]
    rows = [
        [
            trial.name,
            trial.status,
            *(_cell(trial.config.get(name)) for name in settings),
            *(_cell(trial.result.get(name)) for name in metrics),
        ]
        for trial in trials
    ]
    counts = " | ".join(f"{count} {status}" for status, count in Counter(trial.status for trial in trials).items())
    header = ["Trial name", "status", *settings, *(_METRICS[name] for name in metrics)]
    note = f"Trial status: {counts}. Tune's results are in {event.address}"
    return Table("trials", "Trials", header, rows, note, name_columns=2)


def _cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.4g}" if isinstance(value, float) else str(value)
