"""A journal as one run has it: what it held at the start, what the run adds, and the failures that may stand."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, TypeVar, get_args

from reach_mq.background import retry_while_unavailable
from reach_mq.protocol.codec import encode
from reach_mq.store import runs
from reach_mq.store.base import Store
from reach_mq.store.journal import FAILURE, SLEEP, STEP, UNDO, Writing
from reach_mq.store.parts import Envelope, Stored
from reach_mq.store.records import Part, Record

T = TypeVar("T")
Entry = TypeVar("Entry", bound=Stored)
EntryKey = tuple[Part, str]

# The names of the entries that count towards a journal's limits. Signals have limits of their own.
COUNTED: dict[Part, tuple[str, ...]] = {"outputs": (STEP, FAILURE, SLEEP), "waits": ("",), "ties": (UNDO,)}


class Book:
    def __init__(
        self, store: Store, record: Record, envelope: Envelope, on_refusal: Callable[[], Awaitable[None]]
    ) -> None:
        """`on_refusal` stops the run. It is called when the store takes no more of its writes."""
        assert record.origin and record.token
        self.store, self.record, self.envelope, self.origin = store, record, envelope, record.origin
        self.entries = self.size = 0
        self._claim, self._on_refusal = runs.Claim(record.task_id, record.token), on_refusal
        self._parts: dict[Part, dict[str, bytes]] = {part: {} for part in get_args(Part)}
        self._held_back: dict[EntryKey, bytes] = {}
        # For each failure, the entry that is written if it does not stand.
        self._received: dict[str, tuple[EntryKey, bytes | None]] = {}
        self._catching_up = asyncio.Lock()

    @property
    def is_new(self) -> bool:
        return not self.record.journal or self.record.journal.runs == 1

    async def load(self) -> None:
        for part in () if self.is_new else self._parts:
            stored = await retry_while_unavailable(partial(self.store.journal, self.origin, part))
            for name, data in stored.items():
                self.note(part, name, data)

    def part(self, part: Part) -> dict[str, bytes]:
        return self._parts[part]

    def read(self, kind: type[Entry], part: Part, name: str) -> Entry | None:
        data = self._parts[part].get(name)
        return kind.model_validate_json(data) if data else None

    def note(self, part: Part, name: str, data: bytes | None) -> None:
        """Take note of an entry that a rule writes."""
        entries = self._parts[part]
        earlier = entries.pop(name, None)
        if data:
            entries[name] = data
        if name.startswith(COUNTED[part]):
            self.entries += bool(data) - bool(earlier)
            self.size += len(data or b"") - len(earlier or b"")

    async def change(self, rule: Callable[..., T | None], *arguments: Any, durable: bool = False) -> T | None:
        """Apply one of `store/runs.py`. If that gives None, the run has been stopped."""
        for writing in (each for each in arguments if isinstance(each, Writing)):
            # They are noted first, because a write goes through even if its caller is cancelled.
            for (part, name), data in writing.entries.items():
                self.note(part, name, data)
            if writing.progress:
                self.record.retries = self.record.crashes = 0
        change = partial(self.store.change, rule, self._claim, *arguments, durable=durable)
        if (result := await retry_while_unavailable(change)) is None:
            await self._on_refusal()
        return result

    async def write(self, writing: Writing) -> None:
        if writing.begins:
            writing.request = encode(self.envelope)
        await self.change(runs.write, writing, durable=bool(writing.begins or writing.ends))

    def hold_back(self, part: Part, name: str, entry: Stored) -> None:
        """It is written when the handler next begins something, or is suspended."""
        self._held_back[part, name] = encode(entry)

    async def catch_up(self) -> None:
        """Whoever calls it meanwhile waits too, so no effect can begin before the failures that led to it stand."""
        if not self._held_back:
            return
        async with self._catching_up:
            if entries := dict(self._held_back):
                await self.write(Writing(dict(entries)))
                self._held_back = {
                    at: data for at, data in self._held_back.items() if entries.get(at) is not data
                }

    def receive(
        self, failure: str, place: EntryKey, stands: Stored | None, otherwise: Stored | None = None
    ) -> None:
        """Note that the handler has received this failure, which is named by a step's ticket or a child's id.

        `stands` is written if the handler goes on from it, and is None if the journal has it already.
        `otherwise` takes its place if the handler ends with the failure.
        """
        self._received[failure] = place, encode(otherwise) if otherwise else None
        if stands:
            self.hold_back(*place, stands)

    def not_yet_standing(self) -> list[str]:
        return [failure for failure, (place, _) in self._received.items() if place in self._held_back]

    async def let_go(self, failures: Iterable[str]) -> None:
        """These do not stand, so a later run tries them again."""
        async with self._catching_up:
            writing = Writing()
            for (part, name), otherwise in (
                self._received.pop(each) for each in self._received.keys() & failures
            ):
                self._held_back.pop((part, name), None)
                if self._parts[part].get(name) != otherwise:
                    writing.entries[part, name] = otherwise
            if writing.entries:
                await self.write(writing)
