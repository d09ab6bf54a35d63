"""Checking plain data against a settings class, with errors that name the field and the nearest choice."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from arena_ray.errors import InputError, unknown

T = TypeVar("T", bound=BaseModel)


def validate(kind: type[T], values: Mapping[str, Any], where: str = "", also: Iterable[str] = ()) -> T:
    """`also` lists keys that the caller has taken out, to suggest for a misspelt one."""
    try:
        # As JSON, strictness refuses `true` for a number and still takes a list for a tuple.
        return kind.model_validate_json(json.dumps(values, default=str), strict=True)
    except TypeError as failure:  # a key that is a date or a list
        raise InputError(f"{where or 'the sweep'}: {failure}") from failure
    except ValidationError as failure:
        errors = failure.errors()
        error = next((error for error in errors if error["type"] == "extra_forbidden"), errors[0])
    path = [part for part in error["loc"] if not re.search(r"\[|^(constrained-|bool$|int$)", str(part))]
    field = where + "".join(f"[{x}]" if isinstance(x, int) else f".{x}" for x in path)
    field = field.lstrip(".")
    if error["type"] == "extra_forbidden":
        choices = list(_class_at(kind, path[:-1]).model_fields)
        if len(path) == 1:
            choices += also
        raise unknown(f"{field}: the key", path[-1], choices)
    if error["type"] == "literal_error":
        raise unknown(f"{field}: the value", error["input"], _choices(error["ctx"]["expected"]))
    if error["type"] == "missing":
        raise InputError(f"{field} is missing")
    given = (
        "" if isinstance(error["input"], dict) and error["type"] == "value_error" else f" (got {error['input']!r:.60})"
    )
    raise InputError(f"{field}: {error['msg'].removeprefix('Value error, ')}{given}")


def _choices(expected: str) -> list[str]:
    return [word for word in re.findall(r"\w+", expected) if word != "or"]


def _classes_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for inner in get_args(annotation):
        yield from _classes_in(inner)


def _class_at(kind: type[BaseModel], path: Iterable[object]) -> type[BaseModel]:
    for part in path:
        if field := kind.model_fields.get(str(part)):
            kind = next(_classes_in(field.annotation), kind)
    return kind
