"""The rows of the stored tables. Each column is declared here once, or in the value that it comes from.

Parquet, MLflow's metrics and the docs' reference all follow from these declarations.
"""

import json
from dataclasses import dataclass, field, replace
from math import nan
from typing import Annotated

from arena_ray.analysis.probe import ProbeMeasures
from arena_ray.analysis.spectra import Spectrum
from arena_ray.planning.plan import Arena, Point, Role, Trial
from arena_ray.scoring.finer import Drift, Probability, drift_of
from arena_ray.scoring.scorer import Change, PointResult, RoleScore, Scorer
from arena_ray.scoring.verdicts import OtherGrading, ReplyRates
from arena_ray.store.files import Store


@dataclass(frozen=True, kw_only=True)
class PointRow:
    """`results.parquet`"""

    model: Annotated[str, "The base model"]
    domain: Annotated[str, "The domain"]
    algorithm: Annotated[str, "`sft`, `grpo` or `base`"] = "base"
    method: Annotated[str, "The method's name, or `base`"] = "base"
    params: Annotated[str, "JSON of the method's settings, the learning rate and other varied settings"] = "{}"
    anchor: Annotated[str, "The anchor's kind: `none`, `kl` or `replay`; or `repair` for a repaired checkpoint"] = (
        "none"
    )
    seed: Annotated[int | None, "The trial's seed"] = None
    step: Annotated[int | None, "The training step of the checkpoint"] = 0
    variant: Annotated[str, "The variant's name"]
    path: Annotated[str | None, "For OFT, which path the interpolation takes"]
    alpha: Annotated[float | None, "How much of the update an interpolation keeps"]
    checkpoint: Annotated[str | None, "Where the checkpoint is, as `export` takes it"] = None
    trainable_params: Annotated[int | None, "How many parameters the method trains"] = 0
    target: RoleScore = RoleScore()
    general: RoleScore = RoleScore()
    broken: Annotated[float, "Percent of replies to everyday prompts that broke, such as by being a bare label"] = nan
    front_share: Annotated[float, "The share of resamples of the questions in which it is on the Pareto front"] = nan
    rounding_error: Annotated[float, "The error from rounding to the engine's dtype, relative to the update"] = nan
    general_probe: Annotated[ProbeMeasures, "{}_general"] = ProbeMeasures()
    target_probe: Annotated[ProbeMeasures, "{}_target"] = ProbeMeasures()
    general_drift: Annotated[Drift, "{}"] = Drift()
    pareto: Annotated[bool, "Whether it is on the Pareto front of its model and domain"] = False
    chosen: Annotated[bool, "Whether it is its trial's best point"] = False
    recommended: Annotated[bool, "Whether it is the point to ship. Of several seeds, one is marked."] = False
    task_only: Annotated[
        bool, "Whether it clearly breaks more replies than the base, or clearly loses over a fifth of a general score"
    ] = False
    contender: Annotated[bool, "Whether it cannot be ruled out as the best point, at 95%"] = False
    partial: Annotated[
        bool, "Whether a race stopped it early, so that its scores are estimates from fewer questions"
    ] = False
    questions: Annotated[int, "How many questions it has answered"] = 0
    final: Annotated[bool, "Whether its checkpoint is the last of its run"]
    status: Annotated[str, "`ok`, `failed` or `pending`"] = "pending"
    error: Annotated[str | None, "Why it failed"] = None
    trial: Annotated[str, "The trial's key"]
    trial_label: Annotated[str, "The trial as tables name it"] = "base"
    point: Annotated[str, "The point's key, under which its replies are stored"]
    point_label: Annotated[str, "The point as tables name it"]
    variant_options: Annotated[str, "The variant's settings, as JSON"]
    target_tasks: Annotated[str, "The target benchmarks, each with its number of questions"]
    general_tasks: Annotated[str, "The general benchmarks, each with its number of questions"]

    @property
    def is_base(self) -> bool:
        return self.algorithm == "base"

    def score(self, role: Role) -> RoleScore:
        return self.target if role == "target" else self.general


def describe_point(store: Store, arena: Arena, trial: Trial | None, point: Point, last_step: int | None) -> PointRow:
    """The columns that the plan gives."""
    row = PointRow(
        model=arena.model,
        domain=arena.domain,
        variant=point.variant,
        path=point.path,
        alpha=point.alpha,
        final=point.step is None,
        trial=arena.key,
        point=point.key,
        point_label=point.label,
        variant_options=json.dumps(point.options),
        target_tasks=arena.tasks("target"),
        general_tasks=arena.tasks("general"),
    )
    if trial is None:
        return row
    checkpoint = trial.checkpoint_of(point)
    return replace(
        row,
        algorithm=trial.algorithm,
        method=trial.method,
        params=json.dumps(trial.params),
        anchor=trial.anchor,
        seed=trial.seed,
        step=point.step or last_step,
        checkpoint=store.address(checkpoint.stored) if checkpoint.stored else checkpoint.location,
        trainable_params=trial.trainable_params,
        trial=trial.key,
        trial_label=trial.label,
    )


def with_result(scorer: Scorer, row: PointRow, result: PointResult) -> PointRow:
    """The columns that the point's own results give."""
    probed = scorer.probed(row.point).measures
    return replace(
        row,
        status="ok",
        target=result.target,
        general=result.general,
        broken=result.broken,
        partial=not result.complete,
        questions=result.questions,
        general_drift=drift_of(scorer, [row.point]),
        rounding_error=next(iter(scorer.verdicts(row.point).values())).rounding_error,
        general_probe=probed.get("general", ProbeMeasures()),
        target_probe=probed.get("target", ProbeMeasures()),
    )


@dataclass(frozen=True, kw_only=True)
class PooledRow(PointRow):
    """`pooled.parquet`"""

    seeds: Annotated[int, "How many seeds were averaged"]
    target_sd: Annotated[float, "The standard deviation of their target scores"] = nan
    general_sd: Annotated[float, "The standard deviation of their general scores"] = nan


@dataclass(frozen=True, kw_only=True)
class Labels:
    """The columns by which a row of another table is joined to its trial."""

    model: Annotated[str | None, "The base model"] = None
    domain: Annotated[str | None, "The domain"] = None
    algorithm: Annotated[str | None, "`sft`, `grpo` or `base`"] = None
    trial: Annotated[str, "The trial's key"]
    trial_label: Annotated[str, "The trial as tables name it"]
    seed: Annotated[int | None, "The trial's seed"] = None

    @classmethod
    def of(cls, row: PointRow) -> "Labels":
        return cls(**{name: getattr(row, name) for name in cls.__annotations__})


@dataclass(frozen=True, kw_only=True)
class BenchmarkRow:
    """`benchmarks.parquet`"""

    labels: Annotated[Labels, "{}"]
    point: Annotated[str, "The point's key"]
    point_label: Annotated[str, "The point as tables name it"]
    benchmark: Annotated[str, "The benchmark's name"]
    role: Annotated[
        str, "`target`, `general`, `behaviour`, `shown`, or `earlier` for a task whose change is from the earlier model"
    ]
    grader: Annotated[str, "Its grader"]
    questions: Annotated[int, "How many of its questions the point has answered"]
    measure: Annotated[str | None, "What the score is called, such as `chrF` or `balanced accuracy`"]
    score: Annotated[float, "The point's score on it, in percent"]
    score_lo: Annotated[float, "The lower end of that score's 95% interval, on the questions that it has answered"]
    score_hi: Annotated[float, "The upper end of that interval"]
    delta: Change
    nats: Annotated[float, "For `likelihood`, the change in log-probability per token"]
    constant: Annotated[float, "The score of the best constant reply"]
    lookup: Annotated[float, "For a target, the score of a linear classifier or else of the nearest training row"]
    few_shot: Annotated[float, "For a target, the score of the base with examples in its prompt"]
    excluded: Annotated[str | None, "Why the benchmark has no part in the choice, if it has none"]
    probability: Probability
    rates: Annotated[ReplyRates, "{}"]
    other: Annotated[OtherGrading, "{}"]
    response_tokens: Annotated[float, "The mean length of a reply"]
    confusions: Annotated[
        str | None,
        "For labels, the commonest mistakes as JSON: `gold`, `given` and `count`. For no label, `given` is null.",
    ] = None
    extras: dict[str, float] = field(default_factory=dict)
    """A column each, for the benchmarks that have them."""


@dataclass(frozen=True, kw_only=True)
class SpectrumRow:
    """`spectra.parquet`"""

    spectrum: Annotated[Spectrum, "{}"]
    checkpoint: Annotated[str | None, "Where the checkpoint is"]
    labels: Annotated[Labels, "{}"]
    method: Annotated[str, "The method's name"]
    step: Annotated[int | None, "The training step of the checkpoint"] = None
    final: Annotated[bool, "Whether it is the last of its run"] = True


@dataclass(frozen=True)
class StepRow:
    """`load_results(table="history")`"""

    labels: Annotated[Labels, "{}"]
    step: Annotated[int, "The training step, from 1"]
    metrics: dict[str, float]
    """A column each, such as `loss`, `validation_loss`, `reward`, `lr` and `seconds`."""


@dataclass(frozen=True)
class RolloutRow:
    """`load_results(table="rollouts")`"""

    labels: Annotated[Labels, "{}"]
    step: Annotated[int, "The training step that sampled it, from 1"]
    group: Annotated[int, "The place of its prompt in that step, from 0"]
    prompt: Annotated[str, "What the model read, with its chat template"]
    response: Annotated[str, "What it wrote, with any reasoning"]
    tokens: Annotated[int, "The reply's length"]
    is_cut_off: Annotated[bool, "Whether it reached `max_response_tokens`"]
    reward: Annotated[float | None, "The weighted sum of its rewards. It is empty if a reward failed."]
    advantage: Annotated[float, "How far it beat its group, which is what it is trained by"]
    error: Annotated[str | None, "Why a reward failed"]
    parts: dict[str, float]
    """A column each, such as `reward/format`."""


@dataclass(frozen=True, kw_only=True)
class PilotRow:
    """`load_results(table="pilots")`"""

    model: Annotated[str, "The base model"]
    domain: Annotated[str, "The domain"]
    label: Annotated[str, "The method and the settings that the sweep gives it"]
    rate: Annotated[float, "The pilot's learning rate"]
    steps: Annotated[int, "How many steps it took"]
    loss: Annotated[float | None, "Its loss on held-out rows, in nats a token. It is empty if the run diverged."]
    reward: Annotated[float | None, "For GRPO, in place of the loss: its mean reward on held-out prompts"]
    drift: Annotated[float | None, "How much worse than the base it predicts the base's own text, in nats a token"]
    outcome: Annotated[str, "Whether the run went on after it, was chosen, or was dropped, and why"]
