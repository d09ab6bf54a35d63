"""`sweep.json`: what a sweep is made of. With the store, it is all that results and reports are built from."""

from typing import Any, Literal

from pydantic import BaseModel

from arena_ray.store.files import Store

Role = Literal["target", "general"]
ROLES: tuple[Role, ...] = ("target", "general")


class BenchmarkRecord(BaseModel):
    name: str
    role: Role
    grader: str
    synthetic: bool
    samples: int
    weights: list[float]
    shards: list[str]

    @property
    def selection(self) -> int:
        """So many of the first questions choose between points. The rest only report."""
        return (len(self.weights) + 1) // 2


class PointRecord(BaseModel):
    key: str
    label: str
    variant: str
    path: str | None = None
    alpha: float | None = None
    step: int | None = None
    """Of an intermediate checkpoint."""
    options: dict[str, Any] = {}


class CheckpointRecord(BaseModel):
    key: str
    step: int | None = None
    stored: str | None = None
    """Its name in the store, for one that was trained here."""
    location: str | None = None


class TrialRecord(BaseModel):
    key: str
    label: str
    algorithm: str
    method: str
    params: dict[str, Any]
    seed: int | None
    trainable_params: int | None
    checkpoints: list[CheckpointRecord]
    """The final one is first."""
    points: list[PointRecord]
    base: str | None = None
    """What `export` needs as `--base`, for a checkpoint from elsewhere."""


class ArenaRecord(BaseModel):
    """One model in one domain: the points that can be compared."""

    key: str
    model: str
    domain: str
    benchmarks: list[BenchmarkRecord]
    base: PointRecord
    probe: str | None
    modules: list[str]
    """Those whose spectra are taken."""
    trials: list[TrialRecord] = []

    def tasks(self, role: Role) -> str:
        chosen = [x for x in self.benchmarks if x.role == role]
        return ", ".join(f"{x.name} ({len(x.weights)}{', synthetic' * x.synthetic})" for x in chosen)


class SweepRecord(BaseModel):
    name: str
    profile: str
    config: dict[str, Any]
    versions: dict[str, str]
    arenas: list[ArenaRecord]
    rounding: list[str] = []
    """As in its points' names."""
    max_drop: float | None = None
    published: bool = False
    errors: dict[str, str] = {}
    """By the key of a trial or an arena."""

    @property
    def engine_dtype(self) -> str:
        return self.config["engine_dtype"]

    def save(self, store: Store) -> None:
        store.write_json(f"sweeps/{self.name}/sweep.json", self.model_dump(mode="json"))

    @classmethod
    def load(cls, store: Store, name: str) -> "SweepRecord | None":
        document = store.read_json(f"sweeps/{name}/sweep.json")
        return None if document is None else cls.model_validate(document)
