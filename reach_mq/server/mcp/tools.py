"""Between capabilities and tools, and between replies and tool results."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mcp import types
from pydantic_core import to_json

from reach_mq.directory.views import Capability
from reach_mq.protocol.messages import Reply
from reach_mq.protocol.names import check_patterns, matches


@dataclass
class Chunks:
    """The first chunks of an attempt, as many as fit into one message. A tool's result cannot be streamed."""

    room: int
    kept: list[Any] = field(default_factory=list)
    count: int = 0

    def __post_init__(self) -> None:
        self._limit = self.room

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


@dataclass(frozen=True)
class Tool:
    capability: str
    listing: types.Tool
    wrapped: bool  # MCP wants an object, so any other result travels as {"result": ...}

    @classmethod
    def of(cls, capability: Capability, name: str) -> Tool:
        output = dict(capability.output_schema)
        if wrapped := bool(output) and output.get("type") != "object":
            definitions = {"$defs": output.pop("$defs")} if "$defs" in output else {}
            output = {
                "type": "object",
                "properties": {"result": output},
                "required": ["result"],
            } | definitions
        listing = types.Tool(
            name=name,
            description=capability.description or None,
            input_schema={"properties": {}, **capability.input_schema, "type": "object"},
            output_schema=output or None,
        )
        return cls(capability.name, listing, wrapped)

    def result(self, reply: Reply, chunks: Chunks) -> types.CallToolResult:
        """A failure is a result too, so that the model can read it and correct its call."""
        meta = {"reach-mq/task_id": reply.task_id, "reach-mq/trace_id": reply.trace_id}
        if error := reply.error:
            said: list[Any] = [f"{error.code}: {error.message}", *([error.details] if error.details else [])]
            return types.CallToolResult(content=list(map(_text, said)), is_error=True, _meta=meta)
        result = reply.result
        structured = {"result": result} if self.wrapped else result if isinstance(result, dict) else None
        said = [chunks.kept if result is None and chunks.count else result]
        if result is None and len(chunks.kept) < chunks.count:
            said.append(
                f"The task succeeded. These are only the first {len(chunks.kept)} of its {chunks.count} chunks: "
                "the rest exceed REACH_MAX_MESSAGE_BYTES."
            )
        return types.CallToolResult(content=list(map(_text, said)), structured_content=structured, _meta=meta)


def _text(value: Any) -> types.ContentBlock:
    return types.TextContent(text=value if isinstance(value, str) else to_json(value).decode())


@dataclass(frozen=True)
class Exposure:
    """Which capabilities are tools, and under which names."""

    patterns: Sequence[str] = ()
    underscores: bool = False

    def __post_init__(self) -> None:
        check_patterns("--expose", self.patterns)

    def tools(self, capabilities: Sequence[Capability]) -> dict[str, Tool]:
        chosen = [
            capability
            for capability in capabilities
            if not capability.name.startswith("reach.")
            and any(matches(pattern, capability.name) for pattern in self.patterns or ["*"])
        ]
        flat = Counter(capability.name.replace(".", "_") for capability in chosen)
        tools = {}
        for capability in chosen:
            name = capability.name.replace(".", "_")
            if not self.underscores or flat[name] > 1:  # `a.b` and `a_b` stay apart
                name = capability.name
            tools[name] = Tool.of(capability, name)
        return tools
