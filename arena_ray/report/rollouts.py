"""Showing GRPO as it learns: the replies that it sampled with their rewards, and its curves by step."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from arena_ray.report.chart import Axis, Panel, Pen, Series
from arena_ray.report.formats import Table
from arena_ray.report.naming import number
from arena_ray.scoring.results import ArenaResults
from arena_ray.store.files import Store
from arena_ray.training.grpo import has_no_signal, why_no_signal
from arena_ray.training.snapshots import stored_rollouts
from arena_ray.training.steps import History, Rollout

MOST_TRIALS = 6
CURVES = {"validation_reward": "held-out reward", "drift": "drift from the base (nats a token)"}


def excerpt(text: str, most: int) -> str:
    """Returns one line. The end is kept, as that is where a question is asked and an answer given."""
    line = " ".join(text.split())
    return line if len(line) <= most else f"{line[: most // 3]} ... {line[-(2 * most // 3) :]}"


def best_and_worst(rollouts: Sequence[Rollout]) -> list[Rollout]:
    """Returns two replies to one prompt of a step, from the group whose rewards differ most."""
    groups = defaultdict(list)
    for rollout in rollouts:
        if rollout.reward is not None:
            groups[rollout.group].append(rollout)
    if not groups:
        return []
    ranked = [sorted(group, key=lambda rollout: -(rollout.reward or 0)) for group in groups.values()]
    group = max(ranked, key=lambda group: (group[0].reward or 0) - (group[-1].reward or 0))
    return [group[0], group[-1]]


def lines(rollouts: Sequence[Rollout]) -> Iterator[str]:
    """Yields what the terminal shows under a step."""
    for rollout in best_and_worst(rollouts):
        yield f"  reward {rollout.reward:.3g}: {excerpt(rollout.response, 90) or '(empty)'}"


def columns(rollouts: Sequence[Rollout]) -> dict[str, list[object]]:
    """Returns them as MLflow takes a table."""
    names = "step", "group", "reward", "advantage", "response", "prompt", "error"
    return {name: [getattr(rollout, name) for rollout in rollouts] for name in names}


def rollouts_table(store: Store, results: ArenaResults) -> Table | None:
    """Has the best and the worst reply to one prompt, at the first step, the middle one and the last."""
    rows = []
    trials = [trial for trial in results.arena.trials if trial.algorithm == "grpo" and trial.checkpoints[0].stored]
    for trial in trials[:MOST_TRIALS]:
        rollouts = stored_rollouts(store, str(trial.checkpoints[0].stored))
        last = max((rollout.step for rollout in rollouts), default=0)
        for step in sorted({1, (last + 1) // 2, last}):
            for rollout in best_and_worst([rollout for rollout in rollouts if rollout.step == step]):
                texts = excerpt(rollout.prompt, 150), excerpt(rollout.response, 240)
                rows.append([trial.label, *texts, str(step), number(rollout.reward, ".3g")])
    note = 'The best and the worst reply to one prompt, at three steps. `load_results(table="rollouts")` has more.'
    header = ["trial", "prompt", "reply", "step", "reward"]
    return Table("rollouts", "What GRPO sampled", header, rows, note, name_columns=3) if rows else None


def reward_panels(histories: Mapping[str, History], pens: Mapping[str, Pen]) -> list[Panel]:
    """Returns a panel for each of several rewards, for the held-out reward and for the drift. Trials are the keys."""
    by_metric = defaultdict(list)
    for trial, pen in pens.items():
        history = histories[trial]
        for name in dict.fromkeys(name for metrics in history for name in metrics):
            if name in CURVES or name.startswith("reward/"):
                steps = [step for step, metrics in enumerate(history, 1) if name in metrics]
                values = [history[step - 1][name] for step in steps]
                by_metric[name].append(Series(steps, values, pen if name in CURVES else replace(pen, marker=None)))
    titles = {name: CURVES.get(name, name.replace("/", " ")) for name in by_metric}
    return [Panel(Axis("step", whole=True), Axis(titles[name]), series) for name, series in by_metric.items()]


def without_signal(history: History) -> str | None:
    """Says why a run of GRPO had no gradient in any step, if it had none."""
    if not history or not has_no_signal(history):
        return None
    return why_no_signal([metrics["reward"] for metrics in history])
