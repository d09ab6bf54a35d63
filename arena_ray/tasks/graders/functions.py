"""Calling a user's function, as it was written for us, for TRL or for verl. Its parameters' names say which."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from math import isfinite, isnan
from numbers import Real
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np

from arena_ray import plugins
from arena_ray.errors import InputError
from arena_ray.models.thinking import after_thinking
from arena_ray.tasks import names
from arena_ray.tasks.graders.response import Response
from arena_ray.tasks.row import Row, as_structure

Convention = Literal["ours", "trl", "verl", "environment"]
Turns = list[dict[str, Any]]

SIGNATURES = (
    "f(response, row), TRL's f(prompts, completions, **columns), or verl's "
    "compute_score(data_source, solution_str, ground_truth, extra_info)"
)
VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
TRL_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric", "environments")
GROUND_TRUTHS = ("reward_model.ground_truth", "ground_truth", *names.ANSWERS)
ASKED = "\0asked"
"""The entry of a gold that has the row's `turns` as they are asked, and its own `reply`. No column has this name."""
BUILT_IN = "\0built-in"
"""The entry of a gold that holds what the built-in graders of a sum need."""


class Value(NamedTuple):
    """What one function says of one reply."""

    score: float | None
    """None from a function of ours means that the reply has no answer. From TRL's, that the function does not apply."""
    fields: Mapping[str, float] = {}
    files: Mapping[str, str] = {}
    """The data files that the function has read, each with its digest."""


class Columns(dict[str, Any]):
    """A row as a plain dict, spelt as its file is. It also answers to any letter case, and to a dotted path."""

    def __missing__(self, column: str) -> Any:
        return Row(dict(self))[column]

    def __contains__(self, column: object) -> bool:
        return isinstance(column, str) and column in Row(dict(self))

    def get(self, column: str, default: Any = None) -> Any:
        return self[column] if column in self else default  # noqa: SIM401


@dataclass(frozen=True)
class Function:
    """A user's function, with what it must know of the file. It is called in a grading process."""

    reference: str
    convention: Convention
    sees_reasoning: bool
    spellings: Mapping[str, str] = field(default_factory=dict)
    is_a_file_of_chats: bool = False

    @classmethod
    def named(cls, reference: str, is_a_reward: bool) -> "Function":
        """A grader of ours sees the reply after any reasoning. Every other function sees all of it."""
        function = plugins.resolve(reference)
        if inspect.isclass(function) and is_a_reward:
            if not callable(getattr(function, "reset", None)):
                raise InputError(f"{reference} is a class with no `reset` method, so it is no environment")
            return cls(reference, "environment", sees_reasoning=True)
        if not callable(function) or inspect.isclass(function):
            raise InputError(f"'{reference}' is not a function")
        convention = _convention_of(reference, function)
        return cls(reference, convention, sees_reasoning=is_a_reward or convention != "ours")

    @property
    def reads_the_environment(self) -> bool:
        """Then it is called at an episode's end, in that episode's process."""
        return self.convention == "environment" or "environments" in _parameters(plugins.resolve(self.reference))

    @property
    def may_not_apply(self) -> bool:
        """Whether None from it leaves it out of the sum, as in TRL."""
        return self.convention in ("trl", "environment")

    def require_columns(self, row: Mapping[str, Any]) -> None:
        """Refuses a function in TRL's form that asks for a column which the file lacks."""
        if self.convention != "trl":
            return
        columns = self.columns(row)
        for name in _required(plugins.resolve(self.reference)):
            if name not in TRL_ARGUMENTS and name not in columns:
                raise InputError(f"{self.reference} takes `{name}`, and the rows have only {', '.join(columns)}")

    def prepare(self) -> None:
        plugins.watch_files()
        plugins.resolve(self.reference)

    def values(
        self, responses: Sequence[Response], rows: Sequence[Mapping[str, Any]], environments: Sequence[Any] = ()
    ) -> list[Value]:
        function = plugins.resolve(self.reference)
        columns = list(map(self.columns, rows))
        asked = [row.get(ASKED) or {"turns": [{"role": "user", "content": row.get("prompt", "")}]} for row in rows]
        if self.convention == "environment":
            returned = [getattr(environment, "get_reward", lambda: None)() for environment in environments]
        elif self.convention == "trl":
            returned = self._as_trl(function, [entry["turns"] for entry in asked], responses, columns, environments)
        elif self.convention == "verl":
            replies = [entry.get("reply") for entry in asked]
            returned = [self._as_verl(function, *row) for row in zip(responses, columns, replies, strict=True)]
        else:
            returned = [self._as_ours(function, *row) for row in zip(responses, columns, strict=True)]
        return [self._value(awaited(result))._replace(files=plugins.files_read()) for result in returned]

    def columns(self, row: Mapping[str, Any]) -> Columns:
        names = [name for name in row if name not in (ASKED, BUILT_IN)]
        return Columns({self.spellings.get(name, name): row[name] for name in names})

    def _as_ours(self, function: Callable[..., Any], response: Response, row: Columns) -> Any:
        return function(response if self.sees_reasoning else response.showing(after_thinking(response)), row)

    def _as_verl(self, function: Callable[..., Any], response: Response, row: Columns, reply: str | None) -> Any:
        """A file that is not in verl's layout gives its answer or its reply, and its whole row as `extra_info`."""
        truth = next((row[column] for column in GROUND_TRUTHS if column in row), reply or None)
        given = row.get("data_source", ""), str(response), truth, as_structure(row.get("extra_info", row))
        return function(**accepted(function, dict(zip(VERL_ARGUMENTS, given, strict=True))))

    def _as_trl(
        self,
        function: Callable[..., Any],
        prompts: Sequence[Turns],
        responses: Sequence[Response],
        rows: Sequence[Columns],
        environments: Sequence[Any],
    ) -> Any:
        """TRL gives texts for a file of texts, and turns for a file of chats. A function gets what it takes."""
        if not environments and self.reference not in _takes_chats:
            usual = self.is_a_file_of_chats or responses[0].played is not None
            _takes_chats[self.reference] = _form_that_works(function, usual, prompts[0], rows[0])
        as_chats = bool(environments) or _takes_chats[self.reference]
        returned = _call_as_trl(function, as_chats, prompts, responses, rows, environments)
        if not hasattr(returned, "__len__") or len(returned) != len(responses):
            raise TypeError(f"{self.reference} returned {returned!r:.80}, not a list with a reward for each completion")
        return returned.tolist() if hasattr(returned, "tolist") else returned

    def _value(self, result: Any) -> Value:
        if self.may_not_apply and (result is None or (isinstance(result, Real) and isnan(result))):
            return Value(None)
        if self.convention == "ours" and result is None:
            return Value(None)
        fields = dict(result) if isinstance(result, Mapping) and result else {"score": result}
        if self.convention == "verl":  # its dict may also hold text, such as the answer that was read
            fields = {"score": None} | {name: x for name, x in fields.items() if name == "score" or _is_a_number(x)}
        if not all(map(_is_a_number, fields.values())):
            raise TypeError(f"{self.reference} returned {result!r:.80}, not a number or a mapping of numbers")
        score = fields.pop("score") if "score" in fields else np.mean(list(fields.values()))
        return Value(float(score), {str(name): float(value) for name, value in fields.items()})


_takes_chats: dict[str, bool] = {}


def _is_a_number(value: Any) -> bool:
    return isinstance(value, Real | np.bool_) and isfinite(value)


def awaited(result: Any) -> Any:
    return asyncio.run(result) if inspect.iscoroutine(result) else result


@cache
def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def _required(function: Callable[..., Any]) -> list[str]:
    parameters = _parameters(function).values()
    return [x.name for x in parameters if x.default is x.empty and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]


def accepted(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    parameters = _parameters(function)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in arguments.items() if takes_any or name in parameters}


def _convention_of(reference: str, function: Callable[..., Any]) -> Convention:
    parameters = _parameters(function).keys()
    if parameters & {"completions", "completion_ids", "environments"}:
        return "trl"
    if "solution_str" in parameters and set(_required(function)) <= set(VERL_ARGUMENTS):
        return "verl"
    try:
        inspect.signature(function).bind("response", "row")
    except TypeError:
        raise InputError(f"{reference} takes ({', '.join(parameters)}), and must be one of {SIGNATURES}") from None
    return "ours"


def _call_as_trl(
    function: Callable[..., Any],
    as_chats: bool,
    prompts: Sequence[Turns],
    responses: Sequence[Response],
    rows: Sequence[Columns],
    environments: Sequence[Any] = (),
) -> Any:
    columns = [*rows[0], *(name for name in _parameters(function) if name in rows[0])]
    arguments: dict[str, Any] = {name: [row.get(name) for row in rows] for name in columns if name != "prompt"}
    arguments |= {
        "prompts": [turns if as_chats else turns[-1]["content"] for turns in prompts],
        "completions": [response.turns if as_chats else str(response) for response in responses],
        "completion_ids": [list(response.token_ids) for response in responses],
        "trainer_state": SimpleNamespace(global_step=responses[0].step, max_steps=responses[0].steps),
        "log_extra": lambda *_, **__: None,
        "log_metric": lambda *_, **__: None,
    }
    if environments:
        arguments["environments"] = list(environments)
    return awaited(function(**accepted(function, arguments)))


def _form_that_works(function: Callable[..., Any], usual: bool, prompt: Turns, row: Columns) -> bool:
    """Says whether to give it chats. Text where it expects turns, or the reverse, fails with one of these errors."""
    for as_chats in (usual, not usual):
        try:
            _call_as_trl(function, as_chats, [prompt], [Response.of("42")], [row])
        except (TypeError, AttributeError):
            continue
        except Exception:  # it took the form, and disliked the reply
            return as_chats
        return as_chats
    return usual
