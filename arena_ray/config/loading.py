"""The layers of a sweep. Later wins: the defaults, the profile, the file, its section for that profile, `--set`."""

import copy
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from importlib.resources import files
from itertools import chain
from pathlib import Path
from typing import Any

from arena_ray import plugins
from arena_ray.config.continuation import Continuation
from arena_ray.config.gpu_defaults import gpu_defaults, known_card
from arena_ray.config.parsing import MAX_CHARACTERS, parse
from arena_ray.config.schema import Resources, Sweep
from arena_ray.config.validation import validate
from arena_ray.errors import InputError, unknown
from arena_ray.hardware import H100, Card, Hardware, this_machine
from arena_ray.methods import method_class
from arena_ray.models.message import Message
from arena_ray.tasks import gym
from arena_ray.tasks.catalog import BENCHMARKS, SETS, TRAINING_SETS
from arena_ray.tasks.files import SUFFIXES, name_of, suffix_of
from arena_ray.tasks.graders import kind_of
from arena_ray.tasks.sources import Locations
from arena_ray.training.settings import ALGORITHMS, Grpo

SHIPPED = Path(str(files("sweeps")))

Layer = dict[str, Any]

ON_OWN_DATA: Layer = {
    "sft": {"lr": "auto", "steps": "auto", "anchor": "kl"},
    "grpo": {"lr": "auto", "steps": "auto", "anchor": "kl", "start": "auto"},
    "variants": [{"name": "interpolate", "alpha": "auto"}],
    "eval": {"race": True, "rivals": True, "probabilities": False},
    "analysis": {"spectra": False},
}
"""The defaults of every sweep that names its data. A sweep on a profile's own domains has the paper's."""
DEFAULT_METHOD = "lora"


@dataclass(frozen=True)
class Config:
    """A sweep's settings once its layers are merged, with where they came from."""

    sweep: Sweep
    profile: str
    locations: Locations
    hardware: Hardware
    usual_batch_size: int | None
    """The profile's, for SFT."""
    command: tuple[str, ...] = ()
    """The words after `arena-ray` that run it again. A sweep that was given as a mapping has none."""
    names_its_model: bool = True
    """Whether the user has chosen `model`, and not a profile."""
    reloaded: Callable[[int, Sequence[str]], "Config"] = field(kw_only=True, compare=False, repr=False)
    """Gives the same sweep at one of its `stages`, with further overrides."""
    continuation: Continuation | None = None
    """What `after` stands for, once that has been found."""
    replies: Mapping[tuple[Message, ...], str] | None = None
    """The teacher's, by their prompts, once it has written them."""
    keeps: tuple[str, ...] = ()
    """The keys of further things in the store that the sweep needs."""

    @property
    def card(self) -> Card | None:
        """The GPU that the sweep must fit. Where that is unknown, nothing is refused, and prices are an H100's."""
        return known_card(self.hardware, self.sweep.resources.gpu_memory)


def method_entries(names: Sequence[str]) -> list[Layer]:
    """Returns the `methods` that names on the command line stand for. On a CPU, dropout takes a fifth of a step."""
    entries: list[Layer] = []
    for name in names:
        has_dropout = "dropout" in method_class(name).model_fields
        entries.append({"name": name, "dropout": 0} if has_dropout else {"name": name})
    return entries


def load_config(
    sweep: str | Layer,
    profile: str | None = None,
    overrides: Sequence[str] = (),
    data_dir: Path | None = None,
    hardware: Hardware | None = None,
    stage: int = 0,
) -> Config:
    """`sweep` is a shipped name, a data file, a YAML file, or what such a file would hold.

    `hardware` is by default this machine's. Of a sweep that lists `stages`, it returns the one at `stage`.
    """
    if data_dir and not data_dir.is_dir():
        raise InputError(f"--data-dir {data_dir} is not a folder")
    hardware = hardware or this_machine()
    usual_profile = "gpu" if hardware.gpus else "cpu"
    profile = profile or os.environ.get("ARENA_PROFILE") or usual_profile
    profile_path = _locate(profile, SHIPPED / "profiles", "profile", Path.cwd())
    path, document = _document_of(sweep)
    document.setdefault("name", re.sub(r"[^\w.-]+", "_", path.stem).lstrip(".-")[:100] or "sweep")
    profiles = list(_lineage(profile_path, _read(profile_path), SHIPPED / "profiles"))
    sweeps = list(_lineage(path, document, SHIPPED))
    layers = list(_layers(sweeps, [file.stem for file, _ in profiles]))
    layers += _stage_layers(reduce(merge, layers, Layer()), stage)
    of_profile = _of_profile(profiles, layers, overrides, hardware)
    merged = _laid(of_profile, layers, overrides)
    given_sft = merged["sft"]
    demo = _mapping(merged.get("demo"), "demo")
    if not _names_its_data(merged):
        of_profile = merge(of_profile, {name: demo.get(name) for name in ALGORITHMS})
    elif merged.get("protocol") != "release":
        of_profile = merge(ON_OWN_DATA, of_profile)
    if _names_its_data(merged) and not merged.get("checkpoints"):
        of_profile = merge({"methods": method_entries([DEFAULT_METHOD])}, of_profile)
    merged = _laid(of_profile, layers, overrides)
    merged["demo"] = {key: value for key, value in demo.items() if key not in _mapping(merged.get("eval"), "eval")}
    folders = tuple(file.parent for file, _ in reversed(sweeps))
    for folder in (folder for folder in folders if folder != SHIPPED):
        plugins.search_also(folder)
    if isinstance(merged.get("data"), list):
        merged["data"] = {"path": merged["data"]}
    if _lacks_a_target(merged):
        merged["data"] = spelt_task(merged["data"]) | {"holdout": "auto"}
    holds_out = isinstance(merged.get("data"), dict) and merged["data"].get("holdout")
    if holds_out:
        merged["data"] = _with_the_reward_as_grader(merged)
    merged |= _in_the_environment(merged)
    merged.setdefault("domain", "custom" if merged.get("target") or holds_out else "math")
    checked = validate(Sweep, spelt_out(merged), also=("train", "extends", "profiles"))
    for override in overrides:
        _require_effect(override.partition("=")[0].strip(), checked)
    _require_sft(given_sft, checked)
    flags = [("--set", override) for override in overrides]
    if profile != usual_profile:
        flags.insert(0, ("--profile", profile))
    if data_dir:
        flags.append(("--data-dir", str(data_dir)))
    command = ("sweep", sweep, *chain(*flags)) if isinstance(sweep, str) else ()
    locations = Locations(folders, data_dir, checked.revisions)
    return Config(
        sweep=checked,
        profile=profile_path.stem,
        locations=locations,
        hardware=hardware,
        usual_batch_size=of_profile["sft"].get("batch_size"),
        command=command,
        names_its_model=any("model" in x for x in layers) or any(x.startswith("model=") for x in overrides),
        reloaded=lambda place, more: load_config(sweep, profile, [*overrides, *more], data_dir, hardware, place),
    )


def _stage_layers(merged: Layer, stage: int) -> list[Layer]:
    """Returns the layer of one of the sweep's stages, if it lists any."""
    stages = spelt_out(merged).get("stages") or []
    for number, entry in enumerate(stages, 1):
        if not _mapping(entry, f"stage {number}").get("data") or entry.keys() & {"name", "methods", "after", "stages"}:
            raise InputError(f"stage {number} needs `data`, and cannot have its own `name`, `methods` or `after`")
    return list(stages[stage : stage + 1])


def _of_profile(
    profiles: Sequence[tuple[Path, Layer]], layers: Sequence[Layer], overrides: Sequence[str], hardware: Hardware
) -> Layer:
    """Merges a profile with those that it extends. What follows from the cards counts as part of `gpu`."""
    merged = Layer()
    for path, layer in profiles:
        merged = merge(merged, layer)
        if path == SHIPPED / "profiles/gpu.yaml":
            whole = _laid(reduce(merge, (layer for _, layer in profiles), Layer()), layers, overrides)
            resources = validate(Resources, _mapping(whole["resources"], "resources"), "resources")
            card = known_card(hardware, resources.gpu_memory) or H100
            merged = merge(merged, gpu_defaults(card, hardware.gpus, _names_its_data(whole)))
    return merged


def _document_of(sweep: str | Layer) -> tuple[Path, Layer]:
    """With the file that it is, or would be."""
    if not isinstance(sweep, str):
        return Path("sweep").absolute(), copy.deepcopy(sweep)
    if sweep.startswith(gym.PREFIX):
        return Path(f"{sweep.removeprefix(gym.PREFIX)}.yaml").absolute(), {"data": {"path": sweep}}
    if not _is_data(Path(sweep).expanduser()):
        path = _locate(sweep, SHIPPED, "sweep", Path.cwd())
        return path, _read(path)
    return Path(f"{name_of(sweep)}.yaml").absolute(), {"data": {"path": sweep}}


def _is_data(path: Path) -> bool:
    """JSON is also YAML, so a small object with a sweep's keys is a sweep."""
    if path.suffix == ".json" and path.is_file() and path.stat().st_size <= MAX_CHARACTERS:
        with suppress(ValueError):
            document = json.loads(path.read_bytes())
            if not isinstance(document, dict):
                return True
            return {"data", "methods", "checkpoints", "extends", "stages"}.isdisjoint(document) or _holds_rows(document)
    return suffix_of(path) in SUFFIXES or (path.is_dir() and not (SHIPPED / f"{path}.yaml").exists())


def _holds_rows(document: Layer) -> bool:
    rows = document.get("data")
    return isinstance(rows, list) and any(isinstance(row, dict) for row in rows)


def _layers(sweeps: Sequence[tuple[Path, Layer]], profiles: Sequence[str]) -> Iterator[Layer]:
    """Each file, and after it its sections for the profiles in use."""
    known = {*(file.stem for file in (SHIPPED / "profiles").glob("*.yaml")), profiles[-1]}
    for file, layer in sweeps:
        sections = _mapping(layer.pop("profiles", None), f"{file}: profiles")
        for name in sections:
            if name not in known and not (file.parent / f"{name}.yaml").exists():
                raise unknown(f"{file}: profile", name, known)
        yield layer
        yield from (_mapping(sections.get(name), f"{file}: profiles.{name}") for name in profiles)


def _laid(merged: Layer, layers: Sequence[Layer], overrides: Sequence[str]) -> Layer:
    merged = reduce(merge, layers, merged)
    for override in overrides:
        merged = merge(merged, _override(override, merged))
    return merged


def _is_a_file(task: Any) -> bool:
    task = spelt_task(task)
    return isinstance(task, list) or (isinstance(task, dict) and bool(task.get("path")))


def _named_domains(merged: Layer) -> list[Layer]:
    names = merged.get("domain", [])
    domains = _mapping(merged.get("domains"), "domains")
    named = (domains.get(str(name)) for name in (names if isinstance(names, list) else [names]))
    return [spelt_out(domain) for domain in named if isinstance(domain, dict)]


def _names_its_data(merged: Layer) -> bool:
    """Says whether it sets `data`, or trains in a domain whose data is a file."""
    return bool(merged.get("data")) or any(_is_a_file(domain.get("data")) for domain in _named_domains(merged))


def _lacks_a_target(merged: Layer) -> bool:
    """Real benchmarks of a domain that the sweep names are its target. Our invented ones stand for nobody's task."""
    if not _is_a_file(merged.get("data")) or merged.get("target") or spelt_task(merged["data"]).get("holdout"):
        return False
    targets = [task for domain in _named_domains(merged) for task in domain.get("target") or ()]
    invented = [{"name": name} for name, entry in BENCHMARKS.items() if entry.synthetic]
    return all(task in invented for task in targets)


def _require_effect(path: str, sweep: Sweep) -> None:
    """A method's own training settings win, so a `--set` that every method overrides would change nothing."""
    section, _, key = path.partition(".")
    used = sweep.algorithm if isinstance(sweep.algorithm, list) else [sweep.algorithm]
    algorithms = [name for name in ALGORITHMS if name == section or (section == "train" and name in used)]
    overridden = [key in merge({}, method)[name] for method in sweep.methods for name in algorithms]
    if overridden and all(overridden):
        own = f"methods.0.{algorithms[0]}.{key}"
        raise InputError(
            f"--set {path} would change nothing, as each method has its own {key}: set each one instead, such as {own}"
        )


def _require_sft(given: Layer, sweep: Sweep) -> None:
    """Refuses a quantised base that the user has asked for, if no run is SFT."""
    used = sweep.algorithm if isinstance(sweep.algorithm, list) else [sweep.algorithm]
    starts = [merge({"grpo": sweep.grpo}, method)["grpo"].get("start") for method in sweep.methods]
    if not starts or "sft" in used or any("sft" in (x if isinstance(x, list) else [x]) for x in starts):
        return
    if given.get("quantize") not in (None, "none"):
        advice = "GRPO must train the weights that it samples from"
        raise InputError(f"train.quantize would change nothing, as only SFT takes it; {advice}")


def _with_the_reward_as_grader(merged: Layer) -> Layer:
    """Returns the sweep's data. Where a user's reward is all that trains, it also grades the held-out rows."""
    data, given = merged["data"], merged["grpo"]
    if merged.get("algorithm") != "grpo" or data.get("grader") or data.get("rubric") or not given.get("reward"):
        return data
    rewards = {name: given[name] for name in ("reward", "reward_weights") if name in given}
    name = str(validate(Grpo, rewards, "grpo").use.reward)
    return data | {"grader": name} if kind_of(name).is_a_reward else data


def _in_the_environment(merged: Layer) -> Layer:
    """Returns the sweep's `data` and `target`, if GRPO has an environment. Their files are then played in it."""
    given = merged["grpo"]
    algorithms = merged.get("algorithm")
    environment = given.get("environment")
    if not environment:
        return {}
    if "grpo" not in (algorithms if isinstance(algorithms, list) else [algorithms]):
        raise InputError("grpo.environment would change nothing, as the algorithm is sft: set `algorithm: grpo`")
    rewards = validate(Grpo, {name: given[name] for name in ("reward", "reward_weights") if name in given}, "grpo")
    settings = {"environment": environment[0] if isinstance(environment, list) else environment}
    if rewards.use.reward:
        settings["grader"] = rewards.use.reward

    def played(task: Any) -> Any:
        return settings | task if isinstance(task, dict) and task.get("path") else task

    tasks = spelt_out({name: merged[name] for name in ("data", "target") if merged.get(name)})
    return {name: list(map(played, task)) if name == "target" else played(task) for name, task in tasks.items()}


def _locate(name: str, shipped: Path, what: str, folder: Path) -> Path:
    if (path := folder / Path(name).expanduser()).is_file():
        return path.resolve()
    choices = {file.stem: file for file in shipped.glob("*.yaml")}
    if name not in choices:
        raise unknown(what, name, [*choices, *(file.name for file in path.parent.glob("*.y*ml"))])
    return choices[name]


def _read(path: Path) -> Layer:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return _mapping(parse(file.read(MAX_CHARACTERS + 1), path), str(path))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from error


def _mapping(value: Any, where: str) -> Layer:
    if value is not None and not isinstance(value, dict):
        raise InputError(f"{where}: expected keys with values, not {value!r:.60}")
    return value or {}


def _lineage(path: Path, document: Layer, shipped: Path, seen: tuple[Path, ...] = ()) -> Iterator[tuple[Path, Layer]]:
    """The files that this one extends, oldest first, and then itself."""
    if path in seen:
        raise InputError(f"{path} extends itself")
    if parent := document.pop("extends", None):
        extended = _locate(str(parent), shipped, f"{path}: extends", path.parent)
        yield from _lineage(extended, _read(extended), shipped, (*seen, path))
    yield path, document


def merge(earlier: Layer, later: Layer) -> Layer:
    """`train` speaks for both algorithms, so it is folded into `sft` and `grpo` as each layer is laid."""
    later = dict(later)
    for name in ("teacher", "after"):
        if isinstance(later.get(name), str):
            later[name] = {"model": later[name]}
    common = _mapping(later.pop("train", None), "train")
    every = {name for kind in ALGORITHMS.values() for name in kind.model_fields}
    for key in set(common) - every:
        raise unknown(f"train.{key}: the key", key, every)
    for algorithm, kind in ALGORITHMS.items():
        own = {key: value for key, value in common.items() if key in kind.model_fields}
        own |= _mapping(later.get(algorithm), algorithm)
        if isinstance(own.get("anchor"), dict):
            own["anchor"] = _over_anchor(_mapping(earlier.get(algorithm), algorithm).get("anchor"), own["anchor"])
        later[algorithm] = (
            _mapping(earlier.get(algorithm), algorithm) | ({"steps": None} if "epochs" in own else {}) | own
        )
    return _overlay(earlier, later)


def _over_anchor(earlier: Any, later: Layer) -> Any:
    """So that a later `anchor: {weight: 2}` keeps the kind, or the kinds, of an earlier one."""
    if isinstance(earlier, list) and "kind" not in later:
        return [entry if entry in (None, "none") else _over_anchor(entry, later) for entry in earlier]
    return (earlier if isinstance(earlier, dict) else {"kind": earlier} if earlier in ("kl", "replay") else {}) | later


def _overlay(earlier: Layer, later: Layer) -> Layer:
    merged = dict(earlier)
    for key, value in later.items():
        nested = isinstance(value, dict) and isinstance(merged.get(key), dict) and key not in ("data", *ALGORITHMS)
        merged[key] = _overlay(merged[key], value) if nested else value
    return merged


def _override(text: str, merged: Layer) -> Layer:
    """`a.b=value`, where a number picks an entry of a list, as in `methods.0.rank=16`."""
    path, equals, value = text.partition("=")
    if not (equals and path):
        raise InputError(f"--set {text}: expected key=value")
    first, *rest = keys = path.strip().split(".")
    current = spelt_out(merged).get(first)
    layer = (
        {first: copy.deepcopy(current)} if rest and (isinstance(current, list) or first == "data") and current else {}
    )
    holder: Any = layer
    for depth, key in enumerate(keys, 1):
        if not (isinstance(holder, dict) or (isinstance(holder, list) and key.isdigit() and int(key) < len(holder))):
            raise InputError(f"--set {path}: {'.'.join(keys[: depth - 1])} has no entry {key}")
        place: Any = int(key) if isinstance(holder, list) else key
        if depth == len(keys):
            holder[place] = parse(value, f"--set {path}")
        else:
            holder = holder[place] if isinstance(holder, list) else holder.setdefault(key, {})
    return layer


def spelt_task(entry: Any) -> Any:
    if not isinstance(entry, str):
        return entry
    is_shipped = entry in (*BENCHMARKS, *TRAINING_SETS, *SETS)
    return {"path" if re.search(r"[/.*:]", entry) or (os.path.isdir(entry) and not is_shipped) else "name": entry}


def _members(entry: Any) -> list[Any]:
    """Those of a named set of benchmarks, each with the entry's other settings."""
    if not isinstance(entry, dict) or str(entry.get("name")) not in SETS or {"path", "harness"} & set(entry):
        return [entry]
    return [member | {key: value for key, value in entry.items() if key != "name"} for member in SETS[entry["name"]]]


def spelt_out(layer: Layer) -> Layer:
    """A bare name or path stands for a mapping, and a single entry for a list of one."""

    def each(key: str, spell: Any) -> None:
        if (value := layer.get(key)) is not None:
            layer[key] = [spell(entry) for entry in (value if isinstance(value, list) else [value])]

    layer = dict(layer)
    each("target", spelt_task)
    each("general", spelt_task)
    for key in (key for key in ("target", "general") if layer.get(key)):
        layer[key] = [member for entry in layer[key] for member in _members(entry)]
    for key, name in (("methods", "name"), ("variants", "name"), ("checkpoints", "path"), ("stages", "data")):
        each(key, lambda entry, name=name: {name: entry} if isinstance(entry, str) else entry)
    if isinstance(layer.get("after"), dict) and (files := layer["after"].get("data")):
        layer["after"] = layer["after"] | {"data": list(map(spelt_task, files if isinstance(files, list) else [files]))}
    if "data" in layer:
        layer["data"] = {"path": layer["data"]} if isinstance(layer["data"], list) else spelt_task(layer["data"])
    if isinstance(domains := layer.get("domains"), dict):
        layer["domains"] = {name: spelt_out(x) if isinstance(x, dict) else x for name, x in domains.items()}
    return layer
