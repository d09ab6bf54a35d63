"""Finding what a sweep names: its models, data and checkpoints from elsewhere. Each is read once, when asked for."""

import math
import os
from dataclasses import replace
from functools import cache, cached_property, partial
from heapq import nlargest
from pathlib import Path
from typing import get_args

from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.config import grid
from arena_ray.config.loading import Config
from arena_ray.config.schema import CheckpointSettings, Domain
from arena_ray.errors import InputError, unknown
from arena_ray.models.chat import Chat, Renderer
from arena_ray.models.layout import ModelLayout
from arena_ray.models.message import without_reply
from arena_ray.models.source import Source, matching_folders, require_pinned
from arena_ray.models.template import PLAIN
from arena_ray.planning.earlier import require_distinct
from arena_ray.planning.plan import ROLES, Role
from arena_ray.tasks.catalog import BENCHMARKS
from arena_ray.tasks.graders import BEHAVIOUR, kind_of
from arena_ray.tasks.harness import HarnessTask
from arena_ray.tasks.loading import Task, with_validation
from arena_ray.tasks.lookalikes import lookalikes_of
from arena_ray.tasks.open_ended import replies_to_show
from arena_ray.tasks.ordering import without_questions
from arena_ray.tasks.task import (
    Benchmark,
    BenchmarkSettings,
    Caps,
    DataSettings,
    Example,
    TaskSettings,
    TrainingSet,
    selection_half,
)
from arena_ray.training.settings import Use

EPISODE_TOKENS = 2048
"""The limit on an episode that is scored, in a sweep with no GRPO."""


def _repository(name: str) -> str:
    return "/".join(name.partition("@")[0].split("/")[:2])


class Finder:
    """Finds and reads what a sweep names, and keeps each thing once it is read."""

    def __init__(self, config: Config) -> None:
        self.config, self.sweep, self._locations = config, config.sweep, config.locations
        self._benchmarks: dict[tuple[str, Caps], Benchmark] = {}
        self._tasks: dict[tuple[type, str], Task] = {}
        self.revisions: dict[str, str] = {}
        """By Hub id, the commit of each model and dataset that has been read."""
        for name in ("source", "layout", "_renderer", "benchmarks", "training_set", "checkpoint"):
            setattr(self, name, cache(getattr(self, name)))

    def _located(self, name: str) -> str:
        local = None if "://" in name else self._locations.find(name)
        return str(local.resolve()) if local else name

    def source(self, name: str) -> Source:
        source = Source.find(self._pinned(name), self._locations.data_dir)
        self._note(name, source)
        return source

    def _pinned(self, name: str) -> str:
        """Where it lies, or its Hub id at the pinned revision. A fetched copy is checked when it is read."""
        located = self._located(name)
        data_dir = self._locations.data_dir
        revision = self.sweep.revisions.get(_repository(name))
        is_fetched = data_dir is not None and (data_dir / "models" / name).is_dir()
        return f"{name}@{revision}" if revision and located == name and "@" not in name and not is_fetched else located

    def _note(self, name: str, source: Source) -> None:
        if source.commit:
            self.revisions[source.location] = source.commit
        elif "://" not in source.location and (record := Path(source.location, "COMMIT")).exists():
            self.revisions[_repository(name)] = commit = record.read_text().strip()
            require_pinned(record.parent, commit, self.sweep.revisions.get(_repository(name)))

    def external(self) -> list[CheckpointSettings]:
        """The checkpoints from elsewhere. A pattern stands for all that match it."""
        checkpoints = []
        for entry in self.sweep.checkpoints:
            if "*" not in entry.path:
                checkpoints.append(entry)
                continue
            fixed, star, rest = entry.path.partition("*")
            folder, _, start = fixed.rpartition("/")
            pattern = f"{self._located(folder or '.')}/{start}{star}{rest}"
            revision = self.sweep.revisions.get(_repository(pattern))
            pinned = f"{pattern}@{revision}" if revision and "@" not in pattern else pattern
            paths = matching_folders(pinned, self._locations.data_dir)
            common = os.path.commonpath(paths) if len(paths) > 1 else os.path.dirname(paths[0])
            for path in paths:
                name = " ".join(filter(None, [entry.name, os.path.relpath(path, common).partition("@")[0]]))
                checkpoints.append(entry.model_copy(update={"path": path, "name": name}))
        return checkpoints

    def external_bases(self) -> list[str]:
        """Returns the models that the checkpoints from elsewhere were tuned from."""
        models = tuple(dict.fromkeys(subject.model for subject in grid.subjects(self.sweep)))
        return list(dict.fromkeys(self.checkpoint(entry, models)[1] for entry in self.external()))

    def layout(self, name: str) -> ModelLayout:
        return ModelLayout.of_config(self.source(name).config()).require_supported()

    def chat(self, own: Chat) -> Chat:
        """A model's or a checkpoint's own, with what the sweep sets laid over it."""
        given = self.sweep.chat
        return Chat(
            self.source(given.tokenizer) if given.tokenizer else own.tokenizer,
            own.model,
            self._template() or own.template,
            own.system if given.system is None else given.system,
            own.arguments | given.arguments,
            own.thinks and "enable_thinking" not in given.arguments,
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
        if chosen.data and chosen.data.holdout:
            return [chosen.data, *chosen.target]
        return list(chosen.target)

    def tasks(self, domain: str) -> list[Task | HarnessTask]:
        """Their names and paths are checked; their rows are not read."""
        chosen = self.domain(domain)
        targets = self._targets(domain)
        if self.sweep.methods and not (chosen.data and targets):
            raise InputError(
                f"the domain '{domain}' has no {'target' if chosen.data else 'data'}: set it in the sweep file"
            )
        data = [chosen.data] if chosen.data and (self.sweep.methods or chosen.data.holdout) else []
        return [self._task(settings) for settings in (*data, *chosen.target, *self.sweep.general)]

    def _task(self, settings: TaskSettings) -> Task | HarnessTask:
        if isinstance(settings, BenchmarkSettings) and settings.harness:
            return HarnessTask(settings, self._locations)
        return self.task(settings)

    def task(self, settings: TaskSettings) -> Task:
        if (key := (type(settings), settings.model_dump_json())) not in self._tasks:
            own = (self.sweep.data, *(self.sweep.target or ()))
            guesses = settings in own and not (self.sweep.grpo.get("reward") or settings.environment)
            of_domains = [task for domain in self.sweep.domains.values() for task in (domain.data, *domain.target)]
            is_the_task = settings in (*own, *of_domains)
            instruction = self.sweep.instruction if is_the_task else None
            self._tasks[key] = Task(settings, self._locations, self.sweep.protocol == "release", guesses, instruction)
            if self.config.replies is not None and settings == self.sweep.data:
                self._tasks[key] = self.prompts_alone(settings).taught(self.config.replies, settings)
        return self._tasks[key]

    def prompts_alone(self, settings: TaskSettings) -> Task:
        """Returns the sweep's data as a teacher is asked it, with no row held out."""
        settings = settings.model_copy(update={"grader": BEHAVIOUR, "holdout": None})
        return Task(settings, self._locations, guesses=True, instruction=self.sweep.instruction)

    def conversations(self, settings: DataSettings) -> list[Example]:
        task = self.task(settings)
        examples = task.conversations()
        self.revisions |= task.revisions
        return examples

    def _benchmark(self, settings: TaskSettings, role: Role, domain: str) -> Benchmark:
        caps = self._caps(settings, role, domain)
        if (key := (settings.model_dump_json(), caps)) not in self._benchmarks:
            benchmark = self._task(settings).benchmark(caps)
            if isinstance(settings, DataSettings) and self.sweep.methods:
                benchmark = without_questions(benchmark, partial(self._is_too_long, benchmark), "too_long")
            if isinstance(settings, DataSettings) and (continuation := self.config.continuation):
                learnt = {without_reply(chat) for stage in continuation.stages for chat in stage.chats}
                benchmark = without_questions(benchmark, lambda x: without_reply(x.messages) in learnt, "learnt_before")
            if caps.is_target and not (caps.max_tokens or getattr(settings, "max_tokens", None)):
                benchmark = self._with_fitting_limit(benchmark, domain)
            self._benchmarks[key] = benchmark
            self.revisions |= benchmark.revisions
        return self._benchmarks[key]

    def _with_fitting_limit(self, target: Benchmark, domain: str) -> Benchmark:
        """A reply that is half as long again as any of the file's is no good one, so nothing waits for its end."""
        may_think = not self.sweep.methods or self.sweep.chat.arguments.get("enable_thinking")
        if may_think or not (target.grader.kind.is_like_its_answer and self._models):
            return target
        data = self.domain(domain).data
        texts = nlargest(16, (question.answer for question in target.questions), key=len)
        if data:
            texts += self.task(data).longest_replies
        longest = max(len(self._renderer(model).encode_text(text)) for model in self._models for text in texts)
        return replace(target, max_tokens=min(target.max_tokens, 32 * math.ceil(1.5 * longest / 32)))

    def context(self, model: str) -> int:
        """Returns how many tokens the model's engine takes."""
        return min(self.sweep.eval.max_length, self.layout(model).context or self.sweep.eval.max_length)

    def _is_too_long(self, benchmark: Benchmark, question: Example) -> bool:
        """Every model of a sweep is asked the same questions, so one that any cannot read is too long."""
        posed = benchmark.posed(question)
        try:
            return any(posed.tokens_past(self.context(x), self._renderer(x)) for x in self._models)
        except InputError as error:
            raise InputError(f"{question.origin}: {error}") from error

    def prompts_fit(self, benchmark: Benchmark, tokens: int) -> bool:
        """Says whether each of its questions is shorter than that, for every model of the sweep."""
        posed = map(benchmark.posed, benchmark.questions)
        return not any(x.tokens_past(tokens, self._renderer(model)) for x in posed for model in self._models)

    @cached_property
    def _models(self) -> set[str]:
        return {x.model for x in grid.subjects(self.sweep) if self.source(x.model).has_tokenizer()}

    def _renderer(self, model: str) -> Renderer:
        return Renderer(self.chat(Chat(self.source(model), self.source(model))))

    def _caps(self, settings: TaskSettings, role: Role, domain: str) -> Caps:
        given, demo = self.sweep.eval, self.sweep.demo
        max_drops = getattr(settings, "max_drop", None), given.max_drop if role == "general" else None
        takes_all = max_drops != (None, None) and given.max_drop_of == "bound"
        caps = Caps(given.limit, given.max_tokens, given.samples, demo.limit, takes_all, is_target=role == "target")
        if not settings.path:
            return replace(caps, max_tokens=given.max_tokens or demo.max_tokens if role == "target" else None)
        is_rewarded = settings.environment or (settings.grader and kind_of(settings.grader).is_a_reward)
        if is_rewarded and (role == "target" or settings.environment) and not given.max_tokens:
            return replace(caps, max_tokens=self._longest_sample or (EPISODE_TOKENS if settings.environment else None))
        data = self.domain(domain).data
        has_limit = given.max_tokens or getattr(settings, "max_tokens", None)
        if role == "target" and data and self.sweep.methods and not has_limit:
            return replace(caps, longest_taught=max(self.task(data).longest_reply, (self._longest_sample or 0) - 1))
        return caps

    @cached_property
    def _longest_sample(self) -> int | None:
        """The longest reply that GRPO may teach. A target must leave room for it."""
        return max((cell.train.sample_tokens for cell in grid.outermost_cells(self.sweep)), default=0) or None

    def benchmarks(self, domain: str) -> dict[Role, list[Benchmark]]:
        """Prompts that have no right answer show behaviour, and have no part in the general score."""
        general = list(self.sweep.general)
        if self.sweep.eval.everyday and not any(settings.name == "everyday" for settings in general):
            # All of them: on fewer, a model that breaks one reply in eight is not clearly worse than the base.
            general.append(BenchmarkSettings(name="everyday", limit=BENCHMARKS["everyday"].limit))
        by_role: dict[Role, list[Benchmark]] = {role: [] for role in get_args(Role)}
        if self.config.continuation:
            by_role["earlier"] = self.config.continuation.benchmarks
        for settings in self._targets(domain):
            target = self._benchmark(settings, "target", domain)
            by_role["target"].append(target)
            if target.grader.kind.shows_behaviour or target.grader.kind.measures_agreement:
                raise InputError(f"the target {target.name} has no answers and no replies: list it under `general`")
            if target.grader.kind.is_likelihood and (shown := replies_to_show(target)):
                by_role["shown"].append(shown)
        for benchmark in (self._benchmark(settings, "general", domain) for settings in general):
            by_role["behaviour" if benchmark.grader.kind.shows_behaviour else "general"].append(benchmark)
        data = self.domain(domain).data
        if (
            self.sweep.eval.everyday
            and data
            and data.path
            and by_role["target"]
            and by_role["target"][0].is_a_greedy_chat
        ):
            by_role["shown"].append(lookalikes_of(by_role["target"][0], self.sweep.instruction))
        return by_role

    def training_set(self, domain: str, use: Use) -> TrainingSet:
        """Of held-out rows, only the selection half gives a validation loss, since settings may be chosen by it."""
        task = self.tasks(domain)[0]
        assert isinstance(task, Task)
        data = task.training_set(use.is_rewarded, use.reward, use.environment)
        self.revisions |= data.revisions
        if self.config.continuation:
            require_distinct(data, self.config.continuation.stages)
        if use.environment and not any(target.environment for target in self._targets(domain)):
            raise InputError("grpo.environment trains with tools, and no target has them: set a target's `environment`")
        if self.sweep.protocol != "release":
            scored = (benchmark for role in (*ROLES, "earlier") for benchmark in self.benchmarks(domain)[role])
            data = data.apart_from(example.question for benchmark in scored for example in benchmark.questions)
        if data.validation:
            holdout = self.benchmarks(domain)["target"][0]
            choosing = {x.question for x in holdout.questions[: selection_half(len(holdout.questions), holdout.groups)]}
            data = replace(data, validation=tuple(row for row in data.validation if row.question in choosing))
        elif use.validation_rows:
            data = with_validation(data, use.validation_rows)
        has_labels = any(target.grader.kind.of_labels for target in self.benchmarks(domain)["target"])
        may_balance = has_labels and data.is_users and not use.is_rewarded and self.sweep.protocol != "release"
        return data.balanced() if may_balance and getattr(task.settings, "balance", False) else data

    def checkpoint(self, entry: CheckpointSettings, models: tuple[str, ...]) -> tuple[Checkpoint, str]:
        """The checkpoint and its base's name: the entry's, else the one it names, else the sweep's only model."""
        data_dir = self._locations.data_dir
        fallback = self._pinned(models[0]) if len(models) == 1 else None
        given = self._pinned(entry.base) if entry.base else None
        checkpoint = Checkpoint.open(self._pinned(entry.path), given, data_dir, fallback)
        if not given and checkpoint.base.commit and checkpoint.base.location in self.sweep.revisions:
            checkpoint = replace(checkpoint, base=self.source(checkpoint.base.path))
        self._note(entry.path, checkpoint.source)
        base = checkpoint.base
        named = [x for x in models if base.path.endswith(self._located(x).partition("@")[0]) and self.source(x) == base]
        return checkpoint, named[0] if named else base.name
