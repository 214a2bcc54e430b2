"""What a router chooses from."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from reach_mq.protocol.errors import ConfigError

MAX_TEXTS = 5000  # training takes memory quadratic in this, and cubic time


class Entry(BaseModel):
    name: str = Field(min_length=1)
    description: str | None = None
    examples: list[str] | None = None

    @property
    def texts(self) -> list[str]:
        """All that is known of it; failing all else, the words of its name."""
        given = (text.strip() for text in (self.description or "", *(self.examples or ())))
        return list(dict.fromkeys(filter(None, given))) or [re.sub(r"[._-]", " ", self.name)]


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
    return f"{place.lstrip('.') or 'top level'}: {problem['msg']}"


def read_catalogue(capabilities: Iterable[Mapping[str, Any]]) -> dict[str, list[str]]:
    """The texts to learn from, by capability."""
    try:
        entries = TypeAdapter(list[Entry]).validate_python(capabilities)
    except ValidationError as error:
        raise ConfigError(
            f"Capabilities are mappings with `name`, `description` and `examples`. At {first_problem(error)}"
        ) from None
    if len(entries) > MAX_TEXTS:
        raise ConfigError(f"A router takes at most {MAX_TEXTS} capabilities, not {len(entries)}.")
    for name, count in Counter(entry.name for entry in entries).items():
        if count > 1:
            raise ConfigError(f"The capability `{name}` is listed {count} times. Merge its examples.")

    catalogue = {entry.name: entry.texts for entry in entries}
    # Past the limit, those with the most examples give up their last ones.
    room, waiting = MAX_TEXTS, len(catalogue)
    for texts in sorted(catalogue.values(), key=len):
        del texts[room // waiting :]
        room, waiting = room - len(texts), waiting - 1
    return catalogue
