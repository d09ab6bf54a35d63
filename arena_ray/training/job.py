"""All that a worker needs to know about one training run."""

from dataclasses import dataclass, field

from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.methods import Method
from arena_ray.models.chat import Chat
from arena_ray.models.instruction import Instruction
from arena_ray.models.source import Source
from arena_ray.store.files import Store
from arena_ray.tasks.graders import Grader
from arena_ray.training.settings import Train

PAGE_STEPS = 16


@dataclass(frozen=True)
class Job:
    key: str
    store: Store
    base: Source
    base_digest: str
    chat: Chat
    method_name: str
    method: Method
    settings: Train
    seed: int
    algorithm: str
    """A repair counts under the algorithm that trained what it repairs."""
    examples: str
    """The name in the store of the tokenized rows; for a repair, of the tuned model's distillation rows."""
    validation: str | None = None
    """That of the held-out rows. They have no part in the key, as they change no weight."""
    engine_dtype: str = "float32"
    grader: Grader | None = None
    start: Checkpoint | None = None
    """By default the base."""
    anchor: tuple[str, ...] = ()
    """The names in the store of the base's distillation rows. Each table serves `PAGE_STEPS` steps in turn."""
    anchor_rows: int = 0
    """In each step."""
    instruction: Instruction = field(default_factory=Instruction)
    """What every row is asked with. The checkpoint records it for its export."""
    trunk: str | None = None
    """For a pilot: the key under which its state before the decay is kept, from which a longer pilot goes on."""

    def checkpoint_name(self, step: int | None = None) -> str:
        """Of an intermediate step, or of the end."""
        return f"checkpoints/{self.key}" + (f"-{step}" if step else "")

    def checkpoint(self, step: int | None = None) -> Checkpoint:
        source = Source(self.store.address(self.checkpoint_name(step)))
        return Checkpoint(source, self.base, self.method_name, self.method, is_planned=True)

    def is_done(self) -> bool:
        return all(self.store.has_folder(self.checkpoint_name(step)) for step in (None, *self.settings.eval_steps))
