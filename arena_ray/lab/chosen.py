"""What an automatic sweep chose, as ordinary sweep files that have the same trials and points."""

import io
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, count
from typing import Any

from ruamel.yaml import YAML

from arena_ray import plugins
from arena_ray.config.cell import Cell
from arena_ray.planning.finder import Finder
from arena_ray.planning.inputs import Inputs
from arena_ray.store.files import Store
from arena_ray.tasks.graders.kinds import kind_of, reward_name, terms_of
from arena_ray.tasks.in_memory import SCRATCH_PREFIX
from arena_ray.updates.variants import Variant

_MAY_BE_NULL = ("limit", "start")
"""Leaving these out would bring back a default."""
_CHOSEN_ANEW = {
    "name",
    "methods",
    "sft",
    "grpo",
    "search",
    "trials",
    "budget",
    "halving",
    "domains",
    "demo",
    "unanchored_run",
    "stages",
}


def save_chosen(finder: Finder, inputs: Inputs, cells: Sequence[Cell], store: Store) -> list[str]:
    """Returns their addresses. Each model, domain and algorithm has its own settings, and so its own file."""
    sweep = inputs.config.sweep
    groups = defaultdict(list)
    names = []
    for cell in cells:
        groups[tuple(cell.subject.model_dump(exclude={"seed"}).items())].append(cell)
    for number, (subject, group) in enumerate(groups.items(), 1):
        stem = f"chosen-{number}" if len(groups) > 1 else "chosen"
        domain = finder.domain(group[0].subject.domain)
        methods = {x.label: {"name": x.method_name} | _given(x.method) | _runs(x) for x in group}
        document = {"name": f"{sweep.name[:90]}-{stem}", **dict(subject), "methods": list(methods.values())}
        document |= {key: x for key, x in _given(sweep).items() if key not in (*_CHOSEN_ANEW, *document)}
        document["data"] = _given(finder.task(domain.data).settings) if domain.data else None
        if sweep.teacher:
            del document["data"]["columns"]["response"]  # the teacher adds it
        if domain.data and kind_of(domain.data.grader or "label").is_a_reward:
            terms, weights = zip(*terms_of(str(domain.data.grader)), strict=True)
            document["data"]["grader"] = reward_name(_findable(list(terms), finder, store, "reward"), weights)
        document["target"] = [_target(finder, settings) for settings in domain.target] or None
        document["variants"] = _listed(inputs.variants)
        document["eval"] = _given(sweep.eval) | sweep.eval.model_dump(include={"race", "rivals", "probabilities"})
        document["analysis"] = _given(sweep.analysis) | {"spectra": sweep.analysis.spectra}
        yaml = YAML(pure=True)
        text = io.StringIO()
        yaml.default_flow_style = None
        yaml.dump(_findable(document, finder, store), text)
        heading = f"# What the sweep {sweep.name} chose, under the profile {inputs.config.profile}.\n"
        names.append(_write_beside(store, f"sweeps/{sweep.name}/{stem}", (heading + text.getvalue()).encode()))
    return names


def _write_beside(store: Store, stem: str, content: bytes) -> str:
    """Users are told to edit these files, so one that differs is left as it is."""
    names = chain([f"{stem}.yaml"], (f"{stem}-{number}.yaml" for number in count(2)))
    name = next(name for name in names if store.read(name) in (None, content))
    store.write(name, content)
    return store.address(name)


def _given(settings: Any) -> dict[str, Any]:
    return settings.model_dump(mode="json", exclude_unset=True)


def _runs(cell: Cell) -> dict[str, Any]:
    """The file names its data, so it must say where it departs from the defaults of such a sweep."""
    sections: dict[str, Any] = {train.algorithm: _given(train) for train in (cell.sft_start, cell.train) if train}
    for train in filter(None, (cell.sft_start, cell.train)):
        section = sections[train.algorithm]
        if not train.anchor:
            section["anchor"] = "none"
        if not train.steps:
            section["epochs"] = train.epochs or 1
    if cell.variants:
        sections["variants"] = _listed(cell.variants)
    return sections


def _listed(variants: Sequence[Variant]) -> list[dict[str, Any]]:
    return [{"name": variant.name} | _given(variant) for variant in variants]


def _target(finder: Finder, settings: Any) -> dict[str, Any]:
    return _given(settings if settings.harness else finder.task(settings).settings)


def _findable(value: Any, finder: Finder, store: Store, key: str = "") -> Any:
    """With paths that hold in any folder. Rows that a program gave are copied beside the file."""
    if key == "environment":
        return value | {"name": _findable(value["name"], finder, store, "reward")}
    if isinstance(value, dict):
        return {
            name: _findable(x, finder, store, name)
            for name, x in value.items()
            if x is not None or name in _MAY_BE_NULL
        }
    if isinstance(value, list):
        return [_findable(entry, finder, store, key) for entry in value]
    if key == "reward" and (file := plugins.file_of(value)):
        return f"{file}:{value.rpartition(':')[2]}"
    is_a_place = value and key in ("path", "model", "base", "tokenizer", "start")
    path = finder.config.locations.find(value) if is_a_place else None
    if path is None:
        return value
    if path.is_relative_to(tempfile.gettempdir()) and path.parent.name.startswith(SCRATCH_PREFIX):
        store.write(f"sweeps/{finder.sweep.name}/given-{path.name}", path.read_bytes())
        return f"given-{path.name}"
    return str(path.resolve())
