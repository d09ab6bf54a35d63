"""Tasks of lm-evaluation-harness as benchmarks. It writes the prompts and gives the verdicts; our engines answer."""

import json
import os
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr
from dataclasses import replace
from functools import cache, cached_property
from io import StringIO
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from arena_ray.errors import InputError, cause, unknown
from arena_ray.models.message import Message
from arena_ray.tasks.graders.harness import HarnessGrader
from arena_ray.tasks.hub import UnreachableError
from arena_ray.tasks.ordering import sample, weights_of
from arena_ray.tasks.sources import Locations
from arena_ray.tasks.task import Benchmark, BenchmarkSettings, Caps, Example

SHOTS_SEED = 1234  # the harness's own default


@cache
def _manager(folder: Path | None) -> Any:
    from lm_eval.tasks import TaskManager

    return TaskManager(include_path=folder)


class HarnessTask:
    """One task of lm-evaluation-harness, loaded as a benchmark."""

    def __init__(self, settings: BenchmarkSettings, locations: Locations) -> None:
        self._settings = settings
        given = str(settings.harness)
        self._file = locations.find(given) if given.endswith((".yaml", ".yml")) else None
        self.name = settings.name or (self._file.stem if self._file else given)
        if self._file is None and given.endswith((".yaml", ".yml")):
            raise InputError(f"the harness task file '{given}' does not exist")
        if self._file is None and given not in _manager(None).all_tasks:
            raise unknown("harness task", given, _manager(None).all_tasks)

    def fetch(self) -> int:
        """Into the cache of Hugging Face's datasets, where the harness looks. Returns its number of rows."""
        return sum(len(task.eval_docs) for task in self._loaded["tasks"].values())

    @cached_property
    def _loaded(self) -> Mapping[str, Any]:
        """A group's file may name tasks that lie beside it."""
        from lm_eval.tasks import TaskManager

        try:
            with redirect_stderr(StringIO()):  # its progress bars
                if self._file is None:
                    return _manager(None).load(self._settings.harness)
                file = self._file.resolve()
                if group := YAML(typ="base").load(file).get("group"):
                    return _manager(file.parent).load(group)
                return TaskManager(include_defaults=False).load(str(file))
        except (ConnectionError, FileNotFoundError) as error:
            raise UnreachableError(f"the harness did not get the data of {self.name}: {cause(error)[:200]}") from error
        except Exception as error:
            raise InputError(f"the harness cannot load {self._settings.harness}: {cause(error)[:200]}") from error

    def benchmark(self, caps: Caps) -> Benchmark:
        """A group is one benchmark, whose tasks count by their size or equally, as the group says."""
        settings = self._settings
        tasks = self._loaded["tasks"]
        groups = list(self._loaded["groups"].values())
        by_size = bool(groups) and any(entry.weight_by_size for entry in groups[0].aggregate_metric_list or ())
        examples = [
            x for task in tasks.values() for x in _examples(task, settings.shots, "" if by_size else task.task_name)
        ]
        limit = settings.limit or caps.limit or (None if caps.takes_all else caps.default_limit)
        questions = [_with_right_options(x, tasks) for x in _in_proportion(sample(examples, limit))]
        grader = HarnessGrader.of(tasks, settings.metric)
        for question in {x.gold["task"]: x for x in questions}.values():
            grader.require_share(question.gold)
        own_tokens = max(x.messages[0].fields().get("max_tokens", 1) for x in questions)
        return Benchmark(
            name=self.name,
            questions=tuple(questions),
            weights=weights_of(questions),
            grader=grader,
            samples=1,
            temperature=0.0,
            max_tokens=settings.max_tokens or min(own_tokens, caps.max_tokens or own_tokens),
            bare_for_base=False,
            synthetic=False,
            dropped=0,
            max_drop=settings.max_drop,
        )


def _in_proportion(questions: Sequence[Example]) -> list[Example]:
    """Every first part holds each group's share, so that a race's rounds and both halves measure the same thing."""
    sizes = Counter(question.stratum for question in questions)
    seen = Counter[str]()
    places = []
    for question in questions:
        places.append((seen[question.stratum] + 0.5) / sizes[question.stratum])
        seen[question.stratum] += 1
    return [questions[number] for number in sorted(range(len(questions)), key=places.__getitem__)]


def _examples(task: Any, shots: int | None, group: str) -> list[Example]:
    """Built for every row in order, as the harness does it, since the draw of a row's examples follows from that."""
    if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False) or task.config.repeats != 1:
        raise InputError(
            f"the harness task {task.task_name} runs a model's code, shows images or repeats its questions"
        )
    if shots and task.config.num_fewshot == 0:
        raise InputError(f"the harness task {task.task_name} is fixed at 0 shots")
    task.set_config("num_fewshot", (task.config.num_fewshot or 0) if shots is None else shots)
    task.set_fewshot_seed(SHOTS_SEED)
    state = random.getstate()
    random.seed(0)  # for tasks that shuffle their options
    try:
        with redirect_stderr(StringIO()):
            task.build_all_requests()
    finally:
        random.setstate(state)
    requests: dict[int, list[Any]] = {}
    for instance in task.instances:
        requests.setdefault(instance.doc_id, []).append(instance)
    examples = []
    for number, own in requests.items():
        gold = {"task": task.task_name, "doc": json.loads(json.dumps(own[0].doc, default=str))}
        message = _message(task.task_name, own)
        examples.append(Example((message,), gold, message.content, f"{task.task_name}, row {number + 1}", group))
    return examples


def _message(name: str, requests: Sequence[Any]) -> Message:
    """Raw text, with how to go on from it: `until` some text is written, or by each of some `continuations`."""
    from lm_eval.models.utils import normalize_gen_kwargs

    if {request.request_type for request in requests} == {"loglikelihood"}:
        shared = os.path.commonprefix([request.args[0] for request in requests])  # noqa: RUF071 (text, not paths)
        return Message.of("user", shared, continuations=[[x.args[0][len(shared) :], x.args[1]] for x in requests])
    if [request.request_type for request in requests] != ["generate_until"]:
        raise InputError(
            f"the harness task {name} does not score each question separately; for perplexity, "
            "use the grader `likelihood`"
        )
    text = requests[0].args[0]
    decoding = normalize_gen_kwargs(requests[0].args[1])
    if decoding["do_sample"] and decoding.get("temperature"):
        raise InputError(f"the harness task {name} samples its replies, and only greedy ones can be reproduced")
    return Message.of("user", text, until=decoding["until"], max_tokens=decoding["max_gen_toks"])


def _with_right_options(example: Example, tasks: Mapping[str, Any]) -> Example:
    """The places of the right continuations, for their probability."""
    task, doc = tasks[example.gold["task"]], example.gold["doc"]
    if task.OUTPUT_TYPE != "multiple_choice":
        return example
    choices = task.doc_to_choice(doc)
    right = task.doc_to_text(doc) if task.multiple_input else task.doc_to_target(doc)
    places = [
        place
        for place, text in enumerate(choices)
        if place in (right if isinstance(right, list) else [right]) or text == right
    ]
    return replace(example, gold=example.gold | {"options": len(choices), "right": places})
