"""One model in one domain: the benchmarks that all its points are scored on, and its base."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from arena_ray.analysis.stored_spectra import select_modules
from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.config.schema import Sweep
from arena_ray.errors import InputError
from arena_ray.evaluation import units
from arena_ray.evaluation.probing import ProbeSet, probe_prompts
from arena_ray.evaluation.record import ArenaRecord, BenchmarkRecord, PointRecord, Role
from arena_ray.evaluation.units import EngineSpec, Point, Shard, shards_of, verdicts_name
from arena_ray.models.architecture import Architecture
from arena_ray.models.chat import Chat
from arena_ray.models.source import Source
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.tasks.loading import LIKELIHOOD
from arena_ray.tasks.task import Benchmark
from arena_ray.updates.merge import rounding_in
from arena_ray.updates.variants import Interpolate, Variant

PROBED_LAYERS = 4


@dataclass(frozen=True)
class Model:
    name: str
    source: Source
    architecture: Architecture
    digest: str
    tied: bool
    chat: Chat


class Arena:
    def __init__(self, sweep: Sweep, model: Model, domain: str, benchmarks: dict[Role, Sequence[Benchmark]]) -> None:
        self.model, self.domain, self._sweep = model, domain, sweep
        self.benchmarks = [benchmark for chosen in benchmarks.values() for benchmark in chosen]
        for name, count in Counter(benchmark.name for benchmark in self.benchmarks).items():
            if count > 1:
                raise InputError(f"two benchmarks are called '{name}': give one another `name`")
        shards = {benchmark.name: shards_of(benchmark, sweep.eval) for benchmark in self.benchmarks}
        self.shards: list[Shard] = [shard for group in shards.values() for shard in group]
        self.base = self.point()
        self.key = key_of(model.name, domain)
        modules = select_modules(model.architecture, sweep.analysis.layers, sweep.analysis.modules)
        self.modules = modules if sweep.analysis.spectra else []
        prompts = {str(role): probe_prompts(x, sweep.eval.probe_prompts) for role, x in benchmarks.items() if x}
        self.probes = ProbeSet(prompts, sweep.eval.probe_tokens, self._probed()) if sweep.eval.probe_prompts else None
        self.record = ArenaRecord(
            key=self.key,
            model=model.name,
            domain=domain,
            benchmarks=[_record(x, role, shards[x.name]) for role, chosen in benchmarks.items() for x in chosen],
            base=PointRecord(key=self.base.key, label="base", variant="base", alpha=0.0),
            probe=self.probes.key if self.probes else None,
            modules=self.modules,
        )

    def _probed(self) -> list[str]:
        """Unless others are named: the module that ends a layer, in a few layers spread over the depth."""
        analysis, architecture = self._sweep.analysis, self.model.architecture
        spread = sorted({(2 * i + 1) * architecture.layers // (2 * PROBED_LAYERS) for i in range(PROBED_LAYERS)})
        return select_modules(
            architecture, analysis.layers or spread, analysis.modules or [architecture.linears[-1].kind]
        )

    def point(
        self,
        checkpoint: Checkpoint | None = None,
        checkpoint_key: str | None = None,
        variant: Variant | None = None,
        step: int | None = None,
        chat: Chat | None = None,
        tied: bool | None = None,
    ) -> Point:
        """With no arguments, the base. Alpha 0 has the base's key, and so its scores."""
        sweep, model, chat = self._sweep, self.model, chat or self.model.chat
        spec = EngineSpec(
            sweep.engine, sweep.engine_dtype, model.source, model.tied if tied is None else tied, sweep.eval.max_length
        )
        moved = variant is not None and not (isinstance(variant, Interpolate) and variant.alpha == 0)
        update = (checkpoint_key, variant.identity, *rounding_in(spec.dtype)) if variant and moved else None
        key = key_of(units.RECIPE, model.digest, update, chat.key, spec.kind, spec.dtype, spec.max_length)
        return Point(key, spec, chat, checkpoint, variant, step)

    def is_scored(self, store: Store, point: Point) -> bool:
        return all(store.has_table(verdicts_name(point.key, shard.key)) for shard in self.shards)


def _record(benchmark: Benchmark, role: Role, shards: list[Shard]) -> BenchmarkRecord:
    return BenchmarkRecord(
        name=benchmark.name,
        role=role,
        grader=benchmark.grader.name if benchmark.grader else LIKELIHOOD,
        synthetic=benchmark.synthetic,
        samples=benchmark.samples,
        weights=list(benchmark.weights),
        shards=[shard.key for shard in shards],
    )
