"""A teacher writes the answers of a file of prompts. Each is stored as it arrives, so none is paid for twice."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from arena_ray.config.schema import TeacherSettings
from arena_ray.errors import ArenaError
from arena_ray.models.message import CHARACTERS_A_TOKEN, Message, as_data
from arena_ray.models.thinking import after_thinking
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.work.asking import ATTEMPTS, ENGINE_BATCH, ask_engine, file_name
from arena_ray.work.endpoint import Answer, Endpoint
from arena_ray.work.generate import EngineWork
from arena_ray.work.generator import Generator
from arena_ray.work.point_model import PointModel
from arena_ray.work.work import Work

PROMPTS_A_PIECE = 256
MOST_UNANSWERED = 0.1
"""An endpoint that leaves a larger share of a piece unanswered is out of order."""

Chat = tuple[Message, ...]


@dataclass(frozen=True)
class Teacher:
    """A model that answers prompts, on our own engines or at an endpoint."""

    settings: TeacherSettings
    local: PointModel | None
    """None for an endpoint."""

    @cached_property
    def key(self) -> str:
        """It leaves out the token limit, as an answer that has ended is the same under any."""
        model = self.local.key if self.local else [self.settings.model, self.settings.url]
        return key_of("teacher", model, self.settings.instruction)

    def stored(self, store: Store, chats: Sequence[Chat]) -> dict[Chat, Answer]:
        """One that was cut off counts until the limit is raised."""
        answers = {}
        for chat, record in zip(chats, store.each(lambda x: store.read_json(self._name(x)), chats), strict=True):
            if record and (record["cut_off_at"] or math.inf) >= self.settings.max_tokens:
                answers[chat] = Answer(record["text"], is_cut_off=record["cut_off_at"] is not None)
        return answers

    def keep(self, store: Store, chat: Chat, answer: Answer) -> None:
        cut_off_at = self.settings.max_tokens if answer.is_cut_off else None
        store.write_json(self._name(chat), {"text": after_thinking(answer.text).strip(), "cut_off_at": cut_off_at})

    def _name(self, chat: Chat) -> str:
        return f"answers/{self.key}/{file_name(key_of(as_data(chat)))}"

    def asked(self, chats: Sequence[Chat]) -> dict[str, Chat]:
        """Returns the chats with the teacher's own instruction, by their places as text."""
        return {str(place): self._instructed(chat) for place, chat in enumerate(chats)}

    def _instructed(self, chat: Chat) -> Chat:
        instruction = self.settings.instruction
        if instruction is None or (chat[0].role, chat[0].content) == ("system", instruction):
            return chat
        if chat[0].role != "system":
            return Message("system", instruction), *chat
        return chat[0].changed(content=f"{instruction}\n\n{chat[0].content}"), *chat[1:]

    def work(self, chats: Sequence[Chat]) -> Iterator[Work[Any]]:
        for start in range(0, len(chats), PROMPTS_A_PIECE):
            piece = tuple(chats[start : start + PROMPTS_A_PIECE])
            yield AnsweringHere(self.local, self, piece) if self.local else AnsweringThere(self, piece)

    def tokens(self, chats: Sequence[Chat]) -> tuple[int, int]:
        """Returns about how many tokens it reads, and the most that it writes."""
        characters = sum(len(turn.content) for chat in self.asked(chats).values() for turn in chat)
        return round(characters / CHARACTERS_A_TOKEN), len(chats) * self.settings.max_tokens


class _Answering:
    """Some prompts of which the teacher answers those that the store lacks."""

    teacher: Teacher
    chats: tuple[Chat, ...]

    @property
    def name(self) -> str:
        return f"answers/{self.teacher.key}/{key_of(list(map(as_data, self.chats)))}"

    def lacking(self, store: Store) -> list[Chat]:
        stored = self.teacher.stored(store, self.chats)
        return [chat for chat in self.chats if chat not in stored]

    def is_done(self, store: Store) -> bool:
        return not self.lacking(store)


@dataclass(frozen=True)
class AnsweringHere(_Answering, EngineWork):
    """Its `model` is the teacher."""

    teacher: Teacher
    chats: tuple[Chat, ...]

    def run(self, store: Store, tools: Generator) -> None:
        lacking = self.lacking(store)
        size = ENGINE_BATCH[tools.engine.device.type]
        for start in range(0, len(lacking), size):
            chats = lacking[start : start + size]
            answers = ask_engine(tools, self.model, self.teacher.asked(chats), self.teacher.settings.max_tokens)
            for place, answer in answers.items():
                if not answer.failure:
                    self.teacher.keep(store, chats[int(place)], answer)


@dataclass(frozen=True)
class AnsweringThere(_Answering, Work[Endpoint]):
    """Asks an endpoint."""

    teacher: Teacher
    chats: tuple[Chat, ...]

    runs_on = "graders"

    @property
    def tools_key(self) -> TeacherSettings:
        return self.teacher.settings

    def tools(self, store: Store) -> AbstractContextManager[Endpoint]:
        return nullcontext(Endpoint(self.teacher.settings))

    def run(self, store: Store, tools: Endpoint) -> None:
        """A few refusals are stored as empty answers. Many would be the fault of a setting, and are not stored."""
        failed: dict[Chat, Answer] = {}
        for _ in range(ATTEMPTS):
            failed = {chat: answer for chat, answer in failed.items() if answer.is_refused}
            chats = [chat for chat in self.lacking(store) if chat not in failed]
            for place, answer in tools.ask(self.teacher.asked(chats)):
                if answer.failure:
                    failed[chats[int(place)]] = answer
                else:
                    self.teacher.keep(store, chats[int(place)], answer)
        if len(failed) > max(1, MOST_UNANSWERED * len(self.chats)):
            cause = next(iter(failed.values())).failure
            raise ArenaError(f"the teacher did not answer {len(failed)} of {len(self.chats)} prompts: {cause}")
        for chat, answer in failed.items():
            if answer.is_refused:
                self.teacher.keep(store, chat, Answer())
