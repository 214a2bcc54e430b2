"""A task's chunks for a reader that gets them in one piece."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json

from reach_mq.protocol.messages import Update


@dataclass
class Chunks:
    """The first chunks that stand, as many as fit into one message."""

    room: int
    kept: list[Any] = field(default_factory=list)
    count: int = 0

    def __post_init__(self) -> None:
        self._limit, self._attempt = self.room, 0

    def take(self, update: Update) -> bool:
        """Gives whether chunks were taken back."""
        before = self.count
        if update.attempt != self._attempt and not update.durable:
            self.rewind(0)
        self._attempt = update.attempt
        if update.kind == "rewind":
            self.rewind(update.data)
        has_lost_some = self.count < before
        if update.kind == "chunk":
            self.add(update.data)
        return has_lost_some

    def add(self, chunk: Any) -> None:
        self.count += 1
        if self.room >= 0:
            self.room -= len(to_json(chunk))
            if self.room >= 0:
                self.kept.append(chunk)

    def rewind(self, standing: int) -> None:
        if standing <= len(self.kept):
            self.room = self._limit - sum(len(to_json(chunk)) for chunk in self.kept[:standing])
        self.count, self.kept = standing, self.kept[:standing]
