"""A worker's duties to the storage for files."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from reach_mq.agents.agent import Agent, handlers
from reach_mq.background import in_our_thread
from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.errors import ConfigError, ReachError, upgrade_needed
from reach_mq.protocol.log import get_logger

log = get_logger("reach_mq.worker")

PRUNING_INTERVAL = 6 * 3600


async def check(agents: Sequence[Agent], fabric: FabricConnection) -> None:
    """Raises `ConfigError` at the start, rather than after a handler has done its work."""
    if fabric.settings.files_url:
        fabric.storage.open()
    names = [handler.name for agent in agents for handler in handlers(agent).values() if handler.has_files]
    if names and not await (await fabric.store()).upgraded():
        message = f"`{names[0]}` takes or returns a `File`. {upgrade_needed(['files'])}"
        raise ConfigError(message, "upgrade_needed")


async def keep_pruning(fabric: FabricConnection) -> None:
    """One worker of the fleet takes each turn. They look more often than that, since few may live so long."""
    interval = min(fabric.settings.files_ttl / 4, PRUNING_INTERVAL)
    while fabric.storage.is_set:
        await asyncio.sleep(min(interval, 300))
        try:
            taken, _ = await (await fabric.store()).take_turns("prune files", interval)
            if taken:
                await in_our_thread(fabric.storage.prune)
        except ReachError as error:
            log.warning("old files were not removed", reason=error.message)
