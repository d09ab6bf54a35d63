"""The store. A reader sees a whole file or none, and of two results under one name the first stays."""

from __future__ import annotations

import json
import os
import platform
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock
from pyarrow import fs

from arena_ray.errors import ArenaError, InputError, cause, unknown
from arena_ray.store.cache import local_cache
from arena_ray.store.digests import file_digest, object_digest
from arena_ray.store.keys import KEY, key_of
from arena_ray.store.writing import naming, sync, write_whole

FORMAT = 1
CONTENTS = "contents.json"
REQUESTS_AT_ONCE = 32

Item = TypeVar("Item")
Result = TypeVar("Result")


def check_format(version: int, what: object) -> None:
    if version > FORMAT:
        raise InputError(f"{what} has format {version}, and this release reads up to {FORMAT}: upgrade arena-ray")


def require_intact(folder: Path) -> None:
    """Refuse the weights of a folder that a store wrote, wherever it now lies, unless they are as they were written."""
    with suppress(FileNotFoundError, ValueError):
        for name, digest in json.loads((folder / CONTENTS).read_bytes()).get("sha256", {}).items():
            if name.endswith(".safetensors") and file_digest(folder / name) != digest:
                raise InputError(
                    f"{folder / name} is damaged: it is not what {CONTENTS} beside it records. "
                    "Run its sweep again to rebuild it"
                )


@dataclass(frozen=True)
class _Listing:
    """What a stored folder holds."""

    folder: str
    files: list[fs.FileInfo]
    digests: dict[str, str]
    """By file. A folder that has none recorded is known by its sizes alone."""

    def matches(self, digest_of: Callable[[fs.FileInfo], str]) -> bool:
        return not self.digests or all(digest_of(file) == self.digests[file.base_name] for file in self.files)


class Store:
    """A local folder or a bucket that holds all of the work, by name."""

    def __init__(self, uri: str) -> None:
        self.is_local = "://" not in uri.removeprefix("file://")
        self.uri = str(Path(uri.removeprefix("file://")).expanduser().resolve()) if self.is_local else uri
        try:
            self.fs, root = (fs.LocalFileSystem(), self.uri) if self.is_local else fs.FileSystem.from_uri(uri)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"cannot open the storage {uri}: {cause(error)}") from error
        self.root: str = root.rstrip("/")

    def __reduce__(self) -> tuple[type[Store], tuple[str]]:
        return Store, (self.uri,)

    def create(self) -> None:
        try:
            marker = self.read_json("store.json")
            if marker is None:
                self.write_json("store.json", {})
        except OSError as error:
            raise InputError(f"cannot write to the storage {self.uri}: {error}") from error

    def require_visible(self) -> None:
        if self.read_json("store.json") is None:
            raise ArenaError(
                f"node {platform.node()} cannot see the storage {self.uri}: "
                "give --storage or ARENA_STORAGE a folder that every node mounts, or an s3:// URI"
            )

    def address(self, name: str) -> str:
        """The path or URI that a user would give for `name`."""
        location, mark, query = self.uri.partition("?") if not self.is_local else (self.uri, "", "")
        return f"{location.rstrip('/')}/{name}{mark}{query}"

    def rehomed(self, checkpoint: str) -> str:
        """The address that a checkpoint has now, if it had this one before the store was moved or copied."""
        stored = re.search(rf"/(checkpoints/{KEY}(-\d+)?)(\?.*)?$", checkpoint)
        return self.address(stored[1]) if stored and self.weights_digest(stored[1]) is not None else checkpoint

    def _path(self, name: str) -> str:
        return f"{self.root}/{name.lstrip('/')}".rstrip("/")

    def names(self, folder: str) -> list[str]:
        entries = self.fs.get_file_info(fs.FileSelector(self._path(folder), allow_not_found=True))
        return sorted(info.base_name for info in entries if not info.base_name.startswith("."))

    def folders(self, folder: str) -> list[str]:
        names = self.names(folder)
        entries = self.fs.get_file_info([self._path(f"{folder}/{name}") for name in names])
        return [name for name, info in zip(names, entries, strict=True) if info.type == fs.FileType.Directory]

    def unknown_sweep(self, name: str) -> InputError:
        if name in (stored := self.names("sweeps")):
            return InputError(f"{self.address(f'sweeps/{name}/sweep.json')} is missing or damaged: run the sweep again")
        return unknown(f"{self.uri}: sweep", name, stored) if stored else InputError(f"{self.uri} holds no sweep")

    def sizes(self, folder: str) -> dict[str, int]:
        """In bytes, by the name of each file at any depth in the folder. It passes over links."""
        if self.is_local:
            paths = (Path(parent, name) for parent, _, names in os.walk(self._path(folder)) for name in names)
            entries = self.fs.get_file_info([str(path) for path in paths if not path.is_symlink()])
        else:
            entries = self.fs.get_file_info(fs.FileSelector(self._path(folder), allow_not_found=True, recursive=True))
        return {info.path.removeprefix(f"{self.root}/"): info.size for info in entries if info.is_file}

    def each(self, read: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """`read` of each item. An object store answers slowly, and answers many requests at once."""
        if self.is_local:
            return list(map(read, items))
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
            return list(threads.map(read, items))

    def read(self, name: str) -> bytes | None:
        try:
            with self.fs.open_input_file(self._path(name)) as file:
                return file.read()
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes, replace: bool = True) -> None:
        if not self.is_local:  # an upload shows only once it is whole
            if replace or self.fs.get_file_info(self._path(name)).type == fs.FileType.NotFound:
                with naming(self.address(name)), self.fs.open_output_stream(self._path(name), compression=None) as file:
                    file.write(content)
            return
        write_whole(Path(self._path(name)), content, replace)

    def read_json(self, name: str) -> dict[str, Any] | None:
        """None if the file is absent or torn."""
        try:
            document = json.loads(self.read(name) or b"")
        except ValueError:
            return None
        if not isinstance(document, dict):
            return None
        check_format(document.get("format", 1), self.address(name))
        return document

    def write_json(self, name: str, document: dict[str, Any]) -> None:
        self.write(name, json.dumps({**document, "format": FORMAT}).encode())

    def read_table(self, name: str, columns: list[str] | None = None, digest: str | None = None) -> pa.Table | None:
        """None if the file is absent or torn, or if a `digest` is given and it was written with another."""
        if (content := self.read(name)) is None:
            return None
        try:
            file = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
            table = file.read(columns, use_threads=False)
        except (pa.ArrowInvalid, OSError):
            return None
        metadata = file.metadata.metadata or {}
        if b"arena_format" not in metadata:  # someone else's
            return None
        check_format(int(metadata[b"arena_format"]), self.address(name))
        return table if digest in (None, metadata.get(b"arena_stamp", b"").decode()) else None

    def required_table(self, name: str) -> pa.Table:
        if (table := self.read_table(name)) is None:
            raise ArenaError(f"{self.address(name)} is missing")
        return table

    def has_table(self, name: str, digest: str | None = None) -> bool:
        return self.read_table(name, digest=digest) is not None

    def write_table(self, name: str, table: pa.Table, replace: bool = False, digest: str | None = None) -> None:
        """`digest` is the `weights_digest` of the checkpoint that it follows from. A table with another is replaced."""
        sink = pa.BufferOutputStream()
        table = table.replace_schema_metadata(
            {"arena_format": str(FORMAT)} | ({"arena_stamp": digest} if digest else {})
        )
        pq.write_table(table, sink, compression="zstd", use_dictionary=False, write_page_checksum=True)
        unusable = not replace and self.read(name) is not None and not self.has_table(name, digest)
        self.write(name, sink.getvalue().to_pybytes(), replace or unusable)

    @contextmanager
    def new_folder(self, name: str) -> Iterator[Path]:
        """Yield a local folder to fill. It appears as `name` when the block ends, unless another got there first."""
        draft = (Path(self._path(name)).parent if self.is_local else local_cache("uploads")) / f".{uuid4().hex}"
        try:
            with naming(self.address(name)):
                draft.mkdir(parents=True)
                yield draft
                self._publish(draft, name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _publish(self, draft: Path, name: str) -> None:
        if self.has_folder(name):
            return
        contents = {
            "files": {file.name: file.stat().st_size for file in draft.iterdir()},
            "sha256": {file.name: file_digest(file) for file in draft.iterdir()},
        }
        if self.is_local:
            (draft / CONTENTS).write_text(json.dumps({"format": FORMAT, "folder": "", **contents}))
            self._rename(draft, name)
        else:  # objects cannot be renamed, so each attempt has its own prefix and the list names one
            attempt = uuid4().hex
            fs.copy_files(str(draft), self._path(f"{name}/{attempt}"), destination_filesystem=self.fs)
            if not self.has_folder(name):
                self.write_json(f"{name}/{CONTENTS}", {"folder": attempt, **contents})

    def _rename(self, draft: Path, name: str) -> None:
        for file in draft.iterdir():
            sync(file)
        target = Path(self._path(name))
        if target.exists() and not self.has_folder(name):
            self.remove(name)
        try:
            draft.rename(target)
        except OSError:
            if not self.has_folder(name):
                raise

    def _listing(self, name: str) -> _Listing | None:
        """None unless every file is there at its size."""
        if (contents := self.read_json(f"{name}/{CONTENTS}")) is None:
            return None
        folder = f"{name}/{contents['folder']}".strip("/")
        files = self.fs.get_file_info([self._path(f"{folder}/{file}") for file in contents["files"]])
        if [file.size for file in files] != list(contents["files"].values()):
            return None
        return _Listing(folder, files, contents.get("sha256", {}))

    def _digest(self, file: fs.FileInfo) -> str:
        if self.is_local:
            return file_digest(Path(file.path))
        return object_digest(
            lambda: self.fs.open_input_file(file.path), file.size, (self.uri, file.path, file.mtime_ns)
        )

    def has_folder(self, name: str) -> bool:
        """Whether it is there with the content that it was written with."""
        listing = self._listing(name)
        return listing is not None and listing.matches(self._digest)

    def weights_digest(self, name: str) -> str | None:
        """Stands for a folder's weights; None if it is absent. It is empty for one that was stored without digests."""
        if (contents := self.read_json(f"{name}/{CONTENTS}")) is None:
            return None
        weights = {file: digest for file, digest in contents.get("sha256", {}).items() if file.endswith(".safetensors")}
        return key_of(weights) if weights else ""

    def read_json_in(self, name: str, file: str) -> dict[str, Any] | None:
        listing = self._listing(name)
        return None if listing is None else self.read_json(f"{listing.folder}/{file}")

    def folder(self, name: str) -> Path:
        """A stored folder on this node's disk. From an object store it is downloaded, and checked, once."""
        damaged = ArenaError(f"{self.address(name)} is missing, incomplete or damaged")
        if (listing := self._listing(name)) is None or (self.is_local and not listing.matches(self._digest)):
            raise damaged
        if self.is_local:
            return Path(self._path(listing.folder))
        copy = local_cache("downloads") / key_of(self._path(listing.folder))
        with FileLock(f"{copy}.lock"):
            if not copy.exists():
                draft = local_cache("downloads", f"{copy.name}.part")
                fs.copy_files(self._path(listing.folder), str(draft), source_filesystem=self.fs)
                if not listing.matches(lambda file: file_digest(draft / file.base_name)):
                    raise damaged
                (draft / CONTENTS).write_text(json.dumps({"sha256": listing.digests}))
                draft.rename(copy)
        return copy

    def remove(self, name: str) -> None:
        if self.is_local:
            shutil.rmtree(self._path(name), ignore_errors=True)
        else:
            with suppress(FileNotFoundError):
                self.fs.delete_dir(self._path(name))

    def remove_if_empty(self, folder: str) -> None:
        """And the empty folders within it."""
        if self.is_local:
            for parent, _, _ in os.walk(self._path(folder), topdown=False):
                with suppress(OSError):
                    os.rmdir(parent)
        elif not self.sizes(folder):
            self.remove(folder)

    def remove_file(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.fs.delete_file(self._path(name))

    def local_folder(self, name: str = "") -> Path:
        """A home for logs and MLflow's database, which an object store cannot hold."""
        folder = (Path(self.root) if self.is_local else local_cache("stores", key_of(self.uri))) / name
        folder.mkdir(parents=True, exist_ok=True)
        return folder
