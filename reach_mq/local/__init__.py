"""A real RabbitMQ on this machine, without Docker or root.

Every call here blocks. From a coroutine, use `asyncio.to_thread`.
"""

from reach_mq.local.broker import LocalBroker, Running
from reach_mq.local.files import bundled

__all__ = ["LocalBroker", "Running", "bundled"]
