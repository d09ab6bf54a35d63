"""The model that a point stands for. It is small: an engine merges it for itself, from the untouched base."""

from dataclasses import dataclass

from arena_ray.engines.engine import Engine
from arena_ray.models.chat import Chat
from arena_ray.models.weights import Weights
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.updates import Updates
from arena_ray.updates.merge import Merge, rounding_in
from arena_ray.updates.variants import Interpolate, Variant
from arena_ray.work.engines import EngineSpec
from arena_ray.work.train import KeyedCheckpoint, Training

RECIPE = 1  # raised by a fix that changes what an engine generates or how updates are merged


@dataclass(frozen=True)
class PointModel:
    """The base, or a variant of a checkpoint, with the engine and the chat format that serve it."""

    key: str
    engine: EngineSpec
    chat: Chat
    tuned: tuple[KeyedCheckpoint, Variant] | None
    """None for the base."""

    @classmethod
    def of(
        cls, base_digest: str, engine: EngineSpec, chat: Chat, tuned: tuple[KeyedCheckpoint, Variant] | None = None
    ) -> "PointModel":
        """Alpha 0 is the base, and so has its key and its scores, unless the checkpoint has another start."""
        if tuned and not _has_own_start(engine, tuned[0]) and tuned[1].identity == Interpolate(alpha=0).identity:
            tuned = None
        update = (tuned[0].key, tuned[1].identity, *rounding_in(engine.dtype)) if tuned else None
        served = engine.kind, engine.dtype, engine.max_length, *engine.keyed_options
        key = key_of(RECIPE, base_digest, update, chat.key, *served)
        return cls(key, engine, chat, tuned)

    @property
    def made_by(self) -> tuple[Training, ...]:
        return self.tuned[0].made_by if self.tuned else ()

    def digest(self, store: Store) -> str | None:
        return self.tuned[0].digest(store) if self.tuned else None

    def starts_from(self, base: Weights) -> Weights:
        """Returns the weights that its update is to: the base with any new tokens, or an earlier tuned model."""
        if self.tuned and _has_own_start(self.engine, self.tuned[0]):
            return self.tuned[0].checkpoint.base_weights()
        return base

    def updates(self, base: Weights) -> Updates:
        if self.tuned is None:
            return {}
        keyed, variant = self.tuned
        return variant.apply(keyed.checkpoint.updates(base=base), base)

    def load_into(self, engine: Engine, base: Weights, updates: Updates) -> Merge:
        merge = Merge(base, updates, engine.dtype, engine.device, untie=not self.engine.tied)
        engine.load(base.on_disk(merge) if engine.takes_disk_form else merge, self.key)
        return merge


def _has_own_start(engine: EngineSpec, keyed: KeyedCheckpoint) -> bool:
    return bool(engine.vocabulary) or keyed.is_continued
