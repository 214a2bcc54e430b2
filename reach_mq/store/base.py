"""What a store offers, and the few things that each kind must do itself."""

from __future__ import annotations

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from reach_mq.protocol.errors import ConfigError
from reach_mq.protocol.messages import Reply, Request, Update
from reach_mq.store import rules
from reach_mq.store.records import Again, Bid, End, Ledger, Query, Record, Verdict

T = TypeVar("T")
Change = tuple[Callable[..., Any], tuple[Any, ...]]  # a rule, and its arguments after the ledger
Section = Literal["meta", "capabilities", "names", "lanes", "weights", "paused", "http_agents"]

SCHEMA_VERSION = 1
MAX_BATCH = 256


class Store(ABC):
    """Every method raises `Unavailable` while the store is out of reach."""

    def __init__(self, url: str, namespace: str, ttl: float) -> None:
        self.url = url
        self.namespace = namespace
        self.ttl = ttl
        self.id = ""  # the same for all who share this store
        self._pending: list[tuple[Change, bool, asyncio.Future[Any]]] = []
        self._committer: asyncio.Task[None] | None = None

    async def open(self) -> None:
        version = await self.put_new("meta", "schema", SCHEMA_VERSION)
        if version > SCHEMA_VERSION:
            raise ConfigError(
                f"The store has schema version {version}, and this reach-mq reads up to {SCHEMA_VERSION}. "
                "Upgrade reach-mq. Nothing was changed."
            )
        self.id = await self.put_new("meta", "id", os.urandom(6).hex())

    async def close(self) -> None:
        if self._committer:
            self._committer.cancel()
            await asyncio.wait([self._committer])

    async def enqueue(self, request: Request, submitted: str | None = None) -> Record:
        """Gives the record that stands, which for an id that is used again is the earlier one."""
        return await self._change(rules.enqueue, request, submitted)

    async def reject(self, reply: Reply) -> None:
        await self._change(rules.reject, reply.task_id, reply)

    async def claim(self, request: Request, bid: Bid) -> Verdict:
        return await self._change(rules.claim, request, bid, durable=not bid.repeatable)

    async def release(
        self, claimed: Record, decision: End | Again, *, lingering: bool = False
    ) -> Record | None:
        return await self._change(rules.release, claimed, decision, lingering, durable=not claimed.repeatable)

    async def cancel(self, task_id: str, request: Request | None = None) -> Record | None:
        """With the request, a task that has no record yet is cancelled too."""
        return await self._change(rules.cancel, task_id, request)

    async def review(self, task_id: str, request: Request | None = None) -> Record | None:
        return await self._change(rules.review, task_id, request)

    async def in_doubt(self, capability: str, key: str, *, forgive: bool = False) -> bool:
        return await self._change(rules.in_doubt, capability, key, forgive)

    async def take_turns(self, name: str, interval: float, wanted: int = 1) -> tuple[int, float]:
        return await self._change(rules.take_turns, name, interval, wanted)

    def _change(self, rule: Callable[..., T], *arguments: Any, durable: bool = False) -> asyncio.Future[T]:
        """Changes that are ready together share a commit. None waits for company."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._pending.append(((rule, arguments), durable, future))
        if self._committer is None:
            self._committer = asyncio.create_task(self._commit_pending())
        return future

    async def _commit_pending(self) -> None:
        try:
            while self._pending:
                batch, self._pending = self._pending[:MAX_BATCH], self._pending[MAX_BATCH:]
                changes, durables, futures = zip(*batch, strict=True)
                try:
                    results = await self._commit(changes, durable=any(durables))
                except Exception as error:
                    for future in futures:
                        if not future.done():
                            future.set_exception(error)
                else:
                    for future, result in zip(futures, results, strict=True):
                        if not future.done():
                            future.set_result(result)
        finally:
            self._committer = None

    @staticmethod
    def _apply(ledger: Ledger, changes: Sequence[Change]) -> list[Any]:
        return [rule(ledger, *arguments) for rule, arguments in changes]

    @abstractmethod
    async def _commit(self, changes: Sequence[Change], *, durable: bool) -> list[Any]:
        """`_apply` the changes as one transaction. With `durable`, it must outlast a power cut."""

    @abstractmethod
    async def records(self, task_ids: Sequence[str]) -> dict[str, Record]:
        """Those that exist, by id."""

    @abstractmethod
    async def find(self, query: Query) -> list[Record]:
        """Newest first, and without their results, which may be large."""

    @abstractmethod
    async def add_updates(self, task_id: str, updates: Sequence[Update]) -> None:
        """A `seq` that is already there keeps its update."""

    @abstractmethod
    async def updates(self, task_id: str, after: int = 0, limit: int = 1000) -> list[Update]: ...

    @abstractmethod
    async def last_seq(self, task_id: str) -> int: ...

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
    async def prune(self) -> None:
        """Remove what has expired."""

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
