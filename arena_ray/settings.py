"""The base of everything that a sweep file can set."""

from typing import Any

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """A frozen group of settings, which refuses a key that it does not know."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def content(self) -> dict[str, Any]:
        """Returns the values as plain data, for hashing and for display."""
        return self.model_dump(mode="json")
