"""Which of a store's files each sweep uses. A file is known by the keys in its name, and a plan names its keys."""

import json
import re
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from arena_ray.store import older
from arena_ray.store.files import Store
from arena_ray.store.keys import KEY, keys_in

CLAIM = "starting.json"
"""The keys of a plan that is not saved yet."""
LONGEST_START_SECONDS = 3600

_IN_A_FOLDER = "([0-9a-f]{32}/)?[^/]+"
_OF_A_SWEEP = (
    r"(sweep|config|starting|progress|clock)\.json|chosen(-\d+)*\.yaml|given-[^/]+|sweep\.log|report\.html|"
    r"(results|pooled|benchmarks|spectra)\.parquet"
)
_FIGURES_AND_TABLES = r"(figures|tables)/[^/]+\.(png|pdf|csv|md|tex)"
KINDS = {
    "sweeps": ("its plan, report and tables", rf"\w[^/]*/({_OF_A_SWEEP}|{_FIGURES_AND_TABLES}|tune/.+)"),
    "checkpoints": ("checkpoints", rf"{KEY}(-\d+)?/{_IN_A_FOLDER}"),
    "resume": ("states of unfinished training", rf"{KEY}/\d+/{_IN_A_FOLDER}"),
    "diverged": ("records of runs that diverged", rf"{KEY}\.json"),
    "generations": ("replies", rf"{KEY}/{KEY}\.parquet"),
    "verdicts": ("graded replies", rf"{KEY}/{KEY}\.parquet"),
    "judgements": ("a judge's verdicts", rf"{KEY}/[A-Z2-7]+\.json"),
    "answers": ("a teacher's answers", rf"{KEY}/[A-Z2-7]+\.json"),
    "models": ("models that a later stage starts from", rf"{KEY}/{_IN_A_FOLDER}"),
    "constants": ("graded constant replies", rf"{KEY}/{KEY}\.parquet"),
    "probabilities": ("probabilities of the right answers", rf"{KEY}/{KEY}-\d+\.parquet"),
    "validations": ("held-out losses of pilot runs", rf"{KEY}/{KEY}\.parquet"),
    "probes": ("probes", rf"{KEY}/{KEY}\.json"),
    "spectra": ("spectra", rf"{KEY}(-\d+)+/[^/]+\.parquet"),
    "questions": ("copies of questions", rf"{KEY}\.json"),
    "examples": ("tokenized training rows", rf"{KEY}\.parquet"),
    "lessons": ("lessons of anchors and repairs", rf"{KEY}\.parquet"),
    "searches": ("records of searches", rf"{KEY}\.json"),
    "schedules": ("schedules of budgets", rf"{KEY}\.json"),
    "ray": ("Ray's files of runs that were killed", r"(tune|train)-[0-9a-f]{8}/.+"),
    "bases": ("decomposed base weights", rf"{KEY}-\d+/[^/]+/{_IN_A_FOLDER}"),
}
"""By folder: what it holds, and the names that sweeps give its files. Any other file is the user's."""


_DRAFT = re.compile(r"(.+/)?\.[0-9a-f]{32}(/[^/]+)?")


def is_a_sweeps_file(file: str) -> bool:
    kind = file.partition("/")[0]
    return kind in KINDS and re.fullmatch(f"{kind}/{KINDS[kind][1]}", file) is not None


def is_scratch(file: str) -> bool:
    """Whether it is Ray's, or a draft of a file or folder. Those name no sweep, and outlive only one that is killed."""
    return file.startswith("ray/") or _DRAFT.fullmatch(file) is not None


def stored_plan(store: Store, sweep: str) -> dict[str, Any] | None:
    """None if it is missing or damaged."""
    plan = store.read_json(f"sweeps/{sweep}/sweep.json")
    return plan if plan and {"name", "config", "arenas"} <= plan.keys() else None


def claim(store: Store, sweep: str, keys: Iterable[str], is_under_way: bool = True) -> None:
    """Keeps `clean` off the files with these keys, until the sweep's plan is saved."""
    store.write_json(f"sweeps/{sweep}/{CLAIM}", {"uses": sorted(set(keys)), "at": time.time() if is_under_way else 0})


def claimed(store: Store, sweep: str) -> list[str]:
    return (store.read_json(f"sweeps/{sweep}/{CLAIM}") or {}).get("uses", [])


def is_starting(store: Store, sweep: str) -> bool:
    """Whether a driver is reading its inputs. One that was killed as it did so leaves its claim behind."""
    record = store.read_json(f"sweeps/{sweep}/{CLAIM}")
    return record is not None and time.time() < record["at"] + LONGEST_START_SECONDS


@dataclass(frozen=True)
class Claim:
    """The keys that one sweep uses. A file is safe from deletion while some claim covers it."""

    sweep: str
    keys: frozenset[str]
    unlisted: tuple[str, ...] = ()
    """The kinds of which it may use files that it does not name."""
    is_damaged: bool = False
    """Then what it uses is unknown."""
    is_complete: bool = False
    """Whether it ran to its end with no failure. Then it has no use for states to resume from."""

    @classmethod
    def read(cls, store: Store, sweep: str) -> "Claim":
        starting = claimed(store, sweep)
        if (plan := stored_plan(store, sweep)) is None:
            had_one = not {"sweep.json", "results.parquet"}.isdisjoint(store.names(f"sweeps/{sweep}"))
            return cls(sweep, frozenset(starting), is_damaged=had_one)
        files = store.names(f"sweeps/{sweep}")
        is_complete = "results.parquet" in files and not (plan.get("errors") or {"progress.json", CLAIM} & set(files))
        keys = frozenset([*starting, *keys_in(json.dumps(plan))])
        return cls(sweep, keys, older.unlisted_kinds(plan), is_complete=is_complete)

    def names(self, file: str) -> bool:
        if file.startswith("sweeps/"):
            return file.startswith(f"sweeps/{self.sweep}/")
        if is_scratch(file) or (self.is_complete and file.startswith("resume/")):
            return False
        keys = keys_in(file)
        return self.keys.issuperset(keys[:1] if self.unlisted and file.startswith("generations/") else keys)

    def may_use(self, file: str) -> bool:
        kind = file.partition("/")[0]
        return self.names(file) or kind in self.unlisted or (self.is_damaged and kind != "sweeps")


class Usage:
    """Of the files that sweeps make, other than MLflow's."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.sizes: dict[str, int] = {}
        for kind in KINDS:
            sizes = store.sizes(kind).items()
            self.sizes |= {file: size for file, size in sizes if is_a_sweeps_file(file) or _DRAFT.fullmatch(file)}
        # Read after the files, as a sweep claims a file before it writes it.
        self.claims = {sweep: Claim.read(store, sweep) for sweep in store.folders("sweeps")}

    def of(self, sweep: str) -> set[str]:
        return set(filter(self.claims[sweep].names, self.sizes))

    def only_of(self, sweep: str) -> set[str]:
        return self._not_used_by([claim for claim in self.claims.values() if claim.sweep != sweep], self.of(sweep))

    def unused(self) -> set[str]:
        return self._not_used_by(self.claims.values(), self.sizes)

    @staticmethod
    def _not_used_by(claims: Collection[Claim], files: Iterable[str]) -> set[str]:
        return {file for file in files if not any(claim.may_use(file) for claim in claims)}

    def bytes_of(self, files: Iterable[str]) -> int:
        return sum(self.sizes[file] for file in files)

    def remove(self, files: Collection[str]) -> None:
        """With the folders that they leave empty. A plan goes last, so a clean that is cut short can go on."""
        plans = [file for file in files if file.endswith("/sweep.json")]
        self._store.each(self._store.remove_file, set(files) - set(plans))
        self._store.each(self._store.remove_file, plans)
        folders = {"ray" if file.startswith("ray/") else "/".join(file.split("/")[:2]) for file in files}
        for folder in folders - set(files):
            self._store.remove_if_empty(folder)
