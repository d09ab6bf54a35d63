"""Which of a store's files each sweep uses. A file is known by the keys in its name, and a plan names its keys."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from arena_ray.errors import InputError
from arena_ray.store.files import Store
from arena_ray.store.keys import keys_in

CLAIM = "starting.json"
"""The keys of a plan that is not saved yet."""
_NAMED_IN_EVERY_PLAN = ("checkpoints", "resume", "generations", "verdicts", "probabilities", "probes", "spectra")
_OTHER_KINDS = ("questions", "examples", "lessons", "searches", "bases")


@dataclass(frozen=True)
class Claim:
    """One sweep's."""

    sweep: str
    keys: frozenset[str]
    unlisted: tuple[str, ...] = ()
    """The kinds of which it may use files that it does not name. Only a plan of the first release has any."""

    @classmethod
    def read(cls, store: Store, sweep: str) -> "Claim":
        starting = (store.read_json(f"sweeps/{sweep}/{CLAIM}") or {}).get("uses", ())
        if (plan := store.read_json(f"sweeps/{sweep}/sweep.json")) is None:
            if "sweep.json" in store.names(f"sweeps/{sweep}"):
                raise InputError(f"the plan of {sweep} is torn, so what it uses is unknown: run it again")
            return cls(sweep, frozenset(starting))
        keys = frozenset([*starting, *keys_in(json.dumps(plan))])
        if plan.get("uses"):
            return cls(sweep, keys)
        may_start_from_sft = any(trial["algorithm"] == "grpo" for arena in plan["arenas"] for trial in arena["trials"])
        return cls(sweep, keys, _OTHER_KINDS + ("checkpoints", "resume") * may_start_from_sft)

    def names(self, file: str) -> bool:
        if file.startswith("sweeps/"):
            return file.startswith(f"sweeps/{self.sweep}/")
        keys = keys_in(file)
        return self.keys.issuperset(keys[:1] if self.unlisted and file.startswith("generations/") else keys)

    def may_use(self, file: str) -> bool:
        return self.names(file) or file.partition("/")[0] in self.unlisted


class Usage:
    """Of the files that sweeps make. It leaves out MLflow's, and any that it cannot tell the use of."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.sizes = {file: size for file, size in store.sizes("sweeps").items() if file.count("/") > 1}
        for kind in (*_NAMED_IN_EVERY_PLAN, *_OTHER_KINDS):
            self.sizes |= {file: size for file, size in store.sizes(kind).items() if keys_in(file)}
        # Read after the files, as a sweep claims a file before it writes it.
        self.claims = {sweep: Claim.read(store, sweep) for sweep in store.names("sweeps")}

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
        """With the folders that they leave empty. A sweep's own goes last, so a clean that is cut short can go on."""
        by_folder = defaultdict(list)
        for file in files:
            by_folder["/".join(file.split("/")[:2])].append(file)
        for folder in sorted(by_folder, key=lambda folder: folder.startswith("sweeps/")):
            self._store.each(self._store.remove_file, by_folder[folder])
            if by_folder[folder] != [folder] and not self._store.sizes(folder):
                self._store.remove(folder)
