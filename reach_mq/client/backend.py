"""What a client needs from its way into the fabric: the broker itself, or the gateway."""

from __future__ import annotations

from asyncio import AbstractEventLoop
from collections.abc import AsyncIterator
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Protocol

from reach_mq.protocol.errors import Unavailable
from reach_mq.protocol.messages import Reply, Request, Status, Update, Wait

if TYPE_CHECKING:
    from reach_mq.directory.views import Capability
    from reach_mq.files.storage import Storage
    from reach_mq.settings import Settings

CONFIRM_TIMEOUT = 10


class Tracker(Protocol):
    """Follows one task. An unknown id raises code `task_not_found`."""

    async def status(self) -> Status: ...
    async def result(self) -> Reply: ...
    async def cancel(self) -> Status: ...
    def updates(self, after: int) -> AsyncIterator[Update]: ...
    async def signal(self, name: str, data: Any) -> None: ...
    async def waits(self) -> list[Wait]: ...


class Backend(Protocol):
    """Made from the settings, without any I/O. Every method connects first if need be."""

    storage: Storage

    def now(self) -> float:
        """The time of day, by which its tasks fall due and expire."""

    async def open(self) -> None: ...
    async def close(self) -> None: ...

    async def call(self, request: Request, *, require_agent: bool) -> Reply:
        """A reply by `request.deadline`, whatever happens to the task."""

    async def submit(
        self, request: Request, *, reply: bool, require_agent: bool, transaction: object = None
    ) -> Tracker: ...
    def track(self, task_id: str) -> Tracker: ...
    async def discover(self, prefix: str) -> list[Capability]: ...


class Capture(Protocol):
    loop: AbstractEventLoop  # on which its workers run

    def __call__(self, loop: AbstractEventLoop | None) -> Backend: ...


#: While a test's fabric is the last of these, it gives the backend of every client that was given no URL.
CAPTURES: list[Capture] = []


def backend_for(settings: Settings) -> Backend:
    kind = "gateway:GatewayBackend" if settings.over_http else "broker:BrokerBackend"
    backend: Backend = resolve_name(f"reach_mq.client.{kind}")(settings)
    return backend


def unconfirmed(request: Request, who: str, cause: str = "") -> Unavailable:
    return Unavailable(
        f"{who} did not confirm the task within {CONFIRM_TIMEOUT} s, so it may or may not run.{cause} "
        f"Submit it again with the idempotency key `{request.key}`.",
        "unconfirmed",
        task_id=request.task_id,
        idempotency_key=request.key,
    )
