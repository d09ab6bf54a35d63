"""What an export records of its task, so that `predict` asks it as it was scored."""

import json
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from arena_ray.errors import InputError
from arena_ray.store.files import FORMAT, check_format

FILE = "arena_task.json"


class TaskFile(BaseModel):
    """It holds the labels and the name of a column, and no row. A model that has none gets the defaults."""

    format: int = FORMAT
    system: str | None = None
    template: str | None = None
    prompt_column: str | None = None
    labels: list[str] = []
    max_tokens: int = 512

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
