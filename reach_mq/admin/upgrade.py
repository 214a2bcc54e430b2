"""Ends the time in which 0.1.0 may share a store."""

from __future__ import annotations

from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.errors import ReachError, Unavailable


async def upgrade_store(fabric: FabricConnection) -> bool:
    """False if there was nothing to do."""
    store, directory = await fabric.store(), fabric.directory
    if await store.upgraded():
        return store.is_new
    await fabric.connect()

    def old_instances() -> list[str]:
        return sorted(name for name, heard in directory.heard.items() if heard.heartbeat.is_of_first_release)

    await directory.expect(old_instances)
    if old := old_instances():
        named = ", ".join(old[:10]) + (f" and {len(old) - 10} more" if len(old) > 10 else "")
        raise ReachError(
            "old_workers", f"These still run 0.1.0: {named}. Upgrade or stop them first. Nothing was changed."
        )
    if not directory.warm:
        raise Unavailable("The workers could not be asked for their versions. Run `reach doctor`.")
    await store.upgrade()
    return True
