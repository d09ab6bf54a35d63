"""The store. A reader sees a whole file or none, and of two results under one name the first stays."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock
from pyarrow import fs

from arena_ray.errors import ArenaError, InputError, cause
from arena_ray.store.cache import local_cache
from arena_ray.store.keys import key_of

FORMAT = 1
CONTENTS = "contents.json"


def check_format(version: int, what: object) -> None:
    if version > FORMAT:
        raise InputError(f"{what} has format {version}, and this release reads up to {FORMAT}: upgrade arena-ray")


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


class Store:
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
                f"node {os.uname().nodename} cannot see the storage {self.uri}: "
                "give --storage or ARENA_STORAGE a folder that every node mounts, or an s3:// URI"
            )

    def address(self, name: str) -> str:
        """The path or URI that a user would give for `name`."""
        location, mark, query = self.uri.partition("?") if not self.is_local else (self.uri, "", "")
        return f"{location.rstrip('/')}/{name}{mark}{query}"

    def _path(self, name: str) -> str:
        return f"{self.root}/{name.lstrip('/')}".rstrip("/")

    def names(self, folder: str) -> list[str]:
        found = self.fs.get_file_info(fs.FileSelector(self._path(folder), allow_not_found=True))
        return sorted(info.base_name for info in found if not info.base_name.startswith("."))

    def read(self, name: str) -> bytes | None:
        try:
            with self.fs.open_input_file(self._path(name)) as file:
                return file.read()
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes, replace: bool = True) -> None:
        if not self.is_local:  # an upload shows only once it is whole
            if replace or self.fs.get_file_info(self._path(name)).type == fs.FileType.NotFound:
                with self.fs.open_output_stream(self._path(name), compression=None) as file:
                    file.write(content)
            return
        path = Path(self._path(name))
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid4().hex}")
        try:
            draft.write_bytes(content)
            _sync(draft)
            if replace:
                draft.replace(path)
            else:
                with suppress(FileExistsError):
                    os.link(draft, path)
        finally:
            draft.unlink(missing_ok=True)

    def read_json(self, name: str) -> dict[str, Any] | None:
        """None if the file is absent or torn."""
        try:
            document = json.loads(self.read(name) or b"")
        except ValueError:
            return None
        check_format(document["format"], self.address(name))
        return document

    def write_json(self, name: str, document: dict[str, Any]) -> None:
        self.write(name, json.dumps({**document, "format": FORMAT}).encode())

    def read_table(self, name: str, columns: list[str] | None = None) -> pa.Table | None:
        """None if the file is absent or torn."""
        if (content := self.read(name)) is None:
            return None
        try:
            file = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
            table = file.read(columns, use_threads=False)
        except (pa.ArrowInvalid, OSError):
            return None
        check_format(int(file.metadata.metadata[b"arena_format"]), self.address(name))
        return table

    def has_table(self, name: str) -> bool:
        return self.read_table(name) is not None

    def write_table(self, name: str, table: pa.Table, replace: bool = False) -> None:
        sink = pa.BufferOutputStream()
        table = table.replace_schema_metadata({"arena_format": str(FORMAT)})
        pq.write_table(table, sink, compression="zstd", use_dictionary=False, write_page_checksum=True)
        torn = not replace and self.read(name) is not None and not self.has_table(name)
        self.write(name, sink.getvalue().to_pybytes(), replace or torn)

    @contextmanager
    def new_folder(self, name: str) -> Iterator[Path]:
        """Yield a local folder to fill. It appears as `name` when the block ends, unless another got there first."""
        attempt = uuid4().hex
        draft = (Path(self._path(name)).parent if self.is_local else local_cache("uploads")) / f".{attempt}"
        draft.mkdir(parents=True)
        try:
            yield draft
            sizes = {file.name: file.stat().st_size for file in draft.iterdir()}
            if self.has_folder(name):
                return
            if self.is_local:
                (draft / CONTENTS).write_text(json.dumps({"format": FORMAT, "folder": "", "files": sizes}))
                self._rename(draft, name)
            else:  # objects cannot be renamed, so each attempt has its own prefix and the list names one
                fs.copy_files(str(draft), self._path(f"{name}/{attempt}"), destination_filesystem=self.fs)
                if not self.has_folder(name):
                    self.write_json(f"{name}/{CONTENTS}", {"folder": attempt, "files": sizes})
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _rename(self, draft: Path, name: str) -> None:
        for file in draft.iterdir():
            _sync(file)
        target = Path(self._path(name))
        if target.exists() and not self.has_folder(name):
            self.remove(name)
        try:
            draft.rename(target)
        except OSError:
            if not self.has_folder(name):
                raise

    def _whole_folder(self, name: str) -> str | None:
        if (contents := self.read_json(f"{name}/{CONTENTS}")) is None:
            return None
        folder = f"{name}/{contents['folder']}".strip("/")
        found = self.fs.get_file_info([self._path(f"{folder}/{file}") for file in contents["files"]])
        return folder if [info.size for info in found] == list(contents["files"].values()) else None

    def has_folder(self, name: str) -> bool:
        return self._whole_folder(name) is not None

    def read_json_in(self, name: str, file: str) -> dict[str, Any] | None:
        folder = self._whole_folder(name)
        return None if folder is None else self.read_json(f"{folder}/{file}")

    def folder(self, name: str) -> Path:
        """A stored folder on this node's disk. From an object store it is downloaded once."""
        if (folder := self._whole_folder(name)) is None:
            raise ArenaError(f"{self.address(name)} is missing or incomplete")
        if self.is_local:
            return Path(self._path(folder))
        copy = local_cache("downloads") / key_of(self._path(folder))
        with FileLock(f"{copy}.lock"):
            if not copy.exists():
                draft = local_cache("downloads", f"{copy.name}.part")
                fs.copy_files(self._path(folder), str(draft), source_filesystem=self.fs)
                draft.rename(copy)
        return copy

    def remove(self, name: str) -> None:
        if self.is_local:
            shutil.rmtree(self._path(name), ignore_errors=True)
        else:
            with suppress(FileNotFoundError):
                self.fs.delete_dir(self._path(name))

    def remove_file(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.fs.delete_file(self._path(name))

    def local_folder(self, name: str = "") -> Path:
        """A home for logs and MLflow's database, which an object store cannot hold."""
        folder = (Path(self.root) if self.is_local else local_cache("stores", key_of(self.uri))) / name
        folder.mkdir(parents=True, exist_ok=True)
        return folder
