"""The places that a user names with `--out`. Nothing of theirs is replaced, and no export is left half done."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from arena_ray.errors import InputError
from arena_ray.store.files import Store
from arena_ray.store.writing import naming

DRAFT = "unfinished-export"
"""Holds an export's files until all are written and checked. It lies inside `--out`, which may be a mount point."""
_OF_AN_EMPTY_FOLDER = (DRAFT, "lost+found", ".DS_Store")


def require_replaceable(path: Path, is_ours: Callable[[Path], bool]) -> None:
    """A command may replace what the same command wrote before, and nothing else."""
    if path.exists() and not is_ours(path):
        raise InputError(f"{path} exists, and this command did not write it: give --out another name")


def require_exportable(out: Path, store: Store) -> None:
    """Tries what the export will do, so that a folder which cannot take it is refused before any training."""
    if store.is_local and Path(store.uri).is_relative_to(out.resolve()):
        raise InputError(f"--out {out} would also hold the store {store.uri}, which has your rows: name another folder")
    try:
        with _draft_in(out):
            pass
    except OSError as error:
        raise InputError(f"--out: {error}") from error


@contextmanager
def drafted(out: Path) -> Iterator[Path]:
    """Yields a folder to fill. Its files move to `out` when the block ends."""
    with _draft_in(out) as draft:
        yield draft
        # Without its config, no library takes the folder for a model.
        for file in sorted(draft.iterdir(), key=lambda file: file.name.endswith("config.json")):
            file.rename(out / file.name)


@contextmanager
def _draft_in(out: Path) -> Iterator[Path]:
    """Removes any draft that a killed export left, and afterwards its own, with the folders that it made for it."""
    if out.exists() and (not out.is_dir() or any(x.name not in _OF_AN_EMPTY_FOLDER for x in out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder; nothing was written")
    home = out.resolve() / DRAFT
    made = [folder for folder in home.parents if not folder.exists()]
    with naming(out), ExitStack() as stack:
        stack.callback(_remove_if_empty, made)
        home.mkdir(parents=True, exist_ok=True)
        lock = FileLock(home / "lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"another export is writing to {out}") from None
        stack.callback(shutil.rmtree, home, ignore_errors=True)
        stack.callback(lock.release)
        draft = home / "files"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        yield draft


def _remove_if_empty(folders: list[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
