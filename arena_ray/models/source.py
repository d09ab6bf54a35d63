"""A model's folder, on disk or on the Hub, and the digests that stand for its content."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from arena_ray.errors import InputError, cause
from arena_ray.models.hub_errors import explained
from arena_ray.models.quantised import READ, dequantised
from arena_ray.store.digests import file_digest
from arena_ray.store.keys import key_of

NAMED_TEMPLATES = "additional_chat_templates"
TOKENIZER_FILES = (
    f"{NAMED_TEMPLATES}/*.jinja",
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
)
PROCESSOR_FILES = ("*processor_config.json", "chat_template.json")
"""What a model for vision or audio needs beside its tokenizer."""
SMALL_FILES = ("config.json", "adapter_config.json", "arena.json", *TOKENIZER_FILES, *PROCESSOR_FILES)
INDEX = "model.safetensors.index.json"
WEIGHT_FILES = ("model*.safetensors", INDEX, "adapter_model.safetensors")
"""What is asked of the Hub first. An index may list more."""
PICKLED_FILES = ("pytorch_model*.bin", "pytorch_model.bin.index.json", "adapter_model.bin")
_HUB_ID = re.compile(
    r"(?P<repository>\w[\w.-]*/[\w.-]+)(?P<subfolder>(/(?!\.\.)[\w.=*-]+)+/?)?(@(?P<revision>[\w./-]+))?"
)


def matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {cause(error)}") from error


def write_json(document: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n")


def model_files(folder: Path) -> list[Path]:
    """The files that a model's weights are loaded from, with their index: the same that transformers picks."""
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    usual = ["model.safetensors", INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json"]
    names = [config["transformers_weights"]] if config.get("transformers_weights") else usual
    if (first := next((folder / name for name in names if (folder / name).is_file()), None)) is None:
        raise InputError(f"{folder} holds no weights: it has neither model.safetensors nor pytorch_model.bin")
    shards = set(read_json(first)["weight_map"].values()) if first.suffix == ".json" else set()
    return sorted([first, *(folder / name for name in shards)])


@dataclass(frozen=True)
class Source:
    """A folder that any node can come by: a shared path, one in an object store, or a Hub repository at one commit."""

    location: str
    commit: str | None = None
    subfolder: str = ""
    """Of a Hub repository."""

    @classmethod
    def find(cls, name: str, data_dir: Path | None = None) -> "Source":
        """`name` is a folder or `owner/repository[/subfolder][@revision]`. Only its small files are fetched."""
        if "://" in name:
            return cls(name)
        if Path(name).expanduser().is_dir():
            return cls(str(Path(name).expanduser().resolve()))
        if not (hub_id := _HUB_ID.fullmatch(name)):
            raise InputError(f"'{name}' is neither a folder nor a Hub id of the form owner/name")
        if data_dir and (data_dir / "models" / name).is_dir():
            return cls(str(data_dir.resolve() / "models" / name))
        repository = hub_id["repository"]
        subfolder = (hub_id["subfolder"] or "").strip("/")
        snapshot = _download(repository, hub_id["revision"], _within(subfolder, SMALL_FILES))
        if not (snapshot / subfolder).is_dir():
            raise InputError(f"{repository} has no model or adapter in {subfolder or 'its top folder'}")
        return cls(repository, snapshot.name, subfolder)

    @property
    def name(self) -> str:
        """What `find` takes to come back here."""
        return self.path + (f"@{self.commit}" if self.commit else "")

    @property
    def path(self) -> str:
        return f"{self.location}/{self.subfolder}" if self.subfolder else self.location

    def folder(self, weights: bool = True) -> Path:
        """With its weights, a quantised model is a copy in 16 bits, made once on each node."""
        folder = self.published(weights)
        if (
            weights
            and (folder / "config.json").exists()
            and read_json(folder / "config.json").get("quantization_config")
        ):
            return dequantised(folder, self.config(), key_of([file_digest(file) for file in model_files(folder)]))
        return folder

    def published(self, weights: bool = True) -> Path:
        """Its files as they are."""
        if self.commit:
            folder = self._fetch(SMALL_FILES + WEIGHT_FILES if weights else SMALL_FILES)
            if weights and not matching(folder, WEIGHT_FILES):
                self._fetch(PICKLED_FILES)
            if weights and (folder / INDEX).exists():
                self._fetch(tuple(sorted(set(read_json(folder / INDEX)["weight_map"].values()))))
            return folder
        if "://" in self.location:
            from arena_ray.store.files import Store

            return Store(self.location).folder("")
        if not Path(self.location).is_dir():
            raise InputError(f"this node cannot see {self.location}: put it in a shared folder, or name a Hub id")
        return Path(self.location)

    def files(self) -> list[Path]:
        """In its folder. Of a Hub repository, these include the files at its top that are never fetched."""
        folder = self.folder()
        if not self.commit:
            return list(folder.rglob("*"))
        from huggingface_hub import get_cached_repo_tree

        listed = (Path(file.path) for file in get_cached_repo_tree(self.location, revision=self.commit))
        return [folder / file.name for file in listed if file.parent == Path(self.subfolder)]

    def _fetch(self, patterns: tuple[str, ...]) -> Path:
        return _download(self.location, self.commit, _within(self.subfolder, patterns)) / self.subfolder

    def config(self) -> dict[str, Any]:
        config = read_json(self.folder(weights=False) / "config.json")
        if (quantization := config.pop("quantization_config", None)) and quantization.get("quant_method") not in READ:
            raise InputError(
                f"{self.location} is quantised in a way that cannot be undone here: "
                "give the 16-bit model that it was made from as --base"
            )
        return config

    def has_tokenizer(self) -> bool:
        return bool(matching(self.folder(weights=False), ("tokenizer.*", "vocab.*")))

    def has_weights(self) -> bool:
        """Whether they are on this node already."""
        return bool(matching(self.folder(weights=False), WEIGHT_FILES + PICKLED_FILES))

    def digest(self, loaded: Callable[[Path], list[Path]] = model_files) -> str:
        """Stands for the weights that are `loaded` from its folder and their configuration, wherever they lie."""
        folder = self.folder()
        try:
            files = [*loaded(folder), *matching(folder, ("config.json", "adapter_config.json"))]
            return key_of([file_digest(file) for file in files])
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from error

    def tokenizer_digest(self) -> str:
        return key_of({file.name: file_digest(file) for file in matching(self.folder(weights=False), TOKENIZER_FILES)})


def require_pinned(copy: Path, commit: str, pinned: str | None) -> None:
    """Of something that was fetched earlier. A tag or a branch cannot be checked without the Hub."""
    if pinned and re.fullmatch("[0-9a-f]{7,40}", pinned) and not commit.startswith(pinned):
        raise InputError(f"{copy} was fetched at {commit}, and the sweep pins {pinned}: delete it and fetch again")


def matching_folders(pattern: str, data_dir: Path | None = None) -> list[str]:
    """The checkpoints whose names match, on disk or in one Hub repository. A `*` also matches slashes."""
    root, _, revision = pattern.partition("@") if _HUB_ID.fullmatch(pattern) else (pattern, "", "")
    fixed = root[: root.index("*")].rpartition("/")[0]
    places = [Path(fixed).expanduser()]
    if data_dir:
        places.append(data_dir / "models" / fixed)
    if on_disk := next((place for place in places if place.is_dir()), None):
        files = [str(Path(fixed, file.relative_to(on_disk))) for file in on_disk.rglob("*config.json")]
        revision = ""
    elif hub_id := _HUB_ID.fullmatch(pattern):
        files = [f"{hub_id['repository']}/{file}" for file in _listed(hub_id["repository"], revision or None)]
    else:
        files = []
    folders = {str(file.parent) for file in map(Path, files) if file.name in ("config.json", "adapter_config.json")}
    if not (matching := sorted(folder for folder in folders if fnmatchcase(folder, str(Path(root))))):
        some = f"; it has {', '.join(sorted(folders)[:8])}" if folders else ""
        raise InputError(f"no checkpoint matches {pattern}{some}")
    return [f"{folder}@{revision}" if revision else folder for folder in matching]


def _listed(repository: str, revision: str | None) -> list[str]:
    """Its configurations are fetched, so that a pattern is matched without a network once they are cached."""
    snapshot = _download(repository, revision, ("*config.json",))
    return [str(file.relative_to(snapshot)) for file in snapshot.rglob("*config.json")]


def _within(subfolder: str, patterns: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{subfolder}/{pattern}" for pattern in patterns) if subfolder else patterns


_snapshots: dict[tuple[str, str | None, tuple[str, ...]], Path] = {}


def _download(repository: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    """The Hub's cache locks each file, so a node fetches it once however many processes ask."""
    if known := _snapshots.get((repository, revision, patterns)):
        return known
    from huggingface_hub import errors, snapshot_download

    try:
        folder = Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))
    except (OSError, ValueError, errors.HfHubHTTPError) as error:
        raise InputError(f"'{repository}' is not a folder, and {explained(error, repository)}") from error
    _snapshots[repository, folder.name, patterns] = folder
    return folder
