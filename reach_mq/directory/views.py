"""What the directory shows to users."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from pydantic import Field, computed_field

from reach_mq.protocol.control import State
from reach_mq.protocol.messages import Model


class Instance(Model):
    """One agent in one worker, as it stands for one capability."""

    id: str
    agent: str
    version: str
    healthy: bool
    state: State
    running: int
    concurrency: int
    completed: int
    latency_ms: float | None
    error_rate: float
    weight: float | None
    last_heartbeat: datetime

    @computed_field  # type: ignore[prop-decorator]
    @property
    def load(self) -> float:
        """The share of its slots that are taken."""
        return self.running / max(self.concurrency, 1)


class Capability(Model):
    """Something that can be asked for, and the live instances that offer it."""

    name: str
    description: str = ""
    input_schema: dict[str, Any] = Field(default_factory=dict)
    output_schema: dict[str, Any] = Field(default_factory=dict)
    examples: list[str] = Field(default_factory=list)
    text_param: str | None = None
    graph: dict[str, Any] | None = None
    aliases: list[str] = Field(default_factory=list)
    instances: list[Instance] = Field(default_factory=list)
