"""What an export records of its task, so that `predict` asks it as it was scored."""

import json
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from arena_ray.errors import InputError
from arena_ray.store.files import FORMAT, check_format

FILE = "arena_task.json"


class Reading(BaseModel):
    """How the training file's rows became questions. These are the settings of the same names."""

    columns: dict[str, str] = {}
    ignore: list[str] = []
    prompt: str | None = None


class TaskFile(BaseModel):
    """It holds the labels and the names of columns, and no row. A model that has none gets the defaults."""

    format: int = FORMAT
    instruction: str | None = None
    system: str | None = None
    """The system prompt that every row had, with any instruction."""
    template: str | None = None
    """How to ask a row that lacks the training file's column of prompts."""
    reading: Reading = Reading()
    labels: list[str] = []
    max_tokens: int = 512
    base: str | None = None
    """The original base, if that is on the Hub."""

    def write(self, folder: Path) -> None:
        (folder / FILE).write_text(json.dumps(self.model_dump(), indent=2, ensure_ascii=False), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (folder / FILE).exists():
            return cls()
        try:
            task = cls.model_validate_json((folder / FILE).read_bytes())
        except ValidationError as error:
            raise InputError(f"{folder / FILE} is damaged: {error.errors()[0]['msg']}") from error
        check_format(task.format, folder / FILE)
        return task
