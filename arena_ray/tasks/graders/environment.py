"""An environment in TRL's shape: a class with `reset(**row)`, public methods as tools, and `get_reward()`."""

import gc
import inspect
import random
import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from arena_ray import plugins
from arena_ray.errors import InputError, cause
from arena_ray.tasks.graders.functions import ASKED, Function, Turns, accepted, awaited
from arena_ray.tasks.graders.response import Response
from arena_ray.tasks.graders.tool_call import Call

MAX_TURNS = 8
TOOL_SECONDS = 20.0
OWN_SECONDS = 120.0
"""The limit on making the object and resetting it, and on giving the rewards."""
_NOT_TOOLS = ("reset", "get_reward")


@dataclass(frozen=True)
class Environment:
    """A user's class with its limits, and the rewards that are read from its object at an episode's end."""

    of_class: Function
    readers: tuple[tuple[str, Function], ...]
    """Each with its label."""
    max_turns: int = MAX_TURNS
    tool_seconds: float = TOOL_SECONDS

    @property
    def tools(self) -> list[dict[str, Any]]:
        return tools_of(self.of_class.reference)

    def session(self) -> "Session":
        return Session(self)


def _methods_of(kind: type) -> dict[str, Callable[..., Any]]:
    methods = inspect.getmembers(kind, inspect.isfunction)
    return {name: method for name, method in methods if not name.startswith("_") and name not in _NOT_TOOLS}


@cache
def tools_of(reference: str) -> list[dict[str, Any]]:
    """Returns the JSON schema of each tool, as a chat template takes it."""
    from transformers.utils.chat_template_utils import (
        DocstringParsingException,
        TypeHintParsingException,
        get_json_schema,
    )

    try:
        return [get_json_schema(method) for method in _methods_of(plugins.resolve(reference)).values()]
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise InputError(
            f"{reference}: {cause(error)}. Each public method is a tool, and needs type hints and a docstring with "
            "`Args:`; start any other method's name with `_`"
        ) from error


class ToolResult(NamedTuple):
    """What a call of a tool gives back to the model."""

    text: str
    has_failed: bool


class _TooSlowError(BaseException):
    """It is no `Exception`, so that a tool which catches those is still stopped."""


def _interrupt(*_: object) -> None:
    raise _TooSlowError


class Session:
    """The environment's side of one episode. It lives in the episode's own process."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        for _, reader in environment.readers:
            reader.prepare()
        plugins.files_read()  # what an import has read is digested once, and not in every fork
        self._kind = plugins.resolve(environment.of_class.reference)

    def reset(self, row: Mapping[str, Any], seed: int) -> str:
        """Returns the text to add to the prompt. The global generators are seeded, so that an episode repeats."""
        random.seed(seed)
        np.random.seed(seed % 2**32)
        self._row = row
        self._object = self._kind()
        columns = {"prompt": row[ASKED]["turns"]} | self._environment.of_class.columns(row)
        observation = awaited(self._object.reset(**accepted(self._object.reset, columns)))
        if not isinstance(observation, str | None):
            raise TypeError(f"reset returned {observation!r:.80}, not text or None")
        return observation or ""

    def call(self, calls: Sequence[Call]) -> list[ToolResult]:
        return [self._result(name, arguments) for name, arguments in calls]

    def _result(self, name: str, arguments: Mapping[str, Any]) -> ToolResult:
        """An error has the form that TRL gives it."""
        seconds = self._environment.tool_seconds
        signal.signal(signal.SIGALRM, _interrupt)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            if name not in _methods_of(self._kind):
                raise ValueError(f"Tool {name} not found.")
            return ToolResult(str(awaited(getattr(self._object, name)(**arguments))), has_failed=False)
        except _TooSlowError:
            return ToolResult(str({"error": f"Tool {name} took more than {seconds:g} s."}), has_failed=True)
        except Exception as error:
            return ToolResult(str({"error": str(error)}), has_failed=True)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def end(self, asked: Turns, response: Response) -> tuple[dict[str, Any], dict[str, str]]:
        """Returns each reader's score and fields by its label, and the files that were read. The object is dropped."""
        row = {**self._row, ASKED: self._row[ASKED] | {"turns": asked}}
        values = {}
        for label, reader in self._environment.readers:
            (value,) = reader.values([response], [row], [self._object])
            values[label] = value.score, dict(value.fields)
        files = plugins.files_read()
        del self._object
        gc.collect(1)
        return values, files
