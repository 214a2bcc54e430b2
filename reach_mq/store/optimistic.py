"""Transactions on a store that is a server. The rules run here, on a snapshot of what they read.

One command then writes, provided that nothing read has changed. So no lock is held while a process thinks or dies.
"""

from __future__ import annotations

import asyncio
import random
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

from reach_mq.store.base import Change, Store
from reach_mq.store.records import Alert, Ledger

Cell = tuple[str, str | None]  # a key, and a field of it if it has fields
LARGEST_SHARED_WRITE = 16 * 2**20  # bytes; a larger one might time out, and would do so on every try
MOST_REMEMBERED, LARGEST_REMEMBERED = 1024, 8192


@dataclass(slots=True)
class Snapshot:
    now: float = 0
    values: dict[Cell, bytes | None] = field(default_factory=dict)
    # For each line: how many members were asked for, and the ranks of those.
    lines: dict[str, tuple[int, dict[str, float]]] = field(default_factory=dict)
    # What a commit compares, on a server that need not compare the values themselves.
    versions: dict[Cell, Any] = field(default_factory=dict)


class Rehearsal:
    """A ledger that serves reads from a snapshot, and notes what must be fetched before the rules run again."""

    def __init__(self, snapshot: Snapshot, ttl: float) -> None:
        self.snapshot, self.ttl = snapshot, ttl
        self.has_read_the_clock = False
        self.alerts: list[Alert] = []
        self.missed: set[Cell] = set()
        self.missed_lines: dict[str, int] = {}
        self.commands: list[tuple[Any, ...]] = []
        self.written: dict[Cell, bytes | None] = {}
        self.reranked: dict[str, dict[str, float | None]] = {}
        self._has_just_missed = False

    @property
    def now(self) -> float:
        self.has_read_the_clock = True
        return self.snapshot.now

    @property
    def is_complete(self) -> bool:
        return not self.missed and not self.missed_lines

    @property
    def size(self) -> int:
        return sum(len(part) for command in self.commands for part in command if type(part) is bytes)

    def read(self, key: str, name: str | None = None) -> bytes | None:
        if (cell := (key, name)) in self.written:
            return self.written[cell]
        self._has_just_missed = cell not in self.snapshot.values
        if self._has_just_missed:
            self.missed.add(cell)
        return self.snapshot.values.get(cell)

    def first_in_line(self, line: str, count: int) -> list[str]:
        # A rule that has just missed a member's record takes that for lost, and would go down the whole line.
        if count <= 0 or (self._has_just_missed and line in self.snapshot.lines):
            return []
        changed, (asked, first) = self.reranked.get(line, {}), self.snapshot.lines.get(line, (0, {}))
        if len(first) == asked and sum(member not in changed for member in first) < count:
            self.missed_lines[line] = max(self.missed_lines.get(line, 0), 2 * (asked + count))
            return []
        ranks = {member: rank for member, rank in (first | changed).items() if rank is not None}
        return sorted(ranks, key=ranks.__getitem__)[:count]


L = TypeVar("L", bound=Rehearsal)


class OptimisticStore(Store, Generic[L]):
    def __init__(self, url: str, namespace: str, ttl: float) -> None:
        super().__init__(url, namespace, ttl)
        # The steps of a durable run each read its record, to see that the claim stands, and leave it as it is.
        # So it is remembered with its version, and a step needs one round trip. The commit checks it anyway.
        self._remembered: OrderedDict[Cell, tuple[bytes | None, Any]] = OrderedDict()

    async def sync(self) -> None:
        """Every write is as durable as the server is set up to make it."""

    async def _commit(self, changes: Sequence[Change], *, durable: bool) -> list[Any]:
        return await self._run_and_write(changes)

    async def _run_and_write(self, changes: Sequence[Change]) -> list[Any]:
        ledger, results = self._rehearse(changes, Snapshot())
        if not ledger.is_complete and (recalled := self._recall(ledger)):
            guess, results = self._rehearse(changes, recalled)
            # Without a write, nothing would check that what is remembered still holds.
            is_fit = guess.is_complete and guess.commands and not guess.has_read_the_clock
            if is_fit and await self._write_if_it_fits(guess, changes):
                return results
        while True:
            while not ledger.is_complete:  # The last fetch is one snapshot of all that the rules read.
                ledger, results = self._rehearse(changes, await self._fetch_for(ledger))
            if not ledger.commands or await self._write_if_it_fits(ledger, changes):
                return results
            if len(changes) > 1:  # so that one contested key cannot hold up all the others
                half = len(changes) // 2
                first = await self._run_and_write(changes[:half])
                return first + await self._run_and_write(changes[half:])
            await asyncio.sleep(random.uniform(0, 0.002))
            ledger, results = self._rehearse(changes, Snapshot())

    def _rehearse(self, changes: Sequence[Change], snapshot: Snapshot) -> tuple[L, list[Any]]:
        ledger = self._ledger(snapshot)
        return ledger, self._apply(cast(Ledger, ledger), changes)

    async def _fetch_for(self, ledger: L) -> Snapshot:
        counts = {line: count for line, (count, _) in ledger.snapshot.lines.items()} | ledger.missed_lines
        return await self._fetch([*ledger.snapshot.values, *ledger.missed], counts)

    async def _write_if_it_fits(self, ledger: L, changes: Sequence[Change]) -> bool:
        is_too_large = len(changes) > 1 and ledger.size > LARGEST_SHARED_WRITE
        if is_too_large or not await self._write_unless_changed(ledger):
            return False
        self._remember(ledger)
        return True

    def _remember(self, ledger: L) -> None:
        for cell in ledger.written:
            self._remembered.pop(cell, None)
        if ledger.has_read_the_clock:
            return
        for cell, value in ledger.snapshot.values.items():
            if cell not in ledger.written and len(value or b"") <= LARGEST_REMEMBERED:
                self._remembered[cell] = value, ledger.snapshot.versions.get(cell)
        while len(self._remembered) > MOST_REMEMBERED:
            self._remembered.popitem(last=False)

    def _recall(self, ledger: L) -> Snapshot | None:
        """The cells that it has missed, if all are remembered. They are forgotten until a commit confirms them."""
        if ledger.missed_lines or ledger.has_read_the_clock or not ledger.missed <= self._remembered.keys():
            return None
        snapshot = Snapshot()
        for cell in ledger.missed:
            snapshot.values[cell], snapshot.versions[cell] = self._remembered.pop(cell)
        return snapshot

    @abstractmethod
    def _ledger(self, snapshot: Snapshot) -> L: ...

    @abstractmethod
    async def _fetch(self, cells: list[Cell], lines: dict[str, int]) -> Snapshot:
        """`lines` has how many of each are wanted."""

    @abstractmethod
    async def _write_unless_changed(self, ledger: L) -> bool:
        """Run its commands as one transaction. False, and nothing is written, if its snapshot no longer holds."""
