"""From a sweep's axes to its trials and variants."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, get_args, get_origin

from pydantic import BaseModel

from arena_ray.config.loading import merge, spelt_out, spelt_task
from arena_ray.config.schema import Subject, Sweep
from arena_ray.config.validation import validate
from arena_ray.errors import InputError, unknown
from arena_ray.methods import Method, method_class
from arena_ray.settings import Settings
from arena_ray.tasks.task import VALIDATION_ROWS
from arena_ray.training.settings import ALGORITHMS, Anchor, Grpo, Repair, Train
from arena_ray.updates.variants import VARIANTS, Variant

MAX_POINTS = 50_000
_SHARED_WITH_REPAIRS = ("dtype", "micro_batch_tokens", "gradient_checkpointing", "checkpoint_every")
_TASKS = ("data", "prompts")  # a mapping here describes a task, and is no range
PILOT_SCHEDULE = {"schedule": "wsd", "warmup": 4}
"""Under it a run's first steps do not depend on its length, so a longer pilot goes on from a shorter one."""
WHOLE_NUMBERS = range(-(2**63), 2**63)  # what a table can hold


class Range(Settings):
    """What a search draws from, in place of a value."""

    low: int | float
    high: int | float
    log: bool = False


class _OwnVariants(Settings):
    variants: tuple[dict[str, Any], ...]


Choose = Callable[[str, list[Any] | Range], list[Any]]
"""Gives the values that a named axis takes: all of them in a grid, one in a search."""


@dataclass(frozen=True)
class Candidate:
    """One training run, as the sweep file describes it."""

    subject: Subject
    method_name: str
    method: Method
    train: Train
    shown: tuple[str, ...]
    """The training settings that tell it from its neighbours."""
    sft_start: Train | None = None
    variants: tuple[Variant, ...] = ()
    """Its method's own, in place of the sweep's."""

    def method_for(self, settings: Train) -> Method:
        """As it runs under the candidate's own settings, or under those of its SFT start."""
        return self.method if settings.objective.has_dropout else self.method.for_rl()

    def points(self, variants: int) -> int:
        return variants + len(set(self.train.eval_steps))

    @property
    def params(self) -> dict[str, Any]:
        own = {key: value for key, value in self.method_for(self.train).content().items() if value is not None}
        runs = {"": self.train, "sft_": self.sft_start}
        settings = {prefix + key: value for prefix, train in runs.items() for key, value in train or ()}
        return own | {key: settings[key] for key in ("lr", *self.shown)} | anchor_params(self.anchor)

    @property
    def anchor(self) -> Anchor | None:
        return (self.sft_start or self.train).objective.anchor

    @property
    def start_path(self) -> str | None:
        """Of the checkpoint from elsewhere that it goes on from."""
        return None if self.sft_start else getattr(self.train, "start", None)

    @property
    def before(self) -> "Candidate | None":
        """The SFT run of this sweep that it goes on from."""
        return replace(self, train=self.sft_start, sft_start=None) if self.sft_start else None

    @property
    def is_automatic(self) -> bool:
        train = self.sft_start or self.train
        return "auto" in (train.lr, train.steps)

    def with_settings(self, changes: Mapping[str, Any]) -> "Candidate":
        """Of its first run. Those that were `auto` join its label."""
        train, prefix = (self.sft_start, "sft_") if self.sft_start else (self.train, "")
        shown = dict.fromkeys([*self.shown, *(prefix + key for key in changes if getattr(train, key) == "auto")])
        changed, labelled = train.model_copy(update=changes), replace(self, shown=tuple(shown))
        return replace(labelled, sft_start=changed) if self.sft_start else replace(labelled, train=changed)

    def unanchored(self) -> "Candidate":
        return self.with_settings({"anchor": None})

    @property
    def label(self) -> str:
        given = [key for key in self.method.content() if key in self.method.model_fields_set]
        return describe(
            self.method_name, {key: self.params.get(key) for key in (*given, *self.shown)} | anchor_params(self.anchor)
        )


def anchor_params(anchor: Anchor | None) -> dict[str, Any]:
    """Its kind, and whatever else the sweep says of it."""
    if anchor is None:
        return {}
    given = {
        "weight": anchor.weight,
        "rows": anchor.rows,
        "data": anchor.data and (anchor.data.name or anchor.data.path),
    }
    return {"anchor": anchor.kind} | {f"anchor_{key}": x for key, x in given.items() if key in anchor.model_fields_set}


def describe(name: str, params: Mapping[str, Any]) -> str:
    words = [f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}" for key, value in params.items()]
    return " ".join([name, *words])


def _holds_many(annotation: Any) -> bool:
    return (get_origin(annotation) or annotation) in (tuple, list, dict) or any(map(_holds_many, get_args(annotation)))


def _axes(kind: type[BaseModel], values: Mapping[str, Any], where: str) -> dict[str, list[Any] | Range]:
    axes: dict[str, list[Any] | Range] = {}
    for key, value in values.items():
        if (
            key in kind.model_fields
            and isinstance(value, list | dict)
            and not _holds_many(kind.model_fields[key].annotation)
            and (isinstance(value, list) or key not in _TASKS)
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
    for cell in cells if not issubclass(kind, Variant) else ():
        for key, value in cell.items():
            if isinstance(value, int) and value not in WHOLE_NUMBERS:
                raise InputError(f"{_joined(where, key)}: a whole number must lie within 64 bits (got {value!r:.60})")
    return [validate(kind, cell, where, extra) for cell in cells]


def _anchors(given: Any, where: str, choose: Choose) -> list[Anchor | None]:
    """A kind or a mapping, or a list of those. The values of a mapping can be axes too."""
    if given == []:
        raise InputError(f"{where}: an empty list leaves nothing to run")
    found: list[Anchor | None] = []
    for entry in choose(where, given) if isinstance(given, list) else [given]:
        values = entry if isinstance(entry, dict) else {"kind": entry or "none"}
        place = f"{where}[{given.index(entry)}]" if isinstance(given, list) else where
        kinds = values.get("kind", "kl")
        for kind in choose(f"{place}.kind", kinds) if isinstance(kinds, list) else [kinds]:
            found += [None] if kind == "none" else _expand(Anchor, values | {"kind": kind}, place, choose)
    return found


def _trains(kind: type[Train], values: Mapping[str, Any], where: str, choose: Choose = every_value) -> list[Any]:
    runs = _expand(kind, {key: value for key, value in values.items() if key != "anchor"}, where, choose)
    if "anchor" not in values:
        return runs
    if "anchor" not in kind.model_fields:
        raise InputError(f"{where}.anchor: only SFT takes an anchor; for GRPO, set `kl`")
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
    found, varying = _trains(Repair, values, "repair"), list(_axes(Repair, {**given, "anchor": None}, "repair"))
    if any(repair.anchor is None or not repair.anchor.weight for repair in found):
        raise InputError("repair.anchor: its weight must be above 0, or the repair would change nothing")
    for key in {"eval_steps", "max_length", "quantize"} & set(given):
        raise InputError(f"repair.{key}: a repair does not take this setting")
    anchors = [anchor_params(repair.anchor) for repair in found]
    differing = [key for key in anchors[0] if any(other.get(key) != anchors[0][key] for other in anchors)]
    return [
        (repair, {key: getattr(repair, key) for key in varying} | {key: anchor.get(key) for key in differing})
        for repair, anchor in zip(found, anchors, strict=True)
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
    found = []
    for number, entry in enumerate(entries):
        name, values = _named(entry, f"variants[{number}]")
        if (name, values.get("alpha")) == ("interpolate", "auto"):
            values["alpha"] = 1.0  # and the policy adds others
        found += _expand(_variant_class(name), values, f"variants[{number}]")
    return found


def _variant_class(name: str) -> type[Variant]:
    if name not in VARIANTS:
        raise unknown("variant", name, VARIANTS)
    return VARIANTS[name]


def one_variant(name: str, options: Mapping[str, Any]) -> Variant:
    return validate(_variant_class(name), options, name)


def subjects(sweep: Sweep, choose: Choose = every_value) -> list[Subject]:
    return _expand(Subject, {key: getattr(sweep, key) for key in Subject.model_fields}, "", choose)


def candidates(sweep: Sweep, choose: Choose = every_value) -> list[Candidate]:
    found: list[Candidate] = []
    chosen, per_trial = subjects(sweep, choose), len(variants(sweep))
    points = len(sweep.checkpoints) * len({subject.domain for subject in chosen}) * per_trial
    require_small(points)
    for number in choose("methods", list(range(len(sweep.methods)))) if sweep.methods else ():
        for algorithm in dict.fromkeys(subject.algorithm for subject in chosen):
            for candidate in _of_method(sweep, number, [x for x in chosen if x.algorithm == algorithm], choose):
                require_small(points := points + candidate.points(len(candidate.variants) or per_trial))
                found.append(candidate)
    return found


def _of_method(sweep: Sweep, number: int, group: list[Subject], choose: Choose) -> Iterator[Candidate]:
    where, algorithm = f"methods[{number}]", group[0].algorithm
    name, values = _named(sweep.methods[number], where)
    own = {key: values.pop(key) for key in ("train", *ALGORITHMS) if key in values}
    listed = validate(_OwnVariants, spelt_out({"variants": values.pop("variants", [])}), where).variants
    own_variants = tuple(_variants(listed))
    sections, overrides = merge({"sft": sweep.sft, "grpo": sweep.grpo}, own), merge({}, own)[algorithm]
    try:
        kind = method_class(name)
    except InputError as error:
        raise InputError(f"{where}: {error}") from error

    def trains(algorithm: str) -> list[Train]:
        label = f"{where}.train" if own else "train"
        section = {key: value for key, value in sections[algorithm].items() if (key, value) != ("lr", None)}
        of_protocol = {"loss": "pairs"} if (sweep.protocol, algorithm) == ("release", "sft") else {}
        values = {"lr": kind.rates[algorithm]} | of_protocol | section
        prefix = f"{algorithm} " * sweep.searches
        runs = _trains(ALGORITHMS[algorithm], values, label, lambda name, axis: choose(prefix + name, axis))
        return [_with_defaults_for_auto(run, kind) for run in runs]

    common = getattr(sweep, algorithm)
    overridden = [key for key, value in overrides.items() if value is not None or (key != "steps" and common.get(key))]
    unshown = (*Train.MECHANICS, "anchor")  # an anchor is named wherever there is one
    section = {key: value for key, value in sections[algorithm].items() if key != "anchor"}
    varying = [*_axes(ALGORITHMS[algorithm], section, "train"), *overridden]
    varying += ["quantize"] * (section.get("quantize", "none") != "none")
    shown = tuple(key for key in dict.fromkeys(varying) if key not in unshown)
    methods, settings = _expand(kind, values, where, choose), trains(algorithm)
    require_small(len(group) * len(methods) * len(settings))
    for train in settings:
        starts: list[Any] = trains("sft") if isinstance(train, Grpo) and train.start == "sft" else [None]
        of_start = [f"sft_{key}" for key in merge({}, own)["sft"] if starts[0] and key not in unshown]
        if len(starts) > 1:
            raise InputError(
                "grpo.start: sft needs one SFT run for each method, but the sft settings list several values"
            )
        yield from (
            Candidate(x, name, method, train, (*shown, *of_start), starts[0], own_variants)
            for x, method in product(group, methods)
        )


def _with_defaults_for_auto(train: Train, kind: type[Method]) -> Train:
    """GRPO has no held-out loss to go by, so there `auto` is the paper's value."""
    automatic = [key for key in ("lr", "steps") if getattr(train, key) == "auto"]
    if isinstance(train, Grpo):
        of_paper = {"lr": kind.rates["grpo"], "steps": Grpo.model_fields["steps"].default}
        return train.model_copy(update={key: of_paper[key] for key in automatic})
    defaults = ({"validation_rows": VALIDATION_ROWS} if automatic else {}) | (
        PILOT_SCHEDULE if "steps" in automatic else {}
    )
    return train.model_copy(update={key: x for key, x in defaults.items() if key not in train.model_fields_set})


def extremes(name: str, axis: list[Any] | Range) -> list[Any]:
    """Every choice and both ends of every range with a whole number between, to check a search beforehand."""
    if not isinstance(axis, Range):
        return axis
    if axis.low >= axis.high or (axis.log and axis.low <= 0):
        raise InputError(f"{name}: low must be below high, and above 0 on a log scale")
    whole = isinstance(axis.low, int) and isinstance(axis.high, int)
    return [axis.low, axis.low + 1, axis.high] if whole else [axis.low, axis.high]
