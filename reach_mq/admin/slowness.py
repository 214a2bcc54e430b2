"""Which capabilities are slow.

Slow runs would in time make up the history against which they are held. So once a capability is slow, the store
keeps what was usual before, for all gateways.
"""

from __future__ import annotations

import time
from collections.abc import Iterable

from reach_mq.admin.traces import History
from reach_mq.history import alerts, index
from reach_mq.history.alerts import Alert, Pace
from reach_mq.history.figures import DAY
from reach_mq.protocol.errors import ReachError
from reach_mq.store.base import Store


async def look(history: History, capabilities: Iterable[str]) -> list[Alert]:
    store, now = await history.fabric.store(), time.time()
    held = await store.entries("usual")
    found = []
    for name, (recent, earlier) in (await history.index.read(alerts.paces, capabilities, now)).items():
        age = now - held[name]["at"] if name in held else index.KEEP
        # By then, history has forgotten the slow runs.
        usual = Pace(*held[name]["pace"]) if age < index.KEEP else earlier
        if usual and (alert := alerts.slow(name, recent, usual)):
            found.append(alert)
            if age > DAY:
                await _hold(store, name, usual)
    return found


async def accept(history: History, capability: str) -> Pace:
    """Take the present run times for usual, as after a change to a slower model."""
    paces = await history.index.read(alerts.paces, [capability], time.time())
    if capability not in paces:
        raise ReachError(
            "not_found", f"`{capability:.120}` has run too seldom in the last five minutes to tell."
        )
    await _hold(await history.fabric.store(), capability, paces[capability].recent)
    return paces[capability].recent


async def _hold(store: Store, capability: str, pace: Pace) -> None:
    await store.put("usual", capability, {"pace": list(pace), "at": time.time()})
