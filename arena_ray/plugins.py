"""Users' own functions and classes, named as `module:name` or `file.py:name`."""

import ast
import importlib
import inspect
import json
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from importlib.machinery import ModuleSpec
from importlib.util import decode_source, find_spec, module_from_spec, resolve_name, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from arena_ray.errors import InputError, cause
from arena_ray.store.digests import file_digest
from arena_ray.store.keys import key_of

folders: list[str] = []
"""Where users' modules are looked for. Ray's workers are told of them too."""

_opened: dict[str, str | None] = {}
_OUR_PACKAGES = ("arena_ray", "actors")
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


def search_also(folder: Path) -> None:
    for known in (sys.path, folders):
        if str(folder) not in known:
            known.append(str(folder))


def resolve(reference: str) -> Any:
    search_also(Path.cwd())
    try:
        return getattr(_module_of(reference), reference.rpartition(":")[2])
    except Exception as error:
        raise InputError(f"cannot import '{reference}': {cause(error)}") from error


def file_of(reference: str) -> Path | None:
    """Returns the file that a reference names, if it names one. It is looked for where modules are."""
    name = reference.rpartition(":")[0]
    if not name.endswith(".py"):
        return None
    paths = (Path(folder, os.path.expanduser(name)) for folder in (*folders, *sys.path))
    return next((path.resolve() for path in paths if path.is_file()), Path(name))


def _module_of(reference: str) -> ModuleType:
    """A file is imported under a name of its own, as it may be called `math.py`. It can import its neighbours."""
    path = file_of(reference)
    if path is None:
        return importlib.import_module(reference.rpartition(":")[0])
    name = f"users_file_{key_of(str(path))}"
    if name not in sys.modules:
        spec = spec_from_file_location(name, path)
        assert spec and spec.loader
        search_also(path.parent)
        module = sys.modules[name] = module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@cache
def watch_files() -> None:
    """From now on, note the data files that this process opens. It is for a process that only grades."""

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("open", "sqlite3.connect") and isinstance(arguments[0], str | os.PathLike):
            path = os.path.abspath(arguments[0])
            if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):  # such as its own log or cache
                _opened[path] = None
            elif not path.startswith((*_LIBRARY_FOLDERS, "/proc", "/sys")) and not path.endswith((".py", ".pyc")):
                _opened.setdefault(path, "")

    sys.addaudithook(note)


def files_read() -> dict[str, str]:
    for path in [path for path, digest in _opened.items() if digest == ""]:
        _opened[path] = digest_of(path)
    return {path: digest for path, digest in _opened.items() if digest}


def digest_of(path: str) -> str:
    return file_digest(Path(path)) if os.path.isfile(path) else "absent"


def have_changed(files: Mapping[str, str]) -> bool:
    """Takes what `files_read` gave."""
    return any(digest_of(path) != digest for path, digest in files.items())


def source_of(reference: str) -> str:
    """The text that stands for it in a name: its module, and every module of the user's that this imports.

    A library counts only with the module that defines it. A `functools.partial` adds the arguments that it binds.
    """
    target = resolve(reference)
    loaded = _module_of(reference)
    path = file_of(reference)
    module = path.stem if path else loaded.__name__
    texts = {module: inspect.getsource(loaded)}
    waiting = [(texts[module], loaded.__package__)]
    home = inspect.getmodule(getattr(target, "func", target))
    if home and home is not loaded and home.__name__.partition(".")[0] not in _OUR_PACKAGES:
        with suppress(OSError, TypeError):  # a built-in has no source
            texts[home.__name__] = inspect.getsource(home)
            waiting.append((texts[home.__name__], home.__package__))
    while waiting:
        for name in _imported(*waiting.pop()):
            if name not in texts and (spec := _users_module(name, module)):
                texts[name] = decode_source(Path(str(spec.origin)).read_bytes())
                waiting.append((texts[name], spec.parent))
    if isinstance(target, partial):  # objects among them are made by the source
        texts[reference] = json.dumps(
            [target.args, target.keywords], default=lambda value: type(value).__name__, skipkeys=True
        )
    return texts[module] if len(texts) == 1 else json.dumps(texts, sort_keys=True)


def _imported(source: str, package: str | None) -> Iterator[str]:
    """All that its import statements may name as a module, those within functions included."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            yield parent
            yield from (f"{parent}.{alias.name}" for alias in node.names)


def _users_module(name: str, referenced: str) -> ModuleSpec | None:
    """Its spec, if it is Python source outside the libraries or in the same package as the referenced module."""
    top = name.partition(".")[0]
    with suppress(ImportError, ValueError):  # not every name after `import` is a module, or is installed
        if top in _OUR_PACKAGES or (package := find_spec(top)) is None:
            return None
        places = [package.origin] if package.has_location else list(package.submodule_search_locations or ())
        installed = all(str(place).startswith(_LIBRARY_FOLDERS) for place in places)
        if (not installed or top == referenced.partition(".")[0]) and (spec := find_spec(name)):
            return spec if str(spec.origin).endswith(".py") else None
    return None
