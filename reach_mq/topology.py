"""Every exchange, queue and binding, as data. Transports declare it; `definitions` writes it for RabbitMQ.

Queue arguments cannot change once a queue exists, so they are few, and limits are left to policies.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import Any, Literal

#: Where a pool is named for its lane, this names the capability's shared queue instead.
SHARED_QUEUE = None

RUNG_MS = 125
RUNGS = 25  # together, 48 days
DUE_MS = 250  # how long a worker has to take a due task on, before the broker does
REPLY_QUEUE_EXPIRY_MS = 30 * 60 * 1000


@dataclass(frozen=True)
class Exchange:
    name: str
    type: Literal["topic", "direct", "fanout", "headers"]
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Queue:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    exclusive: bool = False  # goes with its connection; all others are durable


@dataclass(frozen=True)
class Binding:
    exchange: str
    queue: str
    key: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)


Layout = list[Exchange | Queue | Binding]


def _when(header: str, value: str) -> dict[str, Any]:
    return {"x-match": "all", header: value}


def _expiring(milliseconds: int, to_exchange: str) -> dict[str, Any]:
    return {
        "x-queue-type": "quorum",
        "x-message-ttl": milliseconds,
        "x-dead-letter-exchange": to_exchange,
        # Without both of these, a message whose target is missing or full is dropped.
        "x-dead-letter-strategy": "at-least-once",
        "x-overflow": "reject-publish",
    }


class Topology:
    def __init__(
        self, namespace: str = "reach", queue_type: str = "classic", *, history: bool = True
    ) -> None:
        self.namespace = namespace
        self.queue_type = queue_type
        self.history = history
        self.tasks = f"{namespace}.tasks"
        self.control = f"{namespace}.control"
        self.results = f"{namespace}.results"
        self.events = f"{namespace}.events"
        self.dead_fallback = f"{namespace}.dead"
        # A task leaves the ladder for its capability's due queue. From there it tries its lane, then the
        # shared queue, and goes to `dead_fallback` if both are gone. What 0.1.0 has delayed skips the due queue.
        self._due_lane = f"{namespace}.due.lane"
        self._due_pool = f"{namespace}.due.pool"
        self._due = f"{namespace}.due"

    def shared_queue(self, capability: str) -> str:
        return f"{self.namespace}.cap.{capability}"

    def lane_queue(self, capability: str, pool: str) -> str:
        return f"{self.namespace}.cap.{capability}@{pool}"

    def dead_queue(self, capability: str) -> str:
        return f"{self.namespace}.dead.{capability}"

    def due_queue(self, capability: str) -> str:
        return f"{self.namespace}.delay.due.{capability}"

    def reply_queue(self, client: str) -> str:
        return f"{self.namespace}.reply.{client}"

    def rung_queue(self, rung: int) -> str:
        ms = RUNG_MS << rung
        return f"{self.namespace}.delay.{ms}ms" if ms < 1000 else f"{self.namespace}.delay.{ms // 1000}s"

    def base(self) -> Layout:
        retention = {
            "x-max-age": "7D",
            "x-max-length-bytes": 10**9,
            "x-stream-max-segment-size-bytes": 5 * 10**7,
        }
        return [
            Exchange(self.tasks, "topic"),
            Exchange(self.control, "topic"),
            Exchange(self.results, "topic"),
            Exchange(self.dead_fallback, "fanout"),
            Exchange(self._due, "direct", {"alternate-exchange": self.dead_fallback}),
            Exchange(self._due_lane, "headers", {"alternate-exchange": self._due}),
            self._queue(self.dead_fallback),
            Binding(self.dead_fallback, self.dead_fallback),
            *([Queue(self.events, {"x-queue-type": "stream", **retention})] if self.history else []),
        ]

    def capability(self, capability: str) -> Layout:
        queue = self.shared_queue(capability)
        return [
            self._queue(queue, priorities=True),
            self.name_binding(capability, capability),
            Binding(self._due, queue, capability),
        ]

    def name_binding(self, name: str, capability: str) -> Binding:
        return Binding(self.tasks, self.shared_queue(capability), name)

    def lane(self, capability: str, pool: str) -> Layout:
        return [
            self._queue(self.lane_queue(capability, pool), priorities=True),
            *self.ways_into_lane(capability, pool),
        ]

    def ways_into_lane(self, capability: str, pool: str) -> Layout:
        lane = self.lane_queue(capability, pool)
        return [
            self._pool_exchange(),
            Binding(self._due_lane, lane, arguments=_when("lane", lane)),
            Binding(self._due_pool, lane, arguments=_when("pool", lane)),
        ]

    def due(self, capability: str) -> Layout:
        """A rung stalls for everyone while one of its targets is full. So its target is this, which never is."""
        name = self.due_queue(capability)
        arguments = _expiring(DUE_MS, self._due_pool) | {"x-dead-letter-routing-key": capability}
        return [
            self._pool_exchange(),
            Queue(name, arguments),
            Binding(self._due_lane, name, arguments=_when("due", name)),
        ]

    def _pool_exchange(self) -> Exchange:
        return Exchange(self._due_pool, "headers", {"alternate-exchange": self._due})

    def ladder_headers(self, rungs: list[int], capability: str, pool: str | None) -> dict[str, str]:
        headers = {self.rung_header(rung): "1" for rung in rungs} | {"due": self.due_queue(capability)}
        return headers | ({"pool": self.lane_queue(capability, pool)} if pool else {})

    @staticmethod
    def pool_in(ladder_headers: dict[str, Any]) -> str | None:
        return str(ladder_headers.get("pool", "")).partition("@")[2] or None

    def dead(self, capability: str) -> Layout:
        return [self._queue(self.dead_queue(capability))]

    def replies(self, client: str) -> Layout:
        queue = self._queue(self.reply_queue(client))
        return [Queue(queue.name, {**queue.arguments, "x-expires": REPLY_QUEUE_EXPIRY_MS})]

    def listener(self, name: str, keys: list[str]) -> Layout:
        """A process's own view of the control exchange."""
        queue = f"{self.namespace}.directory.{name}"
        arguments = {"x-queue-type": "classic", "x-max-length": 10_000}
        return [Queue(queue, arguments, exclusive=True), *(Binding(self.control, queue, key) for key in keys)]

    def rungs(self, seconds: float) -> list[int]:
        """The rungs whose times add up to `seconds`, rounded up, highest first."""
        steps = min(max(1, math.ceil(seconds * 1000 / RUNG_MS - 0.01)), 2**RUNGS - 1)
        return [rung for rung in reversed(range(RUNGS)) if steps >> rung & 1]

    def rung(self, rung: int) -> Layout:
        """A rung's exchange takes the messages that name it, and passes all others to the one below."""
        names = [self._due_lane, *(self.rung_queue(lower) for lower in range(rung + 1))]
        name = names[-1]
        return [
            *(Exchange(names[i + 1], "headers", {"alternate-exchange": names[i]}) for i in range(rung + 1)),
            Queue(name, _expiring(RUNG_MS << rung, names[-2])),
            Binding(name, name, arguments=_when(self.rung_header(rung), "1")),
        ]

    @staticmethod
    def rung_header(rung: int) -> str:
        return f"rung-{rung}"  # a headers exchange ignores names that start with `x-`

    def _queue(self, name: str, *, priorities: bool = False) -> Queue:
        if self.queue_type == "quorum":
            # The broker counts hand-backs and neighbours' crashes as deliveries, and would drop the task.
            return Queue(name, {"x-queue-type": "quorum", "x-delivery-limit": 10**9})
        return Queue(name, {"x-queue-type": "classic", **({"x-max-priority": 9} if priorities else {})})


def definitions(namespace: str = "reach") -> dict[str, Any]:
    """What a blank broker loads at boot. Queues are left to the workers, which know the queue type."""
    everything = {"configure": ".*", "write": ".*", "read": ".*"}
    exchanges = [part for part in Topology(namespace).base() if isinstance(part, Exchange)]
    return {
        "vhosts": [{"name": "/"}],
        "users": [{"name": "guest", "password": "guest", "tags": ["administrator"]}],
        "permissions": [{"user": "guest", "vhost": "/", **everything}],
        "exchanges": [
            {"vhost": "/", "durable": True, "auto_delete": False, "internal": False, **vars(exchange)}
            for exchange in exchanges
        ],
        "queues": [],
        "bindings": [],
        "policies": [
            {
                "vhost": "/",
                "name": f"{namespace}-long-tasks",
                "pattern": f"^{re.escape(namespace)}\\.cap\\.",
                "apply-to": "queues",
                "priority": 0,
                "definition": {"consumer-timeout": 7 * 86400 * 1000},
            }
        ],
    }
