"""A model's folder, on disk or on the Hub, and the digests that stand for its content."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from arena_ray.errors import InputError, cause
from arena_ray.store.cache import local_cache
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
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")


def file_digest(path: Path) -> str:
    """SHA-256. That of a large file is remembered on this node until the file changes."""
    stat = path.stat()
    memo = None
    if stat.st_size > 2**26:
        memo = local_cache("digests") / key_of(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        if memo.exists() and len(known := memo.read_text()) == 64:
            return known
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if memo:
        memo.write_text(digest)
    return digest


def matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {cause(error)}") from error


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
            return _download(self.location, self.commit, SMALL_FILES + (WEIGHT_FILES if weights else ()))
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

    def digest(self) -> str:
        """Stands for the weights and their configuration, wherever they lie."""
        folder = self.folder()
        if not (files := matching(folder, WEIGHT_FILES)):
            raise InputError(f"{self.location} holds no safetensors weights; pickled ones (.bin, .pt) are never read")
        files += matching(folder, ("config.json", "adapter_config.json"))
        return key_of([file_digest(file) for file in files])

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
