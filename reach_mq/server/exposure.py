"""Which capabilities are MCP tools and A2A skills."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from reach_mq.client.tools import is_offered
from reach_mq.protocol.log import get_logger
from reach_mq.protocol.names import check_patterns
from reach_mq.store.records import Record

log = get_logger("reach_mq.mcp")


@dataclass(frozen=True)
class Exposure:
    patterns: Sequence[str] = ()
    underscores: bool = False  # in the names of tools

    def __post_init__(self) -> None:
        check_patterns("--expose", self.patterns)

    def has(self, capability: str) -> bool:
        return is_offered(capability, self.patterns)

    def shows(self, record: Record) -> bool:
        return self.has(record.capability) and not record.parent_id

    def announce(self) -> None:
        """A host that refuses one name shows no tool at all, and seldom says why."""
        if not self.underscores:
            log.warning("most MCP hosts refuse the dots in tools' names: pass --underscores")
