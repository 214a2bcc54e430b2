"""Empties the lanes that nobody reads, and deletes those of pools that are gone.

A lane's entry in the store is a mark. Whoever may hold the lane's messages keeps changing it, and only a lane
whose mark has stood still is deleted. The broker then refuses if the lane has a message or a consumer after all.
It offers no such delete for quorum queues, so those lanes stay.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from reach_mq.background import Background, Clock, retry_while_unavailable
from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.log import get_logger
from reach_mq.store.base import Store
from reach_mq.topology import SHARED_QUEUE, Binding
from reach_mq.transport.base import Delivery

log = get_logger("reach_mq.worker")

ROUND = 1.0
# This is longer than any client can go on choosing the lane of a pool that has fallen silent.
LINGER = 20.0
BATCH = 100
MARK_PATIENCE = 10.0
DRAINING = "draining"


@asynccontextmanager
async def protected_from_deletion(store: Store, lanes: Sequence[str]) -> AsyncIterator[None]:
    """Declare lanes within this, so that no janitor deletes them meanwhile.

    It changes their marks and then waits for any janitor whose turn has begun. A janitor takes its turn and then
    reads the mark. So one of the two always sees the other.
    """
    await mark(store, lanes)
    turns = await asyncio.gather(*(store.take_turns(f"lane:{lane}", ROUND, wanted=0) for lane in lanes))
    await asyncio.sleep(max((seconds_left for _, seconds_left in turns), default=0))
    yield
    await mark(store, lanes)  # a deletion that was under way has removed the first


async def mark(store: Store, lanes: Sequence[str], purpose: str = "read") -> None:
    for lane in lanes:
        await store.put("lanes", lane, f"{purpose} {os.urandom(4).hex()}")


@dataclass
class _Unused:
    """A lane that is empty and has no pool."""

    mark: object
    deletable_from: float
    next_look: float = 0


class Janitor:
    def __init__(
        self,
        fabric: FabricConnection,
        store: Store,
        serves: Callable[[str], bool],
        clock: Clock = time.monotonic,
    ) -> None:
        """`serves` says whether this worker reads a capability's shared queue now."""
        self._transport, self._topology = fabric.transport, fabric.topology
        self._directory, self._publisher = fabric.directory, fabric.publisher
        self._store, self._serves, self._clock = store, serves, clock
        self._unused: dict[str, _Unused] = {}

    async def sweep(self) -> None:
        if not self._directory.warm:
            self._unused.clear()
            return
        marks = await self._store.entries("lanes")
        self._unused = {lane: each for lane, each in self._unused.items() if marks.get(lane) == each.mark}
        for lane, its_mark in marks.items():
            if lane in self._unused and self._clock() < self._unused[lane].next_look:
                continue
            if not await self._drain_if_unread(lane):
                self._unused.pop(lane, None)
                continue
            # If the worker that drained it has vanished, the broker takes a while to get its messages back.
            linger = 3 * LINGER if str(its_mark).startswith(DRAINING) else LINGER
            unused = self._unused.setdefault(lane, _Unused(its_mark, self._clock() + linger))
            if self._clock() >= unused.deletable_from and await self._our_turn(lane):
                await self._delete(lane, unused)

    async def _drain_if_unread(self, lane: str) -> bool:
        """Gives whether the lane is unused: its pool is gone, and it had no messages and no consumers."""
        capability, _, pool_name = lane.partition("@")
        providers = self._directory.providers.get(capability)
        pool = providers.pools.get(pool_name) if providers else None
        served = self._serves(capability)
        if pool and (pool.reads_lane or not served):
            return False
        queue = self._topology.lane_queue(capability, pool_name)
        ready, consumers = await self._transport.depth(queue) or (0, 0)
        if ready and served and not await self._transport.blocked() and await self._our_turn(lane):
            await self._drain(lane, queue, capability)
        return not pool and not ready and not consumers

    async def _our_turn(self, lane: str) -> bool:
        taken, _ = await self._store.take_turns(f"lane:{lane}", ROUND)
        return bool(taken)

    async def _delete(self, lane: str, unused: _Unused) -> None:
        store, (capability, _, pool) = self._store, lane.partition("@")
        queue = self._topology.lane_queue(capability, pool)
        if (await store.entries("lanes")).get(lane) != unused.mark:
            return
        if await self._transport.depth(queue):
            # From here on, what the ladder returns for this lane goes to the shared queue.
            for part in self._topology.ways_into_lane(capability, pool):
                if isinstance(part, Binding):
                    await self._transport.unbind(part)
            if self._topology.queue_type == "quorum":
                unused.next_look = self._clock() + LINGER
                return
            if not await self._transport.delete_if_idle(queue):
                return
        await store.put("lanes", lane, None)
        if await self._transport.depth(queue):  # its pool has just declared it again
            await mark(store, [lane])
        else:
            log.info("lane deleted", queue=queue)

    async def _drain(self, lane: str, queue: str, capability: str) -> None:
        """A move may wait as long as an alarm lasts. Given up, it would still arrive, and the task be doubled.

        So it is given up only if the lane cannot be marked, since it might then be deleted with what we hold.
        """
        store, background = self._store, Background()
        await mark(store, [lane], DRAINING)
        moving = background.spawn(self._move_for_a_round(queue, capability))
        try:
            await asyncio.wait([moving], timeout=ROUND)
            while not moving.done():
                async with asyncio.timeout(MARK_PATIENCE):
                    await retry_while_unavailable(lambda: mark(store, [lane], DRAINING))
                await asyncio.wait([moving], timeout=ROUND)
        except TimeoutError:
            log.warning("stopped emptying a lane, because the store is away", queue=queue)
        finally:
            await background.close()

    async def _move_for_a_round(self, queue: str, capability: str) -> None:
        """It stops after a round, because other lanes wait and the pool may come back.

        The first batch is a single task, which shows whether the shared queue has room.
        """
        stop_at, size = self._clock() + ROUND, 1
        while await self._move_batch(queue, capability, size) and self._clock() < stop_at:
            size = BATCH

    async def _move_batch(self, queue: str, capability: str, size: int) -> bool:
        """Whether the lane had that many, and the shared queue had room for them all."""
        held: list[Delivery] = []
        try:
            while len(held) < size and (delivery := await self._transport.pull(queue)):
                held.append(delivery)
            # One that fails must not have the others handed back while they are on their way.
            moves = await asyncio.gather(
                *(self._move(each, capability) for each in held), return_exceptions=True
            )
        finally:
            for delivery in held:
                delivery.requeue()  # unless it was acked
        if error := next((move for move in moves if isinstance(move, BaseException)), None):
            raise error
        return len(held) == size and all(moves)

    async def _move(self, delivery: Delivery, capability: str) -> bool:
        """Move it to the shared queue, whose readers run what they may and pass on what is directed elsewhere.

        If that is full it goes to the ladder. Handed back to the lane, it would count against a delivery limit.
        """
        copy = self._publisher.copy_of(delivery.message, capability)
        forward = partial(self._publisher.forward, copy, pools=[SHARED_QUEUE])
        had_room = await retry_while_unavailable(forward, as_long_as=lambda: delivery.held)
        delivery.ack()
        return had_room
