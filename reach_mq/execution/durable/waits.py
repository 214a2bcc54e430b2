"""The sleeps and waits of one run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic_core import from_json, to_json, to_jsonable_python

from reach_mq.agents.journal import Question
from reach_mq.client.signals import wait_of
from reach_mq.execution.durable.gate import Gate
from reach_mq.execution.durable.idling import Blocker, Idling
from reach_mq.execution.durable.transcript import Transcript
from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.codec import encode
from reach_mq.protocol.errors import WaitTimeout
from reach_mq.store import runs
from reach_mq.store.journal import SIGNAL, SLEEP, WaitEntry, Writing
from reach_mq.store.signals import digest_of


class Waits:
    def __init__(self, gate: Gate, idling: Idling, transcript: Transcript, fabric: FabricConnection) -> None:
        self._gate, self._book, self._idling = gate, gate.book, idling
        self._transcript, self._fabric, self._request = transcript, fabric, gate.book.envelope.request
        self._timeouts: Counter[str] = Counter()  # how many this run has had of each name
        self._to_judge: dict[str, tuple[WaitEntry, bytes]] = {}
        self._asking: set[str] = set()

    async def sleep(self, name: str, seconds: float) -> None:
        gate, now = self._gate, self._fabric.now
        await gate.enter_outside_steps("sleep")
        with self._using(name):
            if not (fixed := self._book.part("outputs").get(SLEEP + name)):
                await gate.need_room()
                fixed = to_json(now() + seconds * self._fabric.pace)
                await self._book.write(Writing({("outputs", SLEEP + name): fixed}))
                await gate.check()
            until = from_json(fixed)
            with self._idling.blocked(Blocker("sleep", f"sleep {name}", until)) as blocker:
                while now() < until:
                    await self._idling.pause(blocker)

    async def wait(self, name: str, question: Question) -> Any:
        await self._gate.enter_outside_steps("wait")
        with self._using(name):
            entry = self._book.read(WaitEntry, "waits", name)
            if entry and entry.timeouts > self._timeouts[name]:
                data = None
            elif not (entry and entry.taken and (data := self._book.part("outputs").get(SIGNAL + name))):
                if not entry:
                    await self._gate.need_room()
                entry = self._opened(entry, question)
                data = await self._ask(name, entry, question)
            if not entry or data is None:
                self._timeouts[name] += 1
                raise WaitTimeout(name)
        self._to_judge[name] = entry, data
        return from_json(data)

    async def judge(self, name: str, problem: str | None) -> None:
        entry, data = self._to_judge.pop(name)
        if entry.taken and problem:
            # The handler may have acted on it, so another answer must not take its place.
            message = (
                f"The signal `{name}` was taken on an earlier run, and no longer fits its type: {problem}."
            )
            self._gate.halt("invalid_result", message)
        elif problem:
            entry.refused = digest_of(data), problem
            await self._book.change(runs.discard_signal, name, Writing().put("waits", name, entry))
            self._gate.release(name)
        elif not entry.taken:
            await self._book.write(
                Writing().put("waits", name, WaitEntry(timeouts=entry.timeouts, taken=True))
            )
        await self._gate.check()

    def close_abandoned(self) -> None:
        """An earlier run, perhaps of other code, may have left waits open at which this one does not stand."""
        for name, data in self._book.part("waits").items():
            if name not in self._asking and (entry := WaitEntry.model_validate_json(data)).open:
                self._close(name, entry)

    @contextmanager
    def _using(self, name: str) -> Iterator[None]:
        self._gate.take(name)
        try:
            yield
        except BaseException:
            self._gate.release(name)
            raise

    def _opened(self, entry: WaitEntry | None, question: Question) -> WaitEntry:
        """Its time is fixed on the first run. Its question and type are those of the code that runs now."""
        if not entry or entry.timed_out:
            until = None if question.timeout is None else self._fabric.now() + question.timeout
            entry = WaitEntry(timeouts=entry.timeouts if entry else 0, until=until)
        entry.open, entry.question = True, question.text
        entry.data_schema, entry.exact = question.schema, question.exact
        return entry

    async def _ask(self, name: str, entry: WaitEntry, question: Question) -> bytes | None:
        """The signal's data, or None at the timeout."""
        self._asking.add(name)
        try:
            blocker = Blocker("wait", f"signal {name}", entry.until, in_framework=question.in_framework)
            with self._idling.blocked(blocker):
                while isinstance(found := await self._look(name, entry), WaitEntry) and not found.timed_out:
                    self._announce(name, entry)
                    await self._idling.pause(blocker)
        except BaseException:
            if not self._gate.stopped:  # only its branch was cancelled
                self._asking.discard(name)
                self._close(name, entry)
            raise
        self._asking.discard(name)
        return found if isinstance(found, bytes) else None

    async def _look(self, name: str, entry: WaitEntry) -> bytes | WaitEntry | None:
        time_is_up = entry.until is not None and entry.until <= self._fabric.now()
        found = await self._book.change(
            runs.look_at_wait, self._request, name, entry.model_copy(), time_is_up
        )
        if isinstance(found, WaitEntry):
            self._book.note("waits", name, encode(found))
        await self._gate.check()
        return found

    def _announce(self, name: str, entry: WaitEntry) -> None:
        """The next look stores that this is done. So a crash may repeat it, but cannot lose it."""
        request = self._request
        if entry.announced_by != request.task_id:
            entry.announced_by = request.task_id
            self._transcript.add("wait", to_jsonable_python(wait_of(request.task_id, name, entry)))
            self._fabric.events.about(request, "wait_opened", name=name, attempt=request.attempt)

    def _close(self, name: str, entry: WaitEntry) -> None:
        self._book.hold_back("waits", name, entry.model_copy(update={"open": False, "announced_by": None}))
