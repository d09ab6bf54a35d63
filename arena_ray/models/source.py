"""A model's folder, on disk or on the Hub, and the digests that stand for its content."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from arena_ray.errors import InputError, cause
from arena_ray.store.digests import file_digest
from arena_ray.store.keys import key_of

TOKENIZER_FILES = (
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
)
SMALL_FILES = ("config.json", "adapter_config.json", "arena.json", *TOKENIZER_FILES)
INDEX = "model.safetensors.index.json"
WEIGHT_FILES = ("model*.safetensors", INDEX, "adapter_model.safetensors")
"""What is asked of the Hub first. An index may list more."""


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
    names = [config["transformers_weights"]] if config.get("transformers_weights") else ["model.safetensors", INDEX]
    if (first := next((folder / name for name in names if (folder / name).is_file()), None)) is None:
        raise InputError(f"{folder} holds no safetensors weights; pickled ones (.bin, .pt) are never read")
    shards = set(read_json(first)["weight_map"].values()) if first.suffix == ".json" else set()
    return sorted([first, *(folder / name for name in shards)])


@dataclass(frozen=True)
class Source:
    """A folder that any node can come by: a shared path, one in an object store, or a Hub repository at one commit."""

    location: str
    commit: str | None = None

    @classmethod
    def find(cls, name: str, data_dir: Path | None = None) -> "Source":
        """`name` is a folder or `owner/repository[@revision]`. Only its small files are fetched."""
        if "://" in name:
            return cls(name)
        if Path(name).expanduser().is_dir():
            return cls(str(Path(name).expanduser().resolve()))
        if not re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?", name):
            raise InputError(f"'{name}' is neither a folder nor a Hub id of the form owner/name")
        if data_dir and (data_dir / "models" / name).is_dir():
            return cls(str(data_dir.resolve() / "models" / name))
        repository, _, revision = name.partition("@")
        return cls(repository, _download(repository, revision or None, SMALL_FILES).name)

    @property
    def name(self) -> str:
        """What `find` takes to come back here."""
        return self.location + (f"@{self.commit}" if self.commit else "")

    def folder(self, weights: bool = True) -> Path:
        if self.commit:
            folder = _download(self.location, self.commit, SMALL_FILES + (WEIGHT_FILES if weights else ()))
            if weights and (folder / INDEX).exists():
                _download(
                    self.location, self.commit, tuple(sorted(set(read_json(folder / INDEX)["weight_map"].values())))
                )
            return folder
        if "://" in self.location:
            from arena_ray.store.files import Store

            return Store(self.location).folder("")
        if not Path(self.location).is_dir():
            raise InputError(f"this node cannot see {self.location}: put it in a shared folder, or name a Hub id")
        return Path(self.location)

    def config(self) -> dict[str, Any]:
        config = read_json(self.folder(weights=False) / "config.json")
        if config.get("quantization_config"):
            raise InputError(f"{self.location} is quantised: give the 16-bit model that it was made from as --base")
        return config

    def has_weights(self) -> bool:
        """Whether they are on this node already."""
        return bool(matching(self.folder(weights=False), WEIGHT_FILES))

    def digest(self, loaded: Callable[[Path], list[Path]] = model_files) -> str:
        """Stands for the weights that are `loaded` from its folder and their configuration, wherever they lie."""
        folder = self.folder()
        try:
            files = [*loaded(folder), *matching(folder, ("config.json", "adapter_config.json"))]
            return key_of([file_digest(file) for file in files])
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from error

    def first_release_digest(self) -> str:
        """What that release's checkpoints know their base by: every file with one of the usual names."""
        return self.digest(lambda folder: matching(folder, WEIGHT_FILES))

    def tokenizer_digest(self) -> str:
        return key_of({file.name: file_digest(file) for file in matching(self.folder(weights=False), TOKENIZER_FILES)})


_snapshots: dict[tuple[str, str | None, tuple[str, ...]], Path] = {}


def _download(repository: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    """The Hub's cache locks each file, so a node fetches it once however many processes ask."""
    if known := _snapshots.get((repository, revision, patterns)):
        return known
    from huggingface_hub import errors, snapshot_download

    try:
        folder = Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))
    except errors.GatedRepoError as error:
        raise InputError(f"{repository} is gated: accept its terms on the Hub, then set HF_TOKEN") from error
    except (OSError, ValueError, errors.HfHubHTTPError) as error:
        raise InputError(f"'{repository}' is no folder, and the Hub did not give it: {cause(error)}") from error
    _snapshots[repository, folder.name, patterns] = folder
    return folder
