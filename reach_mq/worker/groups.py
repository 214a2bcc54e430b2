"""A worker's duties to groups."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from reach_mq.directory.directory import Directory
from reach_mq.execution.capability import ServedCapability
from reach_mq.store import groups
from reach_mq.store.base import MAX_BATCH, Store
from reach_mq.store.parts import Grouping

STILL = 60.0  # seconds for which a group has not moved before it is looked into
ALL = 10**7


async def declare_groups(
    capabilities: Sequence[ServedCapability], store: Store, directory: Directory, *, starting: bool
) -> None:
    """The worker that has started last decides. When none that agrees with it is left, any other does."""
    (stored,) = await store.rows(groups.GROUPINGS)
    for capability in (each for each in capabilities if each.policy.group_by or each.name in stored):
        if not starting and not directory.warm:
            return
        live = [] if starting else _live_groupings(directory, capability.name)
        has_changed = await store.change(groups.declare, capability.name, capability.grouping, live)
        await _tend(store, capability.name, everything=has_changed)


def _live_groupings(directory: Directory, capability: str) -> list[Grouping]:
    providers = directory.providers.get(capability)
    offers = (
        offer for pool in (providers.pools.values() if providers else ()) for offer in pool.offers.values()
    )
    return [Grouping(by=offer.group_by, limit=offer.per_group or 1) for offer in offers]


async def _tend(store: Store, capability: str, *, everything: bool) -> None:
    held_up, now = (
        await store.line(groups.held_up(capability), ALL if everything else MAX_BATCH),
        await store.now(),
    )
    names = [name for name, moved_at in held_up if everything or moved_at < now - STILL]
    while names:
        have_room = await asyncio.gather(*(store.change(groups.tend, capability, name) for name in names))
        names = [name for name, has_room in zip(names, have_room, strict=True) if has_room]
