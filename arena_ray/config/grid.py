"""From a sweep's axes to the cells of its grid, and to its variants."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, get_args, get_origin

from pydantic import BaseModel

from arena_ray.config.cell import Cell, anchor_params
from arena_ray.config.loading import merge, spelt_out, spelt_task
from arena_ray.config.schema import Subject, Sweep
from arena_ray.config.validation import validate
from arena_ray.errors import InputError, unknown
from arena_ray.methods import Method, method_class
from arena_ray.settings import Settings
from arena_ray.tasks.task import VALIDATION_ROWS
from arena_ray.training.settings import ALGORITHMS, PILOT_SCHEDULE, Anchor, Repair, Train
from arena_ray.updates.variants import VARIANTS, Variant

MAX_POINTS = 50_000
_SHARED_WITH_REPAIRS = ("dtype", "micro_batch_tokens", "gradient_checkpointing", "compile", "checkpoint_every")
_TASKS = ("data", "prompts")  # a mapping here describes a task, and is no range
WHOLE_NUMBERS = range(-(2**63), 2**63)  # what a table can hold


class Range(Settings):
    """What a search draws from, in place of a value."""

    low: int | float
    high: int | float
    log: bool = False

    @property
    def is_of_whole_numbers(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)


class _OwnVariants(Settings):
    """The variants that one entry of `methods` lists for itself."""

    variants: tuple[dict[str, Any], ...]


Choose = Callable[[str, list[Any] | Range], list[Any]]
"""Gives the values that a named axis takes: all of them in a grid, one in a search."""


def _holds_many(annotation: Any) -> bool:
    return (get_origin(annotation) or annotation) in (tuple, list, dict) or any(map(_holds_many, get_args(annotation)))


def _axes(kind: type[BaseModel], values: Mapping[str, Any], where: str) -> dict[str, list[Any] | Range]:
    axes: dict[str, list[Any] | Range] = {}
    for key, value in values.items():
        if (
            key in kind.model_fields
            and isinstance(value, list | dict)
            and not _holds_many(kind.model_fields[key].annotation)
            and (isinstance(value, list) or key not in (*_TASKS, "environment"))
        ):
            if value == []:
                raise InputError(f"{_joined(where, key)}: an empty list leaves nothing to run")
            axes[key] = value if isinstance(value, list) else validate(Range, value, _joined(where, key))
    return axes


def _joined(where: str, key: str) -> str:
    return f"{where}.{key}".lstrip(".")


def every_value(name: str, axis: list[Any] | Range) -> list[Any]:
    if isinstance(axis, Range):
        raise InputError(f"{name}: a range needs `search: optuna`; a grid takes a list")
    return axis


def _expand(kind: type[Any], values: Mapping[str, Any], where: str, choose: Choose = every_value) -> list[Any]:
    axes = {key: choose(_joined(where, key), axis) for key, axis in _axes(kind, values, where).items()}
    steps = values.get("eval_steps")
    require_small(math.prod(map(len, axes.values())) * (len(steps) if isinstance(steps, list) and steps else 1))
    extra = ("name", "train", "variants", *ALGORITHMS) if issubclass(kind, Method) else ()
    cells = [{**values, **dict(zip(axes, chosen, strict=True))} for chosen in product(*axes.values())]
    cells = [{key: spelt_task(x) if key in _TASKS else x for key, x in cell.items()} for cell in cells]
    if not issubclass(kind, Variant):
        for cell in cells:
            for key, value in cell.items():
                if isinstance(value, int) and value not in WHOLE_NUMBERS:
                    raise InputError(
                        f"{_joined(where, key)}: a whole number must lie within 64 bits (got {value!r:.60})"
                    )
    return [validate(kind, cell, where, extra) for cell in cells]


def _anchors(given: Any, where: str, choose: Choose) -> list[Anchor | None]:
    """A kind or a mapping, or a list of those. The values of a mapping can be axes too."""
    if given == []:
        raise InputError(f"{where}: an empty list leaves nothing to run")
    anchors: list[Anchor | None] = []
    for entry in choose(where, given) if isinstance(given, list) else [given]:
        values = entry if isinstance(entry, dict) else {"kind": entry or "none"}
        place = f"{where}[{given.index(entry)}]" if isinstance(given, list) else where
        kinds = values.get("kind", "kl")
        for kind in choose(f"{place}.kind", kinds) if isinstance(kinds, list) else [kinds]:
            anchors += [None] if kind == "none" else _expand(Anchor, values | {"kind": kind}, place, choose)
    return anchors


def _trains(kind: type[Train], values: Mapping[str, Any], where: str, choose: Choose = every_value) -> list[Any]:
    runs = _expand(kind, {key: value for key, value in values.items() if key != "anchor"}, where, choose)
    if "anchor" not in values:
        return runs
    anchors = _anchors(values["anchor"], f"{where}.anchor", choose)
    require_small(len(runs) * len(anchors))
    return [run.model_copy(update={"anchor": anchor}) for run in runs for anchor in anchors]


def repairs(sweep: Sweep) -> list[tuple[Repair, dict[str, Any]]]:
    """Each with the settings that tell it from the others. They run in the dtype and the passes of the sweep's SFT."""
    if sweep.repair is False:
        return []
    given = {} if sweep.repair is True else sweep.repair
    shared = {key: sweep.sft[key] for key in _SHARED_WITH_REPAIRS if not isinstance(sweep.sft.get(key, []), list)}
    default = {"anchor": Repair.model_fields["anchor"].default.model_dump(exclude_defaults=True)}
    values = merge({"sft": shared | default}, {"sft": given})["sft"]
    expanded = _trains(Repair, values, "repair")
    varying = list(_axes(Repair, {**given, "anchor": None}, "repair"))
    if any(repair.anchor is None or not repair.anchor.weight for repair in expanded):
        raise InputError("repair.anchor: its weight must be above 0, or the repair would change nothing")
    for key in {"eval_steps", "max_length", "quantize"} & set(given):
        raise InputError(f"repair.{key}: a repair does not take this setting")
    anchors = [anchor_params(repair.anchor) for repair in expanded]
    differing = [key for key in anchors[0] if any(other.get(key) != anchors[0][key] for other in anchors)]
    return [
        (repair, {key: getattr(repair, key) for key in varying} | {key: anchor.get(key) for key in differing})
        for repair, anchor in zip(expanded, anchors, strict=True)
    ]


def require_small(points: int) -> None:
    if points > MAX_POINTS:
        raise InputError(
            f"the grid has at least {points:,} points, and the limit is {MAX_POINTS:,}: split it, or set `search: "
            "optuna`"
        )


def _named(entry: Mapping[str, Any], where: str) -> tuple[str, dict[str, Any]]:
    values = dict(entry)
    if not isinstance(name := values.pop("name", None), str):
        raise InputError(f"{where}.name must be one name")
    return name, values


def variants(sweep: Sweep) -> list[Variant]:
    return _variants(sweep.variants)


def _variants(entries: Sequence[Mapping[str, Any]]) -> list[Variant]:
    expanded = []
    for number, entry in enumerate(entries):
        name, values = _named(entry, f"variants[{number}]")
        if (name, values.get("alpha")) == ("interpolate", "auto"):
            values["alpha"] = 1.0  # the sweep adds others as it needs them
        expanded += _expand(_variant_class(name), values, f"variants[{number}]")
    return expanded


def _variant_class(name: str) -> type[Variant]:
    if name not in VARIANTS:
        raise unknown("variant", name, VARIANTS)
    return VARIANTS[name]


def one_variant(name: str, options: Mapping[str, Any]) -> Variant:
    return validate(_variant_class(name), options, name)


def subjects(sweep: Sweep, choose: Choose = every_value) -> list[Subject]:
    return _expand(Subject, {key: getattr(sweep, key) for key in Subject.model_fields}, "", choose)


def cells(sweep: Sweep, choose: Choose = every_value) -> list[Cell]:
    expanded: list[Cell] = []
    chosen = subjects(sweep, choose)
    per_trial = len(variants(sweep))
    points = len(sweep.checkpoints) * len({subject.domain for subject in chosen}) * per_trial
    require_small(points)
    if sweep.methods:
        for number in choose("methods", list(range(len(sweep.methods)))):
            for algorithm in dict.fromkeys(subject.algorithm for subject in chosen):
                for cell in _of_method(sweep, number, [x for x in chosen if x.algorithm == algorithm], choose):
                    points += cell.points(len(cell.variants) or per_trial)
                    require_small(points)
                    expanded.append(cell)
    return expanded


def outermost_cells(sweep: Sweep) -> list[Cell]:
    """Returns a grid's cells, or for a search the corners of its space."""
    return cells(sweep, extremes if sweep.searches else every_value)


def _of_method(sweep: Sweep, number: int, group: list[Subject], choose: Choose) -> Iterator[Cell]:
    where, algorithm = f"methods[{number}]", group[0].algorithm
    name, values = _named(sweep.methods[number], where)
    own = {key: values.pop(key) for key in ("train", *ALGORITHMS) if key in values}
    listed = validate(_OwnVariants, spelt_out({"variants": values.pop("variants", [])}), where).variants
    own_variants = tuple(_variants(listed))
    sections = merge({"sft": sweep.sft, "grpo": sweep.grpo}, own)
    overrides = merge({}, own)[algorithm]
    try:
        kind = method_class(name)
    except InputError as error:
        raise InputError(f"{where}: {error}") from error

    def trains(algorithm: str) -> list[Train]:
        label = f"{where}.train" if own else "train"
        section = {key: value for key, value in sections[algorithm].items() if (key, value) != ("lr", None)}
        values = {"lr": kind.rates[algorithm]} | _of_protocol(sweep, algorithm) | section
        prefix = f"{algorithm} " if sweep.searches else ""
        runs = _trains(ALGORITHMS[algorithm], values, label, lambda name, axis: choose(prefix + name, axis))
        return [_with_defaults_for_pilots(run, sweep.halving) for run in runs]

    common = getattr(sweep, algorithm)
    overridden = [key for key, value in overrides.items() if value is not None or (key != "steps" and common.get(key))]
    unshown = (*Train.MECHANICS, "anchor")  # an anchor is named wherever there is one
    section = {key: value for key, value in sections[algorithm].items() if key != "anchor"}
    varying = [*_axes(ALGORITHMS[algorithm], section, "train"), *overridden]
    if section.get("quantize", "none") != "none":
        varying.append("quantize")
    shown = tuple(key for key in dict.fromkeys(varying) if key not in unshown)
    methods = _expand(kind, values, where, choose)
    settings = trains(algorithm)
    require_small(len(group) * len(methods) * len(settings))
    for train in settings:
        start = getattr(train, "start", None)
        starts: list[Any] = trains("sft") if start == "sft" or (start == "auto" and not sweep.searches) else [None]
        if start == "auto" and len(starts) > 1:
            starts = [None]
        of_start = [f"sft_{key}" for key in merge({}, own)["sft"] if starts[0] and key not in unshown]
        if len(starts) > 1:
            raise InputError(
                "grpo.start: sft needs one SFT run for each method, but the sft settings list several values"
            )
        yield from (
            Cell(x, name, method, train, (*shown, *of_start), starts[0], own_variants)
            for x, method in product(group, methods)
        )


def _of_protocol(sweep: Sweep, algorithm: str) -> dict[str, Any]:
    """The paper's release averages its SFT loss in pairs of rows, and does not correct for a 16-bit engine."""
    if sweep.protocol != "release":
        return {}
    if algorithm == "sft":
        return {"loss": "pairs"}
    return {} if sweep.engine_dtype == "float32" or sweep.grpo.get("lag") else {"importance_correction": False}


def _with_defaults_for_pilots(train: Train, halving: bool) -> Train:
    automatic = [key for key in ("lr", "steps") if getattr(train, key) == "auto"]
    defaults: dict[str, Any] = {}
    if halving or automatic:
        defaults["validation_rows"] = VALIDATION_ROWS
    if halving or "steps" in automatic:
        defaults |= PILOT_SCHEDULE
    return train.model_copy(update={key: x for key, x in defaults.items() if key not in train.model_fields_set})


def extremes(name: str, axis: list[Any] | Range) -> list[Any]:
    """Every choice and both ends of every range with a whole number between, to check a search beforehand."""
    if not isinstance(axis, Range):
        return axis
    if axis.low >= axis.high or (axis.log and axis.low <= 0):
        raise InputError(f"{name}: low must be below high, and above 0 on a log scale")
    return [axis.low, axis.low + 1, axis.high] if axis.is_of_whole_numbers else [axis.low, axis.high]
