"""A harness task's own filters and metric, as a grader."""

import copy
import inspect
import json
import pickle
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np

from arena_ray.errors import InputError
from arena_ray.store.keys import key_of
from arena_ray.tasks.graders import Grader, Verdict
from arena_ray.tasks.graders.kinds import HARNESS

_GRADES_BY = (
    "process_results",
    "doc_to_target",
    "doc_to_choice",
    "doc_to_text",
    "metric_list",
    "filter_list",
    "output_type",
)
_HOLDS_DATA = ("dataset", "task_docs", "sampler", "_instances", "_training_docs", "_fewshot_docs")


class NoShareError(InputError):
    """A harness task's metric is not a score from 0 to 1 for each question."""


@dataclass(frozen=True)
class HarnessGrader(Grader):
    """Grades by a task of lm-evaluation-harness."""

    tasks: Mapping[str, tuple[bytes, str, str]] = field(default_factory=dict, compare=False, repr=False)
    """By name: the task without its data, pickled for the grading process; its metric; and its filter."""

    @classmethod
    def of(cls, tasks: Mapping[str, Any], metric: str | None) -> "HarnessGrader":
        chosen = {name: _metric_of(task, metric) for name, task in tasks.items()}
        rules = {name: [task.dump_config().get(key) for key in _GRADES_BY] for name, task in tasks.items()}
        key = key_of("harness", version("lm-eval"), chosen, json.dumps(rules, default=_source, sort_keys=True))
        name = f"{HARNESS}{next(iter(chosen.values()))[0]}"
        return cls(name, key, tasks={name: (_pickled(task), *chosen[name]) for name, task in tasks.items()})

    def for_question(self, gold: dict[str, Any]) -> Grader:
        return replace(self, tasks={gold["task"]: self.tasks[gold["task"]]})

    def prepare(self) -> None:
        for pickled, _, _ in self.tasks.values():
            _unpickled(pickled)

    def grade(self, response: str, gold: dict[str, Any]) -> Verdict:
        """The response is the reply, or JSON of each continuation's log-probability and whether it is greedy."""
        from lm_eval.api.instance import Instance

        pickled, metric, filter_name = self.tasks[gold["task"]]
        task = _unpickled(pickled)
        doc = gold["doc"]
        generates = task.OUTPUT_TYPE == "generate_until"
        results = [response] if generates else [tuple(pair) for pair in json.loads(response)]
        instances = [Instance(task.OUTPUT_TYPE, doc, (), place, resps=[x]) for place, x in enumerate(results)]
        next(ensemble for ensemble in task._filters if ensemble.name == filter_name).apply(instances)
        metrics = task.process_results(doc, [instance.filtered_resps[filter_name] for instance in instances])
        extras = {} if generates else {"probability": _probability([pair[0] for pair in results], gold)}
        if not -1e-6 <= (score := float(np.mean(metrics[metric]))) <= 1 + 1e-6:
            raise NoShareError(
                f"the harness task {gold['task']} gives {metric} = {score:g}; choose a `metric` from 0 to 1"
            )
        return Verdict(score, bool(response.strip()), extras)

    def require_share(self, gold: dict[str, Any]) -> None:
        """Refuse a metric of another scale, such as BLEU's, if a question's own texts as the reply show one."""
        task = _unpickled(self.tasks[gold["task"]][0])
        if task.OUTPUT_TYPE == "generate_until":
            for reply in (str(task.doc_to_target(gold["doc"])), json.dumps(gold["doc"])[:1000]):
                try:
                    self.grade(reply, gold)
                except NoShareError:
                    raise
                except Exception:  # a reply that the task cannot read says nothing of the scale
                    continue


def _probability(logprobs: list[Any], gold: dict[str, Any]) -> float:
    """Of the right options among all, or of the one continuation."""
    if "right" not in gold:
        return float(np.exp(logprobs[0]))
    options = np.array(logprobs[: gold["options"]])
    return float(np.exp(options - np.logaddexp.reduce(options))[gold["right"]].sum())


def _metric_of(task: Any, given: str | None) -> tuple[str, str]:
    """`given` is a metric, with a filter after a comma as in the harness's tables. It must be a mean, to be paired."""
    means = [name for name, aggregate in task.aggregation().items() if getattr(aggregate, "__name__", "") == "mean"]
    usable = [name for name in means if task.higher_is_better()[name]]
    filters = [ensemble.name for ensemble in task._filters]
    metric, _, filter_name = (given or next(iter(usable), "")).partition(",")
    if metric not in usable or filter_name not in ("", *filters):
        choices = ", ".join(f"{name},{way}" if len(filters) > 1 else name for name in usable for way in filters)
        raise InputError(
            f"the harness task {task.task_name}: `metric` must be a mean over questions in which higher is better; "
            f"it has {choices or 'none'}"
        )
    return metric, filter_name or filters[0]


def _source(function: Any) -> str:
    return inspect.getsource(function) if inspect.isfunction(function) else type(function).__name__


def _pickled(task: Any) -> bytes:
    """A task's YAML can name modules that the harness loads by path, so those travel by value."""
    import cloudpickle

    bare = copy.copy(task)
    vars(bare).update(dict.fromkeys(_HOLDS_DATA))
    by_path = [
        module
        for name, module in list(sys.modules.items())
        if "__mtime__" in getattr(module, "__dict__", ()) and name == module.__name__
    ]
    for module in by_path:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(bare)
    finally:
        for module in by_path:
            cloudpickle.unregister_pickle_by_value(module)


@cache
def _unpickled(pickled: bytes) -> Any:
    return pickle.loads(pickled)
