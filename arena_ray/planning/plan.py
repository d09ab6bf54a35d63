"""A plan: a sweep's trials and points, and the work that they stand for.

All but the work is stored as `sweep.json`. With the store, that is all that scores and reports are made from.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import chain, count
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, InstanceOf

from arena_ray.config.continuation import StageRecord
from arena_ray.config.schema import Evaluation
from arena_ray.store import older
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of, keys_in
from arena_ray.store.usage import CLAIM, claim, claimed, stored_plan
from arena_ray.tasks.graders import Kind, kind_of
from arena_ray.tasks.graders.grader import FileLayout
from arena_ray.tasks.task import selection_half
from arena_ray.work.graph import keys_used_by
from arena_ray.work.probe import ProbeSet
from arena_ray.work.work import Work

Role = Literal["target", "general", "earlier", "behaviour", "shown"]
"""An `earlier` task is held against the model that had learnt it. What is `shown` is only there to be read."""
ROLES: tuple[Role, ...] = ("target", "general")
"""Those that have a score in the paper."""


class _Frozen(BaseModel):
    """A stored record that cannot be changed in place."""

    model_config = ConfigDict(frozen=True)


class PlannedBenchmark(_Frozen):
    """What scoring needs to know of a benchmark. Its questions lie in the store, by shard."""

    name: str
    role: Role
    grader: str
    synthetic: bool
    samples: int
    weights: list[float]
    shards: list[str]
    max_drop: float | None = None
    strata: list[int] | None = None
    """For each question, which of the benchmark's tasks it belongs to. Every task counts the same."""
    groups: list[int] | None = None
    """For each question, the place of the first that it is not independent of."""
    constants: list[str] = []
    """The keys under which constant replies are graded, as if each were a point."""
    rivals: dict[str, str] = {}
    """By each rival's name, the key under which its replies are graded."""
    measure: str = ""
    """What a user calls its score, such as `chrF`."""
    reading: dict[str, Any] = {}
    """The settings with which another file of its layout is asked in the same way."""
    labels: list[str] = []
    """For a target whose training replies are bare labels, all of those."""
    template: str | None = None
    """How a row's cells became the user's turn, where that is more than one cell."""
    greedy_tokens: int | None = None
    """The longest reply, if replies are greedy and follow the chat template. Such questions can check an export."""
    max_tokens: int = 0
    temperature: float = 0.0
    bare_for_base: bool = False
    episode_limits: tuple[int, float] | None = None
    """In an environment, the most turns and a tool's seconds. With the three above, a later stage can ask it again."""
    is_taught: bool = False
    file_layout: FileLayout | None = None

    @cached_property
    def selection(self) -> int:
        return selection_half(len(self.weights), self.groups)

    @property
    def kind(self) -> Kind:
        return kind_of(self.grader)

    @property
    def spread(self) -> float:
        return self.kind.spread(self.samples)


class Point(_Frozen):
    """One model that is scored: the base, or a variant of a checkpoint."""

    key: str
    label: str
    variant: str
    path: str | None = None
    alpha: float | None = None
    step: int | None = None
    """Of an intermediate checkpoint."""
    options: dict[str, Any] = {}


class PlannedCheckpoint(_Frozen):
    """Where one of a trial's checkpoints lies."""

    key: str
    step: int | None = None
    stored: str | None = None
    """Its name in the store, for one that is trained here."""
    location: str | None = None


class Trial(_Frozen):
    """One training run, or one checkpoint from elsewhere, with the points made from it."""

    key: str
    experiment: str
    """The key of all that decides it but its seed. Trials that share it are pooled."""
    label: str
    algorithm: str
    method: str
    params: dict[str, Any]
    seed: int | None
    trainable_params: int | None
    checkpoints: list[PlannedCheckpoint]
    """The final one is first."""
    points: list[Point]
    base: str | None = None
    """What `export` needs as `--base`, for a checkpoint from elsewhere."""
    chat: dict[str, Any] = {}
    """The settings with which it is prompted."""
    anchor: str = "none"
    """`kl`, `replay`, or `repair` for one that goes on from another trial."""
    unanchored: str | None = None
    """The experiment that it would be without its anchor, or that it repairs."""
    work: tuple[InstanceOf[Work[Any]], ...] = Field((), exclude=True)

    @property
    def name(self) -> str:
        label = self.label if self.algorithm == "sft" else f"{self.label} ({self.algorithm})"
        return f"{label} seed={self.seed}" if self.seed else label

    @property
    def is_repair(self) -> bool:
        return self.anchor == "repair" and self.unanchored is not None

    @property
    def trainings(self) -> list[Work[Any]]:
        return [piece for piece in self.work if piece.runs_on == "workers"]

    def checkpoint_of(self, point: Point) -> PlannedCheckpoint:
        return next(checkpoint for checkpoint in self.checkpoints if checkpoint.step == point.step)


class Pilot(_Frozen):
    """The record of a short run that halving has judged."""

    label: str
    rate: float
    steps: int
    loss: float | None = None
    """On held-out rows. It is None for a run that diverged, and for GRPO."""
    reward: float | None = None
    drift: float | None = None
    outcome: str
    """What became of the run after this pilot, and why."""


class Arena(_Frozen):
    """One model in one domain: the points that can be compared."""

    key: str
    model: str
    domain: str
    benchmarks: list[PlannedBenchmark]
    base: Point
    probe: str | None
    modules: list[str]
    """Those whose spectra are taken."""
    warning: str | None = None
    """What whoever reads its answer must know."""
    shortfall: str | None = None
    """What more time would have bought, if a budget stopped a run that was still learning."""
    rows: str | None = None
    """The key under which its training rows are kept for a later stage."""
    stages: list[StageRecord] = []
    """The earlier ones, if it goes on from a tuned model."""
    start: str | None = None
    """The store's name for that model."""
    start_point: str | None = None
    trials: list[Trial] = []
    pilots: list[Pilot] = []
    work: tuple[InstanceOf[Work[Any]], ...] = Field((), exclude=True)
    """The base's."""
    probes: InstanceOf[ProbeSet] | None = Field(None, exclude=True)

    def of_role(self, role: Role) -> list[PlannedBenchmark]:
        return [benchmark for benchmark in self.benchmarks if benchmark.role == role]

    def replier(self, point_key: str, benchmark: PlannedBenchmark) -> str:
        """Returns the key of a point's verdicts. On an earlier task, the earlier model stands for the base."""
        is_the_start = benchmark.role == "earlier" and point_key == self.base.key
        return str(self.start_point) if is_the_start else point_key

    def asked_of(self, point_key: str) -> list[PlannedBenchmark]:
        """Returns the benchmarks that the point itself answers."""
        return [benchmark for benchmark in self.benchmarks if self.replier(point_key, benchmark) == point_key]

    def tasks(self, role: Role) -> str:
        return ", ".join(f"{x.name} ({len(x.weights)}{', synthetic' * x.synthetic})" for x in self.of_role(role))

    def pooled_points(self) -> list[list[tuple[Trial, Point]]]:
        """Each point of each experiment, as its seeds."""
        groups = defaultdict(list)
        for trial in self.trials:
            for point in trial.points:
                groups[trial.experiment, point.variant, key_of(point.options), point.step].append((trial, point))
        return list(groups.values())

    def with_trials(self, trials: list[Trial]) -> Self:
        """One that it has already stays as it is. Experiments that read alike are numbered."""
        by_key: dict[str, Trial] = {}
        labels: dict[str, str] = {}
        taken: set[tuple[str, str]] = set()
        for trial in (*self.trials, *trials):
            if trial.experiment not in labels:
                numbered = chain([trial.label], (f"{trial.label} #{number}" for number in count(2)))
                labels[trial.experiment] = next(label for label in numbered if (trial.algorithm, label) not in taken)
                taken.add((trial.algorithm, labels[trial.experiment]))
            by_key.setdefault(trial.key, trial.model_copy(update={"label": labels[trial.experiment]}))
        return self.model_copy(update={"trials": list(by_key.values())})


class Plan(_Frozen):
    """A sweep as far as it has come: its settings, and an arena for each model and domain."""

    name: str
    profile: str
    config: dict[str, Any]
    versions: dict[str, str]
    revisions: dict[str, str] = {}
    """By Hub id, the commit of each model and dataset that was read."""
    arenas: list[Arena]
    rounding: list[str] = []
    """As in its points' names."""
    published: bool = False
    command: list[str] = []
    """The words after `arena-ray` that run it again, if any do."""
    errors: dict[str, str] = {}
    """Of its last run, by the key of a trial or an arena."""
    previous: str | None = None
    """The name under which the last finished sweep of this name is kept."""
    uses: list[str] = []
    """The keys in the names of all that its work reads and writes."""

    @property
    def engine_dtype(self) -> str:
        return self.config["engine_dtype"]

    @property
    def evaluation(self) -> Evaluation:
        return Evaluation.model_validate(self.config["eval"])

    @property
    def trials(self) -> list[Trial]:
        return [trial for arena in self.arenas for trial in arena.trials]

    @property
    def owners(self) -> list[Arena | Trial]:
        """Of work. An arena owns its base's."""
        return [*self.arenas, *self.trials]

    @property
    def work(self) -> list[Work[Any]]:
        """Without what it needs: the generations follow from the gradings."""
        return [piece for owner in self.owners for piece in owner.work]

    def with_errors(self, outcomes: Mapping[str, str | None]) -> Self:
        """From the outcomes of pieces of work. Each trial and base gets the first failure among its own."""
        failures = ((owner, outcomes.get(piece.name)) for owner in self.owners for piece in reversed(owner.work))
        return self.model_copy(update={"errors": {owner.key: cause for owner, cause in failures if cause}})

    def _keys_used(self) -> list[str]:
        return sorted({*self.uses, *keys_used_by(self.work)})

    @contextmanager
    def claiming(self, store: Store) -> Iterator[None]:
        """Keep `clean` off all that it names until it is saved. Saved at once, a bad input would cost the last plan."""
        earlier = claimed(store, self.name)
        claim(store, self.name, [*earlier, *self._keys_used(), *keys_in(self.model_dump_json())])
        try:
            yield
        finally:
            if earlier and claimed(store, self.name):  # no plan was saved, and only this keeps a teacher's answers
                claim(store, self.name, earlier, is_under_way=False)
            else:
                store.remove_file(f"sweeps/{self.name}/{CLAIM}")

    def save(self, store: Store) -> None:
        store.write_json(f"sweeps/{self.name}/sweep.json", self.model_dump(mode="json") | {"uses": self._keys_used()})
        store.remove_file(f"sweeps/{self.name}/{CLAIM}")

    @classmethod
    def require(cls, store: Store, name: str) -> Self:
        if (plan := cls.load(store, name)) is None:
            raise store.unknown_sweep(name)
        return plan

    @classmethod
    def load(cls, store: Store, name: str) -> Self | None:
        """None if it is missing or damaged."""
        if (document := stored_plan(store, name)) is None:
            return None
        older.upgrade_plan(document)
        plan = cls.model_validate(document)
        return plan.model_copy(update={"arenas": [arena.with_trials([]) for arena in plan.arenas]})
