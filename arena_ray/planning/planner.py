"""A sweep's trials, and the record of them."""

from functools import cache

from arena_ray import plugins
from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.config import grid
from arena_ray.config.grid import Candidate
from arena_ray.config.loading import Config
from arena_ray.config.schema import OutsideCheckpoint
from arena_ray.errors import InputError
from arena_ray.evaluation.record import SweepRecord
from arena_ray.methods import Method
from arena_ray.planning.arena import Arena
from arena_ray.planning.inputs import Inputs
from arena_ray.planning.trial import Trial, suited, trained_elsewhere, trained_here
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.training import job
from arena_ray.training.examples import length_limit
from arena_ray.training.job import Job
from arena_ray.training.settings import Grpo, Train
from arena_ray.updates.merge import rounding_in
from arena_ray.updates.variants import Interpolate, Variant
from arena_ray.versions import versions


class Planner:
    """Making one checks every name and setting, and reads no weights and no rows."""

    def __init__(self, config: Config, store: Store) -> None:
        self.config, self.sweep, self.store = config, config.sweep, store
        self.searches = self.sweep.search == "optuna"
        self.inputs = Inputs(config)
        self.arenas: dict[str, Arena] = {}
        self.trials: dict[str, Trial] = {}
        self.subjects, self.variants = grid.subjects(self.sweep), grid.variants(self.sweep)
        self.candidates = grid.candidates(self.sweep, grid.extremes if self.searches else grid.every_value)
        self.count = cache(self._count)
        self._check()

    def _check(self) -> None:
        sweep = self.sweep
        if not (sweep.methods or sweep.checkpoints):
            raise InputError("the sweep has no `methods` and no `checkpoints`, so there is nothing to compare")
        if self.searches != (sweep.trials is not None):
            raise InputError("`search: optuna` and its budget `trials` go together")
        if self.searches and (len({(x.model, x.domain) for x in self.subjects}) > 1 or not sweep.methods):
            raise InputError("a search needs `methods`, one model and one domain, so that its scores can be compared")
        if isinstance(workers := sweep.resources.workers, tuple) and workers[0] > workers[1]:
            raise InputError(f"resources.workers: the range {list(workers)} must go from fewest to most")
        for domain in {subject.domain for subject in self.subjects}:
            self.inputs.tasks(domain)
        for candidate in self.candidates:
            self.count(candidate.subject.model, candidate.method)

    def _check_variants(self, model: str, method: Method) -> None:
        if not (variants := suited(self.variants, method)):
            raise InputError(f"none of the variants applies to {type(method).__name__.lower()}: add `interpolate`")
        for variant in variants:
            variant.check(self.inputs.architecture(model).layers)

    def _count(self, model: str, method: Method) -> int:
        self._check_variants(model, method)
        return method.count(self.inputs.architecture(model))

    def _arena(self, model: str, domain: str) -> Arena:
        arena = self.inputs.arena(model, domain)
        return self.arenas.setdefault(arena.key, arena)

    def _variants(self, arena: Arena) -> list[Variant]:
        """A likelihood is shown as a share of the whole fine-tune's gain, so that point must be there."""
        has_whole = any(variant.identity == Interpolate().identity for variant in self.variants)
        needs_whole = any(benchmark.grader is None for benchmark in arena.benchmarks)
        return [*self.variants, Interpolate()] if needs_whole and not has_whole else self.variants

    def add(self, candidate: Candidate) -> Trial:
        subject = candidate.subject
        arena, count = self._arena(subject.model, subject.domain), self.count(subject.model, candidate.method)
        trial = trained_here(
            candidate, self._job(candidate, candidate.train, arena), arena, self._variants(arena), count
        )
        return self.trials.setdefault(trial.key, trial)

    def add_all(self) -> list[Trial]:
        """All that is known before a search: the grid, and the checkpoints from elsewhere."""
        if self.searches:
            self._arena(self.subjects[0].model, self.subjects[0].domain)
        else:
            for candidate in self.candidates:
                self.add(candidate)
        models = tuple(dict.fromkeys(subject.model for subject in self.subjects))
        for entry in self.sweep.checkpoints:
            checkpoint, model = self.inputs.checkpoint(entry, models)
            self._check_variants(model, checkpoint.method)
            for domain in dict.fromkeys(subject.domain for subject in self.subjects):
                arena = self._arena(model, domain)
                trial = trained_elsewhere(
                    entry, checkpoint, self.inputs.chat(checkpoint.chat()), arena, self._variants(arena)
                )
                self.trials.setdefault(trial.key, trial)
        return list(self.trials.values())

    def _job(self, candidate: Candidate, settings: Train, arena: Arena) -> Job:
        sweep, model, seed = self.sweep, arena.model, candidate.subject.seed
        algorithm = "grpo" if isinstance(settings, Grpo) else "sft"
        method = candidate.method.for_rl() if algorithm == "grpo" else candidate.method
        data = self.inputs.training_set(arena.domain, settings)
        examples = key_of(job.RECIPE, data.digest, model.chat.key, algorithm, length_limit(settings))
        start = self._start(candidate, settings, arena)
        name = candidate.method_name
        content = {key: value for key, value in settings.content().items() if key not in ("start", "reward")}
        key = key_of(
            job.RECIPE,
            model.digest,
            examples,
            (name.partition(":")[2], plugins.source_of(name)) if ":" in name else name,
            method.content(),
            content | ({"epochs": None} if settings.steps else {}),
            seed,
            (sweep.engine, sweep.engine_dtype, data.grader.key, *rounding_in(sweep.engine_dtype))
            if data.grader
            else None,
            start.key if isinstance(start, Job) else start and start.digest(),
        )
        return Job(
            key=key,
            store=self.store,
            base=model.source,
            base_digest=model.digest,
            chat=model.chat,
            algorithm=algorithm,
            method_name=name,
            method=method,
            settings=settings,
            seed=seed,
            examples=f"examples/{examples}.parquet",
            engine_dtype=sweep.engine_dtype,
            grader=data.grader,
            start=start,
        )

    def _start(self, candidate: Candidate, settings: Train, arena: Arena) -> Job | Checkpoint | None:
        if not isinstance(settings, Grpo) or settings.start is None:
            return None
        if candidate.sft_start:
            return self._job(candidate, candidate.sft_start, arena)
        entry = OutsideCheckpoint(path=settings.start, base=arena.model.name)
        checkpoint, _ = self.inputs.checkpoint(entry, (arena.model.name,))
        if checkpoint.method_name != candidate.method_name:
            raise InputError(
                f"grpo.start: {settings.start} is a {checkpoint.method_name} checkpoint, so {candidate.method_name} "
                "cannot go on from it; export it and name the export as `model`"
            )
        return checkpoint

    def record(self, errors: dict[str, str] | None = None) -> SweepRecord:
        trials = list(self.trials.values())
        return SweepRecord(
            name=self.sweep.name,
            profile=self.config.profile,
            config=self.sweep.content(),
            versions=versions(),
            arenas=[
                arena.record.model_copy(update={"trials": [trial.record for trial in trials if trial.arena == key]})
                for key, arena in self.arenas.items()
            ],
            rounding=list(rounding_in(self.sweep.engine_dtype)),
            max_drop=self.sweep.eval.max_drop,
            published=self.sweep.published,
            errors=errors or {},
        )
