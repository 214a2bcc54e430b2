"""Between capabilities and tools, and between replies and tool results."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from mcp import types

from reach_mq.client.tools import Listing
from reach_mq.directory.tool_names import marked, tool_names, underscored
from reach_mq.directory.views import Capability
from reach_mq.protocol.codec import as_text
from reach_mq.protocol.messages import Reply
from reach_mq.protocol.tool_schema import shape_of, standalone
from reach_mq.server.chunks import Chunks


@dataclass(frozen=True)
class Tool:
    about: Listing
    listing: types.Tool
    wrapped: bool  # MCP wants an object, so any other result travels as {"result": ...}

    @classmethod
    def of(cls, capability: Capability, name: str) -> Tool:
        about, output = Listing.of(capability, name), shape_of(standalone(capability.output_schema))
        if wrapped := bool(capability.output_schema) and output.get("type") != "object":
            output = {"type": "object", "properties": {"result": output}, "required": ["result"]}
        listing = types.Tool(
            name=name,
            description=about.description or None,
            input_schema=about.schema,
            output_schema=output or None,
        )
        return cls(about, listing, wrapped)


def result_of(reply: Reply, chunks: Chunks, wrapped: bool) -> types.CallToolResult:
    """A failure is a result too, so that the model can read it and correct its call."""
    meta = {"reach-mq/task_id": reply.task_id, "reach-mq/trace_id": reply.trace_id}
    if error := reply.error:
        said: list[Any] = [f"{error.code}: {error.message}", *([error.details] if error.details else [])]
        return types.CallToolResult(content=list(map(_text, said)), is_error=True, _meta=meta)
    result = reply.result
    structured = {"result": result} if wrapped else result if isinstance(result, dict) else None
    said = [chunks.kept if result is None and chunks.count else result]
    if result is None and len(chunks.kept) < chunks.count:
        said.append(
            f"The task succeeded. These are only the first {len(chunks.kept)} of its {chunks.count} chunks: "
            "the rest exceed REACH_MAX_MESSAGE_BYTES."
        )
    return types.CallToolResult(content=list(map(_text, said)), structured_content=structured, _meta=meta)


def _text(value: Any) -> types.ContentBlock:
    return types.TextContent(text=as_text(value))


@dataclass
class Catalogue:
    """What one look has found exposed. Names and schemas are worked out when first needed, not for each call."""

    capabilities: dict[str, Capability]
    underscores: bool
    _tools: dict[str, Tool] = field(default_factory=dict, compare=False)

    @cached_property
    def listed(self) -> dict[str, str]:
        """The tools' names, by capability."""
        names = self.capabilities
        return tool_names(names) if self.underscores else {name: name for name in names}

    @cached_property
    def known(self) -> dict[str, str]:
        return known_names(self.capabilities, self.underscores)

    def tool(self, capability: str) -> Tool:
        if capability not in self._tools:
            self._tools[capability] = Tool.of(self.capabilities[capability], self.listed[capability])
        return self._tools[capability]


def known_names(capabilities: Collection[str], underscores: bool) -> dict[str, str]:
    """The capability for each name under which a host may have listed it, now or earlier."""
    known = {name: name for name in capabilities}
    if underscores:
        uses = Counter(map(underscored, capabilities))
        known |= {underscored(name): name for name in capabilities if uses[underscored(name)] == 1}
        known |= {marked(name): name for name in capabilities}
    return known
