"""How a file appears in params and results: as a reference, which is a JSON object of one `kind`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextvars import ContextVar
from typing import Any, Final

from pydantic_core import to_json

KIND: Final = "reach.file"
#: Without these bytes, a JSON text holds no reference.
SIGN = f'"{KIND}"'.encode()

#: The `Storage` from which the files that are made from references now will read.
current_storage: ContextVar[Any] = ContextVar("reach_mq.storage", default=None)
#: The large files that have been written as references, and must live until they are uploaded.
written_files: ContextVar[list[object] | None] = ContextVar("reach_mq.written_files", default=None)


def keep_written_files() -> None:
    """Call it before a value is written, since a generator or a computed field may be all that holds a file."""
    written_files.set([])


class Referable(ABC):
    """What the codec knows of a `File`."""

    @abstractmethod
    def _reference(self) -> dict[str, Any]: ...


def mentions_files(data: Any) -> bool:
    """A quick look at JSON data, or at a JSON Schema. Text that only names the kind passes too."""
    return SIGN in to_json(data)


def references(data: Any) -> list[dict[str, Any]]:
    """Those within JSON data, in their order."""
    found, stack = [], [data]
    while stack:
        node = stack.pop()
        if isinstance(node, dict) and node.get("kind") == KIND:
            found.append(node)
        elif isinstance(node, dict | list):
            stack += reversed(node.values() if isinstance(node, dict) else node)
    return found


def inline_bytes(data: Any) -> int:
    """How much of the JSON text is content that could go to the storage instead."""
    return sum(len(content) for each in references(data) if isinstance(content := each.get("data"), str))
