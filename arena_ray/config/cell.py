"""One cell of a sweep's grid: the settings of a trial, as the sweep file gives them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from arena_ray.config.schema import Subject
from arena_ray.methods import Method
from arena_ray.training.settings import Anchor, Train
from arena_ray.updates.variants import Variant


@dataclass(frozen=True)
class Cell:
    """It names its model and data, and may hold `auto`. `planning/runs.py` makes a `Run` of one that holds none."""

    subject: Subject
    method_name: str
    method: Method
    train: Train
    shown: tuple[str, ...]
    """The training settings that tell it from its neighbours."""
    sft_start: Train | None = None
    variants: tuple[Variant, ...] = ()
    """Its method's own, in place of the sweep's."""
    suggestion: int | None = None
    """In a search, which of Optuna's suggestions it is."""

    @property
    def place(self) -> tuple[str, str]:
        """Its model and its domain. Cells that share these can be compared."""
        return self.subject.model, self.subject.domain

    @property
    def running_method(self) -> Method:
        return self.method if self.train.has_dropout else self.method.for_rl()

    def points(self, variants: int) -> int:
        return variants + len(set(self.train.eval_steps))

    @property
    def params(self) -> dict[str, Any]:
        own = {key: value for key, value in self.running_method.content().items() if value is not None}
        settings = dict(self.train) | {f"sft_{key}": value for key, value in self.sft_start or ()}
        settings["anchor"] = "none"  # for a cell that shows that it has none
        return own | {key: settings[key] for key in ("lr", *self.shown)} | anchor_params(self.anchor)

    @property
    def label(self) -> str:
        given = [key for key in self.method.content() if key in self.method.model_fields_set]
        params = self.params
        shown = {key: params.get(key) for key in (*given, *self.shown)}
        return describe(self.method_name, shown | anchor_params(self.anchor))

    @property
    def first(self) -> "Cell":
        """The cell of the run that trains first: the SFT run that this goes on from, or else this one."""
        if self.sft_start is None:
            return self
        shown = tuple(key.removeprefix("sft_") for key in self.shown if key.startswith("sft_"))
        return replace(self, train=self.sft_start, sft_start=None, shown=shown)

    @property
    def anchor(self) -> Anchor | None:
        return self.train.anchor or self.first.train.anchor

    @property
    def piloted(self) -> "Cell":
        """The cell whose settings halving chooses next: its SFT start while that has an `auto`, or else itself."""
        return self.first if self.first.automatic_here else self

    @property
    def automatic_here(self) -> list[str]:
        return [key for key in ("lr", "steps") if getattr(self.train, key) == "auto"]

    @property
    def start_path(self) -> str | None:
        """The checkpoint from elsewhere that it goes on from."""
        start = getattr(self.train, "start", None)
        return None if start in ("sft", "auto") else start

    @property
    def automatic(self) -> list[str]:
        """The settings that are `auto` in the run that is piloted next."""
        return self.piloted.automatic_here

    def with_settings(self, changes: Mapping[str, Any]) -> "Cell":
        """Changes the settings of the run that is piloted next. Those that were `auto` join its label."""
        is_of_the_start = self.piloted is not self
        prefix = "sft_" if is_of_the_start else ""
        settled = [prefix + key for key in self.automatic if key in changes]
        labelled = replace(self, shown=tuple(dict.fromkeys([*self.shown, *settled])))
        changed = self.piloted.train.model_copy(update=changes)
        return replace(labelled, sft_start=changed) if is_of_the_start else replace(labelled, train=changed)

    def without_anchor(self) -> "Cell":
        train, start = (x and x.model_copy(update={"anchor": None}) for x in (self.train, self.sft_start))
        return replace(self, train=cast(Train, train), sft_start=start)

    def starting(self, from_sft: bool) -> "Cell":
        """Settles `start: auto`."""
        train = self.train.model_copy(update={"start": "sft" if from_sft else None})
        if from_sft:
            return replace(self, train=train, shown=(*self.shown, "start"))
        shown = tuple(key for key in self.shown if not key.startswith("sft_"))
        return replace(self, train=train, sft_start=None, shown=shown)

    def with_seed(self, seed: int) -> "Cell":
        return replace(self, subject=self.subject.model_copy(update={"seed": seed}))


def anchor_params(anchor: Anchor | None) -> dict[str, Any]:
    """Returns its kind, and whatever else the sweep says of it."""
    if anchor is None:
        return {}
    given = {
        "weight": anchor.weight,
        "rows": anchor.rows,
        "data": anchor.data and (anchor.data.name or anchor.data.path),
    }
    return {"anchor": anchor.kind} | {f"anchor_{key}": x for key, x in given.items() if key in anchor.model_fields_set}


def describe(name: str, params: Mapping[str, Any]) -> str:
    words = [f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}" for key, value in params.items()]
    return " ".join([name, *words])
