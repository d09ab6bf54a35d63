"""Tables from dataclasses. A column is declared once, as a field `name: Annotated[type, "its meaning"]`.

A field that is itself such a dataclass stands for all of its columns, named `field_column`, or by the pattern that it
is annotated with. Within it, the field `value` takes the outer name alone. A third annotation, such as "int32",
names the stored type. A field with no meaning is no column.
"""

from collections.abc import Iterable
from dataclasses import dataclass, is_dataclass
from operator import attrgetter
from types import UnionType
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

import numpy as np
import pyarrow as pa

T = TypeVar("T")

_TYPES = {str: pa.string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64()}
_TYPES |= {np.ndarray: pa.list_(pa.float32())}


@dataclass(frozen=True)
class Column:
    """One column of a stored table, with where its value is found in a row."""

    name: str
    type: pa.DataType
    meaning: str
    path: str
    """Of its attribute in a row, such as `target.delta.lo`."""

    def of(self, row: object) -> Any:
        """NaN, which stands for a number that is not known, comes as None."""
        value = attrgetter(self.path)(row)
        return None if isinstance(value, float) and np.isnan(value) else value


def columns_of(kind: type) -> tuple[Column, ...]:
    columns: list[Column] = []
    for name, hint in get_type_hints(kind, include_extras=True).items():
        inner, note, *stored_as = get_args(hint) if get_origin(hint) is Annotated else (hint, None)
        if is_dataclass(inner) and isinstance(inner, type):
            for column in columns_of(inner):
                full = (note or f"{name}_{{}}").format(column.name).removesuffix("_value")
                columns.append(Column(full, column.type, column.meaning, f"{name}.{column.path}"))
        elif note:
            inner = get_args(inner)[0] if isinstance(inner, UnionType) else inner
            columns.append(Column(name, pa.type_for_alias(stored_as[0]) if stored_as else _TYPES[inner], note, name))
    return tuple(columns)


def to_table(kind: type[T], rows: Iterable[T]) -> pa.Table:
    rows = list(rows)
    return pa.table({x.name: pa.array([x.of(row) for row in rows], x.type) for x in columns_of(kind)})


def from_table(kind: type[T], table: pa.Table) -> list[T]:
    """For a dataclass that holds no other."""
    cells = [[_cell(scalar) for scalar in table[column.name]] for column in columns_of(kind)]
    return [kind(*row) for row in zip(*cells, strict=True)]


def _cell(scalar: pa.Scalar) -> Any:
    return scalar.values.to_numpy() if isinstance(scalar, pa.ListScalar) and scalar.is_valid else scalar.as_py()
