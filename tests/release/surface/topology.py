"""Exchanges, queues and bindings. Each is one line, since the broker refuses any change of arguments."""

import json

from reach_mq.topology import RUNGS, Topology

CAPABILITY, POOL = "shop.quote", "shop@1.0.0"


def facts():
    for queue_type in ("classic", "quorum"):
        topology = Topology("reach", queue_type)
        for part in (
            *topology.base(),
            *topology.capability(CAPABILITY),
            topology.name_binding("shop.price", CAPABILITY),
            *topology.lane(CAPABILITY, POOL),
            *topology.due(CAPABILITY),
            *topology.dead(CAPABILITY),
            *topology.replies("client"),
            *topology.listener("client", ["workers"]),
            *(part for rung in range(RUNGS) for part in topology.rung(rung)),
        ):
            fields = {**vars(part), "arguments": dict(sorted(part.arguments.items()))}
            yield f"{queue_type} {type(part).__name__.lower()}: {json.dumps(fields)}"
