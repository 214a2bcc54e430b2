"""Agents in other languages. They have no store, so nothing records that a task of theirs has ended."""

from __future__ import annotations

from functools import partial

from reach_mq.background import retry_while_unavailable
from reach_mq.directory.directory import Directory
from reach_mq.store.base import Store


def has_foreign_agent(directory: Directory, capability: str) -> bool:
    return any(directory.heard[each.id].heartbeat.store is None for each in directory.instances(capability))


async def may_be_foreign(directory: Directory, store: Store, capability: str) -> bool:
    """An agent in another language need not send heartbeats.

    So with no live instance, a capability counts as foreign if no Python worker has ever offered it.
    """
    if directory.instances(capability):
        return has_foreign_agent(directory, capability)
    return capability not in await retry_while_unavailable(partial(store.entries, "names"))
