"""One connection that comes back by itself.

aio-pika's robust connection can look healthy after a failed restore, so the reconnect loop is ours.
"""

from __future__ import annotations

import asyncio
import os
import random
import ssl
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar, cast

import aiormq
from aio_pika.abc import AbstractConnection
from aiormq import Channel
from yarl import URL

from reach_mq.protocol.errors import ConfigError, Unavailable
from reach_mq.protocol.log import get_logger
from reach_mq.transport.amqp.fast_path import FRAME_BUFFER, FastConnection

T = TypeVar("T")
log = get_logger("reach_mq.transport")

CONNECT_TIMEOUT = 10
RPC_TIMEOUT = 20
HEARTBEAT = 10
# Most outages are over within a few attempts to reconnect. One that is not gets a single warning.
WARN_AT_ATTEMPT = 5
# How often a queue is declared in a row, if another process deletes it each time before we can use it.
DECLARE_TRIES = 5
SMALLEST_RIGHTS = (
    r"This user needs configure and read on `^reach\.`, and write on `^(reach\.|amq\.default$)`. "
    "If you have set REACH_NAMESPACE, put that in place of `reach`."
)


def failure(error: type[Unavailable], what: str, cause: Exception) -> ConfigError | Unavailable:
    if isinstance(cause, aiormq.ChannelAccessRefused):
        return ConfigError(f"The broker refused: {cause}. {SMALLEST_RIGHTS}")
    return error(f"{what}: {str(cause) or type(cause).__name__}")


@contextmanager
def failures_as(error: type[Unavailable], what: str) -> Iterator[None]:
    """aiormq reports a closed channel as nearly anything, a bare `Exception` and `CancelledError` included."""
    try:
        yield
    except (ConfigError, Unavailable):
        raise
    except Exception as cause:
        raise failure(error, what, cause) from None
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise error(f"{what}: the connection closed") from None


async def close_quietly(channel: Channel, timeout: float) -> None:
    """A failure is of no interest here: the broker may have closed the channel already."""
    with suppress(Unavailable), failures_as(Unavailable, "Could not close"):
        await channel.close(timeout=timeout)


async def _dial(url: URL) -> AbstractConnection:
    """Connect to one URL. Raises `ConfigError` for a mistake that trying again cannot mend."""
    for option in ("cafile", "certfile", "keyfile"):
        if option in url.query and not os.access(url.query[option], os.R_OK):
            raise ConfigError(f"Cannot read `{url.query[option]}`, the `{option}` in REACH_URL.")
    connection = FastConnection(url)
    try:
        await connection.connect(timeout=CONNECT_TIMEOUT)
        return connection
    except (aiormq.ProbableAuthenticationError, aiormq.AuthenticationError):
        raise ConfigError(
            f"The broker at {url.host} refused the user `{url.user}` or the password. Check REACH_URL."
        ) from None
    except Exception as error:
        cause = error.__cause__ or error
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise ConfigError(
                f"The certificate of the broker at {url.host} cannot be trusted: {cause.verify_message}. "
                "In REACH_URL, use the name that it was issued for, and `?cafile=` for a private authority."
            ) from None
        if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError):
            raise ConfigError(
                f"TLS with the broker at {url.host} failed: {cause}. "
                "Check the port in REACH_URL, and its `cafile`, `certfile` and `keyfile`."
            ) from None
        # aiormq keeps the broker's reason from us, and tells only which frame it missed.
        if "NOT_ALLOWED" in str(error) or "['Connection.OpenOk'], got <Connection.Close" in str(error):
            raise ConfigError(
                f"The broker at {url.host} has no vhost `{url.path[1:] or '/'}` open to `{url.user}`. "
                "Check REACH_URL."
            ) from None
        raise
    finally:
        if connection.transport is None:  # Left open, it would print a warning when it is collected.
            await connection.close()


class Connection:
    def __init__(self, urls: list[str], name: str) -> None:
        self._urls = [URL(url) for url in urls]
        self._name = name
        self._current: AbstractConnection | None = None
        self._keeper: asyncio.Task[None] | None = None
        self.up = asyncio.Event()

    async def open(self) -> None:
        self._keeper = asyncio.create_task(self._keep(await self._connect()))
        await self.up.wait()

    async def close(self) -> None:
        if self._keeper:
            self._keeper.cancel()
            await asyncio.wait([self._keeper])

    @property
    def raw(self) -> aiormq.abc.AbstractConnection:
        if self._current is None or self._current.transport is None:
            raise Unavailable("The connection to the broker is down.")
        return self._current.transport.connection

    async def blocked(self) -> bool:
        # aiormq has no flag for a blocked connection, but its `ready` waits for as long as the block lasts.
        try:
            with suppress(Unavailable):
                async with asyncio.timeout(0):
                    await self.raw.ready()
        except TimeoutError:
            return True
        return False

    async def channel(self, *, confirms: bool = False) -> Channel:
        with failures_as(Unavailable, "Could not open a channel"):
            async with asyncio.timeout(RPC_TIMEOUT):
                channel = await self.raw.channel(
                    publisher_confirms=confirms, frame_buffer_size=FRAME_BUFFER, on_return_raises=True
                )
                return cast(Channel, channel)

    async def _connect(self) -> AbstractConnection:
        """Try each URL once, from the one that last worked. If one node refuses us, another may still let us in."""
        problems, mistake = [], None
        for _ in self._urls:
            url = self._urls[0]
            try:
                with failures_as(Unavailable, str(url.with_query(None).with_password(None))):
                    return await _dial(
                        url.with_query({"heartbeat": HEARTBEAT, "name": self._name, **url.query})
                    )
            except ConfigError as error:
                mistake = error
            except Unavailable as error:
                problems.append(error.message)
            self._urls.append(self._urls.pop(0))
        raise mistake or Unavailable(
            f"No broker answers at {', or at '.join(problems)}. Start one with `reach broker up`, or set REACH_URL."
        )

    async def _keep(self, connection: AbstractConnection) -> None:
        while True:
            self._current = connection
            self.up.set()
            try:
                with suppress(Unavailable):
                    await asyncio.wait([self.raw.closing])
            finally:
                self._current = None
                self.up.clear()
                with suppress(Unavailable), failures_as(Unavailable, "Closing"):
                    async with asyncio.timeout(3):
                        await connection.close()
            log.warning("broker connection lost", connection=self._name)
            connection = await self._reconnect()
            log.info("broker connection restored", connection=self._name)

    async def _reconnect(self) -> AbstractConnection:
        pause = 0.1
        attempt = 1
        while True:
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            try:
                return await self._connect()
            except (Unavailable, ConfigError) as error:  # A booting broker may not know its users yet.
                report = log.warning if attempt == WARN_AT_ATTEMPT else log.debug
                report("broker still away", reason=error.message)
            pause = min(pause * 2, 2)
            attempt += 1


class ReopeningChannel:
    """A channel that is opened on first use, and again after it has closed."""

    def __init__(self, connection: Connection, *, confirms: bool = False) -> None:
        self._connection = connection
        self._confirms = confirms
        self._channel: Channel | None = None
        self._opening = asyncio.Lock()
        self._turn = asyncio.Lock()

    async def get(self) -> Channel:
        if self._channel is None or self._channel.is_closed:
            async with self._opening:
                if self._channel is None or self._channel.is_closed:
                    self._channel = await self._connection.channel(confirms=self._confirms)
        return self._channel

    async def run(self, work: Callable[[Channel], Awaitable[T]]) -> T:
        """Do `work` alone, because an error closes the channel under everyone who uses it."""
        async with self._turn:
            channel = await self.get()
            try:
                async with asyncio.timeout(RPC_TIMEOUT):
                    return await work(channel)
            except (aiormq.AMQPChannelError, asyncio.CancelledError, TimeoutError):
                self._channel = None  # It is closing, though `is_closed` does not say so yet.
                raise
