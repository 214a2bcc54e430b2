"""What a store offers, and the few things that each kind must do itself."""

from __future__ import annotations

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from reach_mq.protocol.codec import encode
from reach_mq.protocol.errors import ConfigError, ReachError, Unavailable, upgrade_needed
from reach_mq.protocol.messages import ErrorInfo, Reply, Request, Update
from reach_mq.store import retention, rules, steps
from reach_mq.store.outbox import Outbox
from reach_mq.store.parking import REASONS
from reach_mq.store.records import (
    Again,
    Alert,
    ClaimRequest,
    End,
    Key,
    Ledger,
    Parked,
    Part,
    Query,
    Record,
    Suspend,
    readable,
)

T = TypeVar("T")
Change = tuple[Callable[..., Any], tuple[Any, ...]]  # a rule, and its arguments after the ledger
Pending = tuple[Change, bool, "asyncio.Future[Any]"]  # with whether it must be durable, and its result
Section = Literal[
    "meta",
    "capabilities",
    "names",
    "lanes",
    "weights",
    "paused",
    "http_agents",
    "delaying",
    "tokens",
    "signed_out",
    "usual",
]

# Version 2 only adds to version 1. Its number keeps out 0.1.0, which would mishandle what is new.
SCHEMA_VERSION = 2
MAX_BATCH = 256


class _Alerting(NamedTuple):
    """The result of a rule that has left alerts."""

    result: Any
    alerts: list[Alert]


class Store(ABC):
    """Every method raises `Unavailable` while the store is out of reach."""

    def __init__(self, url: str, namespace: str, ttl: float) -> None:
        self.url = url
        self.namespace = namespace
        self.ttl = ttl
        self.id = ""  # the same for all who share this store
        #: Called with the alerts of each change, once that is committed.
        self.on_alert: Callable[[Alert], None] = lambda _: None
        #: Only a store on a database that callers can share has one.
        self.outbox: Outbox | None = None
        self.is_new = False  # this process has created its tables, on a server where that takes a right
        self.is_upgraded = False  # as far as is known; `upgraded` looks again
        self._pending: list[Pending] = []
        self._committer: asyncio.Task[None] | None = None

    async def open(self) -> None:
        version = await self.put_new("meta", "schema", SCHEMA_VERSION)
        if version > SCHEMA_VERSION:
            raise ConfigError(
                f"The store has schema version {version}, and this reach-mq reads up to {SCHEMA_VERSION}. "
                "Upgrade reach-mq. Nothing was changed."
            )
        self.is_upgraded = version == SCHEMA_VERSION
        self.id = await self.put_new("meta", "id", os.urandom(6).hex())

    async def upgraded(self) -> bool:
        """Whether 0.1.0 processes are kept out. It can become true at any time, and then stays so."""
        if not self.is_upgraded:
            self.is_upgraded = (await self.entries("meta")).get("schema", SCHEMA_VERSION) >= SCHEMA_VERSION
        return self.is_upgraded

    async def require_upgrade(self, feature: str, task_id: str | None = None) -> None:
        if not await self.upgraded():
            raise ReachError("upgrade_needed", upgrade_needed([feature]), task_id=task_id)

    async def upgrade(self) -> None:
        """One write, so it is safe to interrupt and to repeat."""
        if not await self.upgraded():
            await self.put("meta", "schema", SCHEMA_VERSION)

    async def close(self) -> None:
        if self._committer:
            self._committer.cancel()
            await asyncio.wait([self._committer])
            self._committer = None  # one that had not begun has run none of its code
            self._abandon([])

    async def enqueue(
        self, request: Request, submitted: str | None = None, *, keep_params: bool = False
    ) -> Record:
        """Gives the record that stands, which for an id that is used again is the earlier one."""
        return await self.change(rules.enqueue, request, submitted, keep_params)

    async def reject(self, reply: Reply) -> None:
        await self.change(rules.reject, reply.task_id, reply)

    async def give_up(self, request: Request, error: ErrorInfo) -> Record:
        return await self.change(rules.give_up, request, error)

    async def key_for(self, step: Request) -> str:
        return await self.change(steps.key_for, step)

    async def claim(self, request: Request, asked: ClaimRequest) -> Record | End | Again:
        """Gives the record if the claim is granted."""
        may_start_an_unrepeatable_run = not asked.repeatable and not asked.too_late
        answer = await self.change(rules.claim, request, asked, durable=may_start_an_unrepeatable_run)
        if isinstance(answer, Parked):
            await self.sync()  # its message is about to be acked
        return answer

    async def sync(self) -> None:
        """Make what has been written outlast a power cut. A durable write does so for all before it."""
        await self.change(lambda ledger: ledger.set_next_turn("synced", ledger.now), durable=True)

    async def release(
        self, claimed: Record, decision: End | Again, *, lingering: bool = False
    ) -> Record | None:
        # Once a parked task's message is acked, nothing but the store knows of it.
        durable = not claimed.repeatable or isinstance(decision, Suspend)
        return await self.change(rules.release, claimed, decision, lingering, durable=durable)

    async def add_updates(self, task_id: str, updates: Sequence[Update], token: str | None) -> bool:
        """False, and nothing is written, if the run with this token has lost its claim."""
        encoded = [(update.seq, encode(update)) for update in updates]
        return await self.change(rules.add_updates, task_id, token, encoded)

    async def keep_for_replay(self, task_id: str, private_meta: dict[str, str] | None) -> None:
        await self.change(rules.keep_for_replay, task_id, private_meta)

    async def message_settled(self, task_id: str) -> None:
        await self.change(retention.message_settled, task_id)

    async def keep_for_parent(self, children: Iterable[Key], parent: Key) -> None:
        await asyncio.gather(*(self.change(retention.keep_for_parent, child, parent) for child in children))

    async def cancel(self, task_id: str, request: Request | None = None) -> Record | None:
        """With the request, a task that has no record yet is cancelled too."""
        return await self.change(rules.cancel, task_id, request)

    async def review(self, task_id: str, request: Request | None = None) -> Record | None:
        return await self.change(rules.review, task_id, request)

    async def in_doubt(self, capability: str, key: str, *, forgive: bool = False) -> bool:
        return await self.change(rules.in_doubt, capability, key, forgive)

    async def take_turns(self, name: str, interval: float, wanted: int = 1) -> tuple[int, float]:
        return await self.change(rules.take_turns, name, interval, wanted)

    async def return_turns(self, name: str, seconds: float) -> None:
        await self.change(rules.return_turns, name, seconds)

    async def record(self, task_id: str) -> Record | None:
        """Raises `UnreadableRecord`."""
        (data,) = await self._read([task_id])
        return Record.decode(data) if data else None

    async def records(self, task_ids: Sequence[str]) -> dict[str, Record]:
        """Those that exist and can be read, by id."""
        return {record.task_id: record for record in readable(await self._read(task_ids))}

    async def pages(self, task_ids: Sequence[str], size: int = MAX_BATCH) -> AsyncIterator[list[Record]]:
        """As `records`, for more than should be read at once."""
        for start in range(0, len(task_ids), size):
            yield list((await self.records(task_ids[start : start + size])).values())

    async def envelope(self, task_id: str) -> bytes | None:
        return (await self.envelopes([task_id]))[0]

    async def parked(self, capability: str) -> int:
        return sum([await self.parked_for(capability, why) for why in REASONS])

    async def prune(self) -> None:
        """Remove what has expired."""
        while due := await self._reminders_due(MAX_BATCH):
            await asyncio.gather(*(self.change(retention.reconsider, task_id) for task_id in due))
            if len(due) < MAX_BATCH:
                break
        await self._remove_expired()

    def change(self, rule: Callable[..., T], *arguments: Any, durable: bool = False) -> asyncio.Future[T]:
        """Apply a rule in a transaction.

        Changes that are ready at the same moment share one commit. A lone change is committed at once.
        """
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._pending.append(((rule, arguments), durable, future))
        if self._committer is None:
            self._committer = asyncio.create_task(self._commit_pending())
        return future

    async def _commit_pending(self) -> None:
        batch: list[Pending] = []
        try:
            while self._pending:
                batch, self._pending = self._pending[:MAX_BATCH], self._pending[MAX_BATCH:]
                await self._commit_together(batch)
        except asyncio.CancelledError:
            self._abandon(batch)
            raise
        finally:
            self._committer = None

    def _abandon(self, under_way: list[Pending]) -> None:
        """Nobody may go on waiting for a change that no committer will finish."""
        abandoned, self._pending = [*under_way, *self._pending], []
        for _, _, future in abandoned:
            if not future.done():
                future.set_exception(Unavailable("The store was closed before it confirmed a change."))
                future.exception()  # if its caller has gone too, asyncio must not log it

    async def _commit_together(self, batch: list[Pending]) -> None:
        changes, durables, futures = zip(*batch, strict=True)
        try:
            results = await self._commit(changes, durable=any(durables))
        except Exception as error:
            if len(batch) > 1 and not isinstance(error, Unavailable):
                # One change is at fault. Halving finds it, and lets the others through.
                await self._commit_together(batch[: len(batch) // 2])
                await self._commit_together(batch[len(batch) // 2 :])
                return
            for future in futures:
                if not future.done():
                    future.set_exception(error)
        else:
            for future, result in zip(futures, results, strict=True):
                if type(result) is _Alerting:
                    for alert in result.alerts:
                        self.on_alert(alert)
                    result = result.result
                if not future.done():
                    future.set_result(result)

    @staticmethod
    def _apply(ledger: Ledger, changes: Sequence[Change]) -> list[Any]:
        results = []
        for rule, arguments in changes:
            results.append(rule(ledger, *arguments))
            if ledger.alerts:
                results[-1], ledger.alerts = _Alerting(results[-1], ledger.alerts), []
        return results

    @abstractmethod
    async def _commit(self, changes: Sequence[Change], *, durable: bool) -> list[Any]:
        """`_apply` the changes as one transaction, and give their results.

        With `durable`, it must outlast a power cut.
        """

    @abstractmethod
    async def _read(self, task_ids: Sequence[str]) -> list[bytes | None]:
        """The records as they are stored, in order."""

    @abstractmethod
    async def find(self, query: Query) -> list[Record]:
        """Newest first, and without their results, which may be large."""

    @abstractmethod
    async def updates(self, task_id: str, after: int = 0, limit: int = 1000) -> list[Update]: ...

    @abstractmethod
    async def last_seq(self, task_id: str) -> int: ...

    @abstractmethod
    async def journal(self, task_id: str, part: Part) -> dict[str, bytes]:
        """The entries of one part, by name. See `journal.py`."""

    @abstractmethod
    async def envelopes(self, task_ids: Sequence[str]) -> list[bytes | None]:
        """In order. A task has one while it is parked, or while others depend on its message."""

    @abstractmethod
    async def parked_for(self, capability: str, why: str) -> int:
        """How many of its tasks are parked for one of `parking.REASONS`."""

    @abstractmethod
    async def rows(self, *tables: str) -> list[dict[str, bytes]]:
        """The rows of each, by name."""

    @abstractmethod
    async def line(self, line: str, limit: int) -> list[tuple[str, float]]:
        """Its first members, each with its rank."""

    @abstractmethod
    async def marks(self, limit: int) -> list[tuple[str, float]]:
        """The earliest marks: the id of each task, and the seconds until it is due, by the store's clock."""

    @abstractmethod
    async def entries(self, section: Section) -> dict[str, Any]: ...

    @abstractmethod
    async def put(self, section: Section, name: str, value: Any) -> None:
        """Store a JSON value. None removes the entry."""

    @abstractmethod
    async def put_new(self, section: Section, name: str, value: Any) -> Any:
        """Store the value unless the entry exists. Gives the value that stands."""

    @abstractmethod
    def renew(self, owner: str, seconds: float) -> None:
        """Make a worker's lease, and with it all its claims, last `seconds` from now. Blocks; any thread."""

    @abstractmethod
    async def _reminders_due(self, limit: int) -> list[str]:
        """The ids of the tasks for which the time of `Ledger.remind` has come."""

    @abstractmethod
    async def _remove_expired(self) -> None: ...

    @abstractmethod
    async def now(self) -> float:
        """The store's clock."""

    @abstractmethod
    async def check(self) -> None:
        """Write as a task would. Raises `Unavailable` for a store that is full or read-only, with the fix,
        and `ConfigError` for one that can never work."""

    @abstractmethod
    async def risks(self) -> list[tuple[str, str]]:
        """How this store is set up to lose records: each problem, and its fix."""
