"""Removes the files that nobody has used for `REACH_FILES_TTL`."""

from __future__ import annotations

import asyncio

from reach_mq.background import in_our_thread
from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.errors import ReachError
from reach_mq.protocol.log import get_logger

log = get_logger("reach_mq.worker")

PRUNING_INTERVAL = 6 * 3600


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
