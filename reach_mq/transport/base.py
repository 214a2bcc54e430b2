"""What a transport must do. `tests/contract` holds every one to it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from reach_mq.protocol.errors import ReachError, Unavailable
from reach_mq.topology import Binding, Layout


class Unconfirmed(Unavailable):
    """The broker may or may not have taken the message."""


class Refused(Unavailable):
    """The broker said no to the message: a full queue, or one without a leader."""


class TooLarge(ReachError):
    """The broker takes no message of this size."""

    def __init__(self, size: int, limit: int) -> None:
        super().__init__(
            "too_large",
            f"The message would take {size:,} bytes and the broker's limit is {limit:,}. "
            "Send a reference to the data instead, or raise `max_message_size` on the broker.",
        )


@dataclass(slots=True)
class Message:
    exchange: str
    routing_key: str
    body: bytes
    priority: int | None = None
    reply_to: str | None = None
    correlation_id: str | None = None
    headers: dict[str, Any] | None = None
    persistent: bool = True
    damage: str | None = None  # why a delivered message cannot be trusted, whatever its body


class Delivery(ABC):
    """A message in our hands. Unless it is acked, the broker delivers it again."""

    __slots__ = ("message",)
    message: Message

    @property
    @abstractmethod
    def held(self) -> bool:
        """False once it is settled, or the broker has taken it back. Settling it then does nothing."""

    @property
    def in_prefetch(self) -> bool:
        """Whether the broker counts it against its consumer. Not so once it has cancelled that consumer."""
        return self.held

    @abstractmethod
    def ack(self) -> None: ...

    @abstractmethod
    def requeue(self) -> None:
        """It keeps its place in a classic queue, and goes to the back of a quorum queue."""

    @abstractmethod
    def reject(self) -> None:
        """The broker sends it to its queue's dead-letter exchange. Without one, the message is lost."""


@dataclass
class Consumer:
    """A standing order for a queue's messages. It outlasts lost connections and a deleted queue."""

    # Called before each start. The layout is declared, and its last queue is consumed.
    layout: Callable[[], Layout]
    on_delivery: Callable[[Delivery], None]
    prefetch: int | None = None  # None: no acks, no limit
    arguments: dict[str, Any] | None = None  # read at each start
    on_start: Callable[[], object] | None = None


class Subscription(ABC):
    @property
    @abstractmethod
    def active(self) -> bool: ...

    @abstractmethod
    async def cancel(self) -> None:
        """No more deliveries. Those in hand can still be settled."""


class Depth(NamedTuple):
    ready: int
    consumers: int


class Transport(ABC):
    """Every method raises `Unavailable` while the broker is away. Reconnecting happens by itself."""

    #: Seconds within which the answers to a broadcast can be expected.
    echo_time = 0.5

    @abstractmethod
    async def open(self) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    @property
    @abstractmethod
    def connected(self) -> bool: ...

    async def blocked(self) -> bool:
        """Whether the broker has said that it reads no publishes, as it does at the first under an alarm."""
        return False

    @abstractmethod
    async def declare(self, layout: Layout, *, urgent: bool = False) -> None:
        """Raises `ConfigError` if something exists with other arguments.

        Raises `Unavailable` if it binds a queue that neither exists nor is part of the layout.
        Set `urgent` if a task waits for the layout. It then goes ahead of a worker's routine declarations.
        """

    @abstractmethod
    async def publish(self, message: Message) -> bool:
        """Wait for the broker's confirm, without a time limit. False if no queue took the message."""

    async def try_publishing(self, exchange: str) -> None:  # noqa: B027
        """Raises `ConfigError` if we may not publish there. No queue gets a message."""

    async def check_size(self, size: int) -> None:  # noqa: B027
        """Raises `TooLarge` if the broker takes no body of this size, as `publish` does."""

    @abstractmethod
    async def subscribe(self, consumer: Consumer) -> Subscription: ...

    @abstractmethod
    async def pull(self, queue: str) -> Delivery | None:
        """The next message, or None if the queue is empty or missing."""

    async def browse(self, queue: str) -> AsyncGenerator[Delivery]:
        """Each message that waits in the queue now, once. Use it with `contextlib.aclosing`.

        A message that is not acked before the next is asked for goes back, at the latest on closing.
        """
        depth, held = await self.depth(queue), []
        try:
            for _ in range(depth.ready if depth else 0):
                if not (delivery := await self.pull(queue)):
                    break
                held.append(delivery)
                yield delivery
        finally:
            for delivery in held:
                delivery.requeue()
            await self.flush()

    @abstractmethod
    async def depth(self, queue: str) -> Depth | None:
        """None if there is no such queue."""

    @abstractmethod
    async def unbind(self, binding: Binding) -> None: ...

    @abstractmethod
    async def delete(self, queue: str) -> None:
        """Delete the queue with all that it holds."""

    @abstractmethod
    async def delete_if_idle(self, queue: str) -> bool:
        """Delete a classic queue unless it has ready messages or consumers at that instant. True if it is gone."""

    @abstractmethod
    async def flush(self) -> None:
        """Return once the broker has seen every ack and requeue so far."""

    @abstractmethod
    def about(self) -> dict[str, str]:
        """The broker's `product` and `version`."""
