"""Finding what a sweep names: its models, data and checkpoints from elsewhere. Each is read once, when asked for."""

from functools import cache
from pathlib import Path

from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.config.loading import Config
from arena_ray.config.schema import Domain, OutsideCheckpoint
from arena_ray.errors import InputError, unknown
from arena_ray.models.chat import PLAIN, Chat
from arena_ray.models.layout import ModelLayout
from arena_ray.models.source import Source
from arena_ray.planning.plan import Role
from arena_ray.tasks.harness import HarnessTask
from arena_ray.tasks.loading import Task
from arena_ray.tasks.task import Benchmark, BenchmarkSettings, DataSettings, TaskSettings, TrainingSet
from arena_ray.training.settings import Grpo, Train


class Finder:
    def __init__(self, config: Config) -> None:
        self.config, self.sweep, self._locations = config, config.sweep, config.locations
        self._benchmarks: dict[str, Benchmark] = {}
        for name in ("source", "layout", "_training_set", "checkpoint"):
            setattr(self, name, cache(getattr(self, name)))

    def _located(self, name: str) -> str:
        found = None if "://" in name else self._locations.find(name)
        return str(found.resolve()) if found else name

    def source(self, name: str) -> Source:
        return Source.find(self._located(name), self._locations.data_dir)

    def layout(self, name: str) -> ModelLayout:
        return ModelLayout.of_config(self.source(name).config()).require_dense()

    def chat(self, own: Chat) -> Chat:
        """A model's or a checkpoint's own, with what the sweep sets laid over it."""
        given = self.sweep.chat
        return Chat(
            self.source(given.tokenizer) if given.tokenizer else own.tokenizer,
            own.model,
            self._template() or own.template,
            own.system if given.system is None else given.system,
            own.arguments | given.arguments,
        )

    def _template(self) -> str | None:
        template = self.sweep.chat.template
        if template is None or template == PLAIN or "{" in template:
            return template
        if (path := self._locations.find(template)) is None:
            raise InputError(f"chat.template: '{template}' is neither a file, nor Jinja text, nor '{PLAIN}'")
        return Path(path).read_text(encoding="utf-8-sig")

    def domain(self, name: str) -> Domain:
        """The sweep's own `data` and `target` win over the named domain's, and so do rows held out of its own data."""
        sweep = self.sweep
        if name not in sweep.domains and not sweep.has_own_target:
            raise unknown("domain", name, sweep.domains)
        named = sweep.domains.get(name, Domain())
        return Domain(
            data=sweep.data or named.data, target=sweep.target or () if sweep.has_own_target else named.target
        )

    def _targets(self, domain: str) -> list[TaskSettings]:
        chosen = self.domain(domain)
        return [*([chosen.data] if chosen.data and chosen.data.holdout else []), *chosen.target]

    def tasks(self, domain: str) -> list[Task | HarnessTask]:
        """Their names and paths are checked; their rows are not read."""
        chosen, targets = self.domain(domain), self._targets(domain)
        if self.sweep.methods and not (chosen.data and targets):
            raise InputError(
                f"the domain '{domain}' has no {'target' if chosen.data else 'data'}: set it in the sweep file"
            )
        data = [chosen.data] if chosen.data and (self.sweep.methods or chosen.data.holdout) else []
        return [self._task(settings) for settings in (*data, *chosen.target, *self.sweep.general)]

    def _task(self, settings: TaskSettings) -> Task | HarnessTask:
        if isinstance(settings, BenchmarkSettings) and settings.harness:
            return HarnessTask(settings, self._locations)
        return Task(settings, self._locations)

    def task(self, settings: DataSettings) -> Task:
        return Task(settings, self._locations)

    def _benchmark(self, settings: TaskSettings) -> Benchmark:
        if (key := settings.model_dump_json()) not in self._benchmarks:
            caps = self.sweep.eval
            self._benchmarks[key] = self._task(settings).benchmark(caps.limit, caps.max_tokens, caps.samples)
        return self._benchmarks[key]

    def benchmarks(self, domain: str) -> dict[Role, list[Benchmark]]:
        return {
            "target": [self._benchmark(settings) for settings in self._targets(domain)],
            "general": [self._benchmark(settings) for settings in self.sweep.general],
        }

    def training_set(self, domain: str, settings: Train) -> TrainingSet:
        return self._training_set(domain, isinstance(settings, Grpo), getattr(settings, "reward", None))

    def _training_set(self, domain: str, rewarded: bool, reward: str | None) -> TrainingSet:
        task = self.tasks(domain)[0]
        assert isinstance(task, Task)
        return task.training_set(rewarded, reward)

    def checkpoint(self, entry: OutsideCheckpoint, models: tuple[str, ...]) -> tuple[Checkpoint, str]:
        """The checkpoint and its base's name: the entry's, else the one it names, else the sweep's only model."""
        path, data_dir = self._located(entry.path), self._locations.data_dir
        fallback = self._located(models[0]) if len(models) == 1 else None
        checkpoint = Checkpoint.open(path, self._located(entry.base) if entry.base else None, data_dir, fallback)
        checkpoint.verify()
        base = checkpoint.base
        named = [
            x for x in models if base.location.endswith(self._located(x).partition("@")[0]) and self.source(x) == base
        ]
        return checkpoint, named[0] if named else base.name
