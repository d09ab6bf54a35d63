"""A file of prompts whose answers a teacher writes."""

from collections import Counter
from dataclasses import dataclass, replace

from arena_ray.checkpoints.task_file import TaskFile
from arena_ray.config.loading import Config
from arena_ray.errors import InputError
from arena_ray.planning.finder import Finder
from arena_ray.planning.judges import outside_model
from arena_ray.store.files import Store
from arena_ray.work.answer import Chat, Teacher

MOST_DROPPED = 0.5


@dataclass(frozen=True)
class Lesson:
    """A sweep's teacher, with the prompts that it is to answer."""

    config: Config
    teacher: Teacher
    chats: list[Chat]

    @classmethod
    def of(cls, config: Config, downloads: bool = True) -> "Lesson | None":
        """An export of ours is asked with the system prompt that it was trained with."""
        settings, data = config.sweep.teacher, config.sweep.data
        if settings is None:
            return None
        if not (data and data.path):
            raise InputError("a teacher needs a file of prompts as `data`")
        finder = Finder(config)
        local = None
        if not settings.url:
            try:
                source = finder.source(settings.model)
            except InputError as error:
                raise InputError(f"the teacher: {error}. For a model behind an endpoint, set teacher.url") from error
            local = outside_model(source, config.sweep, downloads)
            instruction = settings.instruction or TaskFile.read(source.folder(weights=False)).system
            settings = settings.model_copy(update={"instruction": instruction})
        rows = finder.prompts_alone(data).conversations()
        if answered := next((row for row in rows if row.messages[-1].role == "assistant"), None):
            raise InputError(
                f"{answered.origin} has an answer already, and a teacher is for prompts alone: "
                "leave out the teacher, or list the answers' column in data.ignore"
            )
        return cls(config, Teacher(settings, local), list(dict.fromkeys(row.messages for row in rows)))

    def lacking(self, store: Store) -> list[Chat]:
        stored = self.teacher.stored(store, self.chats)
        return [chat for chat in self.chats if chat not in stored]

    def request(self, lacking: list[Chat]) -> str:
        """Says what it takes to answer these prompts."""
        settings = self.teacher.settings
        read, written = self.teacher.tokens(lacking)
        text = (
            f"the teacher {settings.model} has {len(lacking):,} of {len(self.chats):,} prompts to answer: "
            f"{len(lacking):,} requests, about {read:,} tokens to read, and at most {written:,} to write"
        )
        return f"{text}. The prompts leave this machine, for {settings.url}" if settings.url else text

    def taught(self, store: Store) -> tuple[Config, str]:
        """Returns the sweep with the answers that can be learnt from, and words that say how many those are."""
        stored = self.teacher.stored(store, self.chats)
        replies = {chat: answer.text for chat, answer in stored.items() if answer.text and not answer.is_cut_off}
        cut_off = f"cut off at teacher.max_tokens={self.teacher.settings.max_tokens}"
        causes = Counter(cut_off if x.is_cut_off else "empty" for chat, x in stored.items() if chat not in replies)
        causes["unanswered"] = len(self.chats) - len(stored)
        dropped = ", ".join(f"{count:,} {cause}" for cause, count in causes.items() if count)
        said = f"the teacher's answers: {len(replies):,} are kept" + (f"; dropped {dropped}" if dropped else "")
        if len(replies) < MOST_DROPPED * len(self.chats):
            raise InputError(f"{said}. That is too few to stand for the task")
        return replace(self.config, replies=replies, keeps=(*self.config.keeps, self.teacher.key)), said
