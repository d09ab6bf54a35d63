"""A training run: all that decides its weights, as one frozen value that names itself."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, cast

import torch

from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.methods import Method
from arena_ray.models.chat import Chat
from arena_ray.models.decoder import load_decoder
from arena_ray.models.instruction import Instruction
from arena_ray.models.source import Source
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.training.examples import Examples
from arena_ray.training.settings import PILOT_SCHEDULE, Train
from arena_ray.training.terms import Term

RECIPE = 2
"""A fix that changes what training computes raises it."""
_NAMES_OF_INPUTS = ("start", "reward", "reward_weights", "environment")
"""These settings only say where something lies. What lies there counts through the run's start and its terms."""


class Start(Protocol):
    """What a run can go on from: another run, or a checkpoint that was trained elsewhere."""

    def content(self) -> dict[str, Any]: ...
    def final_checkpoint(self, store: Store) -> Checkpoint: ...


@dataclass(frozen=True, kw_only=True)
class Run:
    """SFT, GRPO, a repair and a pilot are all runs. They differ only in their start, objective and settings."""

    base: Source
    base_digest: str
    start: Start | None = None
    """By default, a run starts from the base."""
    method_name: str
    method_code: object
    """What stands for the method in a key: the name of one of ours, or the source of a user's."""
    method: Method
    objective: tuple[Term, ...]
    """The loss is the weighted sum of these terms. The rows of the first one make up the epochs."""
    settings: Train
    seed: int

    # The other fields change no weight, and so have no part in the key.
    label: str
    algorithm: str
    """A repair counts under the algorithm that trained what it repairs."""
    chat: Chat
    engine_dtype: str
    trainable_params: int
    instruction: Instruction = field(default_factory=Instruction)
    """What every row is asked with. The checkpoint records it for its export."""
    held_out: Examples | None = None
    pilot_of: int | None = None
    """For a pilot, this is the number of steps of the whole run."""
    stored_as: str | None = None
    """The key under which the store's migration has found this run's checkpoints."""

    def content(self) -> dict[str, Any]:
        """Returns all that decides the weights, as plain data."""
        settings = {name: value for name, value in self.settings.content().items() if name not in _NAMES_OF_INPUTS}
        return {
            "recipe": RECIPE,
            "base": self.base_digest,
            "start": self.start.content() if self.start else None,
            "code": self.method_code,
            "method": self.method.content(),
            "objective": [term.content() for term in self.objective],
            "settings": settings,
            "seed": self.seed,
        }

    @cached_property
    def key(self) -> str:
        return self.stored_as or key_of(self.content())

    @property
    def experiment(self) -> str:
        """The key that it shares with the runs that differ from it only in their seed."""
        return key_of(_without_seeds(self.content()))

    @cached_property
    def shared_key(self) -> str | None:
        """The key that it shares with the runs that differ from it only in their length, if their first steps agree.

        A pilot leaves its optimiser's state under this key, and a longer run goes on from there.
        """
        if self.method.needs_length or not self.settings.starts_alike_at_any_length:
            return None
        content = self.content()
        return key_of(content | {"settings": content["settings"] | {"steps": None, "epochs": None}})

    @property
    def steps(self) -> int:
        """How many steps it takes, unless it counts epochs and some of its rows prove too long."""
        return max(1, self.settings.total_steps(self.objective[0].count))

    @property
    def rate(self) -> float:
        return cast(float, self.settings.lr)

    def until(self, steps: int) -> "Run":
        """Returns the pilot that ends after so many steps. Its rate decays, so that it can be judged as a model."""
        settings = self.settings.model_copy(update={"steps": steps, "eval_steps": (), **PILOT_SCHEDULE})
        return replace(self, settings=settings, label=f"pilot {self.label}", pilot_of=self.steps, stored_as=None)

    def checkpoint_name(self, step: int | None = None) -> str:
        """Returns the name in the store of the checkpoint after an intermediate step, or of the last one."""
        return f"checkpoints/{self.key}-{step}" if step else f"checkpoints/{self.key}"

    def checkpoint(self, store: Store, step: int | None = None) -> Checkpoint:
        source = Source(store.address(self.checkpoint_name(step)))
        return Checkpoint(source, self.base, self.method_name, self.method, is_planned=True)

    def final_checkpoint(self, store: Store) -> Checkpoint:
        return self.checkpoint(store)

    def is_done(self, store: Store) -> bool:
        return all(store.has_folder(self.checkpoint_name(step)) for step in (None, *self.settings.eval_steps))

    def load_base(self, dtype: str, device: torch.device) -> Any:
        return load_decoder(str(self.base.folder()), getattr(torch, dtype), device, self.settings.is_quantised)


def _without_seeds(content: dict[str, Any]) -> dict[str, Any]:
    start = content.get("start")
    return content | {"seed": None, "start": _without_seeds(start) if start else None}
