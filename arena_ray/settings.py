"""The base of everything that a sweep file can set."""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    ADDED: ClassVar[tuple[str, ...]] = ()
    """Fields that the first release lacked. At their defaults they are no part of `content`, so stored names hold."""

    def content(self) -> dict[str, Any]:
        """The values as plain data, for hashing and for display."""
        fields = type(self).model_fields
        return self.model_dump(mode="json", exclude={x for x in self.ADDED if getattr(self, x) == fields[x].default})
